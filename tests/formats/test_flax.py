"""Flax msgpack, judged by Flax."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
from flax import serialization
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import graftd
from graftd_daemon.formats import flax, write
from graftd_daemon.formats.api import Options
from graftd_daemon.formats.open import open_checkpoint
from support import samples
from support.comparing import assert_same
from support.foreign import write_flax


def load(path):
    return serialization.msgpack_restore(Path(path).read_bytes())


def test_edits_load_in_flax(opened):
    wanted = load(write_flax("checkpoint_7"))
    checkpoint = opened("checkpoint_7")
    checkpoint.mv("/params/Dense_0", "/params/head")
    checkpoint.set("/step", 8)
    checkpoint.set("/rate", 0.25)
    checkpoint.rm("/none")
    checkpoint.save()
    wanted["params"] = {k.replace("Dense_0", "head"): v for k, v in wanted["params"].items()}
    del wanted["none"]
    assert_same(load("checkpoint_7"), wanted | {"step": 8, "rate": np.float32(0.25)})


def test_a_move_into_a_new_directory_nests(opened):
    kernel = load(write_flax("m.msgpack"))["params"]["Dense_0"]["kernel"]
    checkpoint = opened("m.msgpack")
    checkpoint.mv("/params/Dense_0", "/params/encoder/block/")
    checkpoint.save()
    assert_same(load("m.msgpack")["params"]["encoder"]["block"]["Dense_0"]["kernel"], kernel)


def test_to_and_from_torch(opened):
    opened(write_flax("m.msgpack")).export("/params/Dense_0", "m.pt")
    assert torch.load("m.pt")["bias"].dtype == torch.bfloat16
    assert torch.equal(torch.load("m.pt")["kernel"], torch.arange(12.0).reshape(3, 4))
    state = samples.training_state()
    opened(samples.saved(state, "t.pt")).save("t.msgpack")
    assert load("t.msgpack")["epoch"] == 3
    for key, tensor in state["model"].items():
        assert_same(flatten_dict(load("t.msgpack")["model"], sep=".")[key], tensor.numpy())


def test_what_msgpack_cannot_hold_is_listed(opened):
    checkpoint = opened(samples.saved({"w": torch.eye(2).to_sparse(), "n": 1 << 70}, "m.pt"))
    with pytest.raises(graftd.LossyError, match=r"(?s)/w \(sparse.*/n \(int"):
        checkpoint.save("m.msgpack")


def test_large_arrays_are_chunked_as_flax_does(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    monkeypatch.setattr(flax, "_LARGEST_ARRAY", 70)
    array, copy = np.arange(77.0).reshape(7, 11), str(tmp_path / "copy")
    (tmp_path / "m").write_bytes(serialization.msgpack_serialize({"w": array}))
    source = open_checkpoint(str(tmp_path / "m"))
    write.write_tree(source.root, copy, Options(), source)
    assert b"__msgpack_chunked_array__" in Path(copy).read_bytes()
    assert_same(load(copy), {"w": array})


def _train_state(*widths):
    params = {f"Dense_{n}": {"kernel": np.full((w, 2), w, "f4")} for n, w in enumerate(widths)}
    optimizer = optax.adam(0.1)
    return {"params": params, "opt_state": optimizer.update(params, optimizer.init(params))[1]}


def test_optax_moments_follow_their_parameters(daemon):
    Path("state").write_bytes(serialization.to_bytes(_train_state(1, 2, 3)))
    script = "rm --renumber params/Dense_1; resize params/Dense_0/kernel 4; save"
    assert "the optimizer follows" in daemon.run("state", "-c", script).stderr
    wanted = _train_state(4, 3)
    moments = serialization.from_bytes(wanted, Path("state").read_bytes())["opt_state"][0]
    assert np.array_equal(
        moments.nu["Dense_1"]["kernel"], wanted["opt_state"][0].nu["Dense_1"]["kernel"]
    )
    np.testing.assert_allclose(moments.mu["Dense_0"]["kernel"][:, 0], [0.1, 0, 0, 0], rtol=1e-6)
    graft = daemon.run("state", "cp", "state::params/Dense_0", "params/Dense_2")
    assert "/opt_state no longer matches" in graft.stderr


@pytest.mark.parametrize("kind", ["adafactor", "masked"])
def test_partial_moments_follow_a_rename_and_a_resize(daemon, kind):
    def state(head, rows):
        params = {"body": {"w": np.ones((2, 2), "f4")}, head: np.ones((rows, 2), "f4")}
        masked = optax.chain(
            optax.masked(optax.adam(1), {"body": False, head: True}), optax.ema(0.5)
        )
        optimizer = masked if kind == "masked" else optax.adafactor(0.1)
        return {"params": params, "opt_state": optimizer.init(params)}

    Path("state").write_bytes(serialization.to_bytes(state("head", 2)))
    script = "mv params/head params/out; resize params/out 3; save"
    assert "no longer" not in daemon.run("state", "-c", script).stderr
    wanted = state("out", 3)
    loaded = serialization.from_bytes(wanted, Path("state").read_bytes())
    assert jax.tree.map(np.shape, loaded) == jax.tree.map(np.shape, wanted)


def test_optax_state_is_neither_averaged_nor_narrowed(daemon):
    state = _train_state(1)
    Path("a").write_bytes(serialization.to_bytes(state))
    Path("b").write_bytes(serialization.to_bytes(jax.tree.map(lambda x: x * 3, state)))
    daemon.run("a", "-c", "avg b; cast / float16; save")
    result = load("a")
    assert result["params"]["Dense_0"]["kernel"].tolist() == [[2, 2]]
    moment = result["opt_state"]["0"]["nu"]["Dense_0"]["kernel"]
    assert np.array_equal(moment, state["opt_state"][0].nu["Dense_0"]["kernel"])


def test_dotted_and_numbered_keys_nest_as_from_bytes_needs(opened):
    kernel, bias = np.arange(6, dtype="f4").reshape(3, 2), np.ones(2, "f4")
    wanted = {"params": {"fc": {"kernel": kernel, "bias": bias}, "out": {"bias": 2 * bias}}}
    save_file(flatten_dict(wanted, sep="."), "m.safetensors")
    opened("m.safetensors").export("/", "m.msgpack")
    target = jax.tree.map(np.zeros_like, wanted)
    loaded = serialization.from_bytes(target, Path("m.msgpack").read_bytes())
    jax.tree.map(np.testing.assert_array_equal, loaded, wanted)
    opened(samples.saved({"state": {0: 1.5, 1: 2.5}}, "a.pt")).export("/", "a.msgpack")
    assert load("a.msgpack") == {"state": {"0": 1.5, "1": 2.5}}
    with pytest.raises(graftd.Error, match="key of another entry"):
        opened(samples.saved({0: 1, "0": 2}, "b.pt")).export("/", "b.msgpack")


def test_a_dot_in_a_key_of_a_flax_file_stays(opened):
    Path("m.msgpack").write_bytes(serialization.msgpack_serialize({"a.b": 1, "a": {"c.d": 2}}))
    opened("m.msgpack").save("n.msgpack")
    assert load("n.msgpack") == {"a.b": 1, "a": {"c.d": 2}}


@pytest.mark.parametrize("options", ["", "--format torch-legacy"])
def test_a_port_that_fits_loads_in_torch(daemon, options):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 2) for name in ("fc", "out")})
    kernel = np.arange(6, dtype="f4").reshape(3, 2)
    layers = {name: {"kernel": kernel, "bias": np.ones(2, "f4")} for name in model}
    state = {"params": layers, "note": "a"}
    Path("m.msgpack").write_bytes(serialization.msgpack_serialize(state))
    samples.saved(model.state_dict(), "ref.pt")
    script = "transpose **/kernel; rename kernel weight; fit ref.pt params; export / all.pt"
    done = daemon.run("--private", "m.msgpack", "-c", f"{script}; export params b.pt {options}")
    assert "--flat" not in done.stderr
    model.load_state_dict(torch.load("b.pt"))
    assert model.fc.weight.tolist() == kernel.T.tolist()
    assert list(torch.load("all.pt")["params"]) == ["fc", "out"]


def test_too_many_values_are_refused_before_they_are_built(tmp_path, monkeypatch):
    monkeypatch.setattr(flax, "_UNCOUNTED_VALUES", 10)
    row = [np.ones(2), "text", 1.5]
    (tmp_path / "m").write_bytes(serialization.msgpack_serialize({"a": [row] * 50}))
    assert len(open_checkpoint(str(tmp_path / "m")).root.children["a"].children) == 50
    monkeypatch.setattr(flax, "MAX_NODES", 100)
    with pytest.raises(graftd.FormatError, match="more than 100 values"):
        open_checkpoint(str(tmp_path / "m"))


def test_batch_stats_follow_their_layers(daemon):
    def variables(*numbers):
        def layers(name):
            return {f"BatchNorm_{n}": {name: np.full(2, x, "f4")} for n, x in enumerate(numbers)}

        return {"params": layers("scale"), "batch_stats": layers("var")}

    Path("state").write_bytes(serialization.to_bytes(variables(1, 2, 3)))
    daemon.run("state", "-c", "rm --renumber params/BatchNorm_1; save")
    np.testing.assert_equal(load("state"), variables(1, 3))
    for line in ("slice params/BatchNorm_0/scale[[1,0]]", "cp -f state::params /"):
        assert "/batch_stats is left as it is" in daemon.run("state", "-c", line).stderr
