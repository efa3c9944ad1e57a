"""Orbax checkpoints, as Orbax itself writes them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

KERNEL = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    import jax.numpy as jnp
    import orbax.checkpoint as ocp

    folder = tmp_path_factory.mktemp("orbax")
    params = {"dense": {"kernel": jnp.asarray(KERNEL), "bias": jnp.ones(3, jnp.bfloat16)}}
    state = {"params": params, "step": 7, "opt": [np.arange(3), None], "zero": jnp.array(0.0)}
    for name, options in (("ocdbt", {}), ("files", {"use_ocdbt": False, "use_zarr3": True})):
        handler = ocp.PyTreeCheckpointHandler(**options)
        ocp.Checkpointer(handler).save(folder / name, state | {"note": "hi"})
    with ocp.CheckpointManager(folder / "run") as manager:
        items = {"state": ocp.args.StandardSave(state), "meta": ocp.args.JsonSave({"seed": 1})}
        manager.save(5, args=ocp.args.Composite(**items))
    return folder


@pytest.mark.parametrize("name", ["ocdbt", "files"])
def test_it_reads_and_exports(daemon, samples, name):
    from flax.serialization import msgpack_restore

    shutil.copytree(samples / name, "o")
    daemon.run("o", "-c", "check; set params/dense/bias 2")
    assert "does not write" in daemon.error("o", "save")
    daemon.run("o", "save", "out.msgpack")
    state = msgpack_restore(Path("out.msgpack").read_bytes())
    assert np.array_equal(state["params"]["dense"]["kernel"], KERNEL)
    bias = state["params"]["dense"]["bias"]
    assert (bias.dtype.name, bias[0]) == ("bfloat16", 2)
    assert (state["step"], state["note"], state["zero"], state["opt"][1]) == (7, "hi", 0, None)


def test_a_step_has_a_directory_for_each_item(daemon, samples):
    assert daemon.out(samples / "run/5", "ls").split() == ["meta/", "state/"]
    daemon.run(samples / "run/5", "export", "state/params", "out.npz", "--dtype", "float32")
    assert np.array_equal(np.load("out.npz")["dense.kernel"], KERNEL)


def test_windows_that_cut_rows_give_the_same_elements(samples, monkeypatch):
    from graftd_daemon.formats.orbax import arrays

    monkeypatch.setattr(arrays, "_WINDOW_BYTES", 28)
    store = arrays.Store(str(samples / "ocdbt"), True, "zarr", True)
    data = store.tensor("params.dense.kernel", ()).storage.data
    assert data.read(5, 80) == KERNEL.tobytes()[5:85]


def test_a_lost_chunk_is_damage_and_not_zeros(daemon, samples):
    shutil.copytree(samples / "files", "o")
    os.remove("o/params.dense.kernel/c/0/0")
    assert "kernel is missing" in daemon.out("o", "check", status=1)
    assert "kernel is missing" in daemon.error("o", "export", "params", "out.pt")


def test_edits_are_not_made_on_another_version(daemon, samples):
    shutil.copytree(samples / "files", "o")
    daemon.run("o", "rm", "step")
    os.utime("o/params.dense.kernel/c/0/0", (1, 1))
    assert "reload" in daemon.error("o", "stats", "params/dense/kernel")
    daemon.run("o", "-c", "reload; stats params/dense/kernel; revert")
