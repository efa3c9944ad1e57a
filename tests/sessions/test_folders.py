"""Checkpoints of several files: dry runs, side files, lone shards, the Hub cache, rewrites."""

import json
import os
import pickle
from collections import OrderedDict
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import graftd
from support.samples import saved

pytestmark = pytest.mark.filterwarnings("ignore")

INDEX = "model.safetensors.index.json"


def shard(number, folder="model"):
    return f"{folder}/model-{number + 1:05}-of-00003.safetensors"


def write_shard(number, value, folder="model", **metadata):
    tensors = {f"l.{number}": torch.full((4,), float(value))}
    save_file(tensors, shard(number, folder), {"format": "pt"} | metadata)


def write_model(folder="model"):
    """As a trainer left it an hour ago."""
    os.makedirs(folder)
    for number in range(3):
        write_shard(number, 1, folder)
    weight_map = {f"l.{n}": os.path.basename(shard(n)) for n in range(3)}
    Path(folder, INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    Path(folder, "config.json").write_text('{"model_type": "test"}')
    Path(folder, "tokenizer.json").write_text("{}")
    then = os.stat(folder).st_mtime - 3600
    for path in Path(folder).iterdir():
        os.utime(path, (then, then))
    return folder


def values(folder):
    weight_map = json.loads(Path(folder, INDEX).read_text())["weight_map"]
    return {key: load_file(f"{folder}/{name}")[key][0].item() for key, name in weight_map.items()}


def snapshot():
    files = (path for path in Path().rglob("*") if path.is_file())
    return {str(path): (path.stat().st_ino, path.read_bytes()) for path in files}


def relative(paths):
    return [path.removeprefix(os.getcwd() + "/") for path in paths]


def tells_of_mix(result):
    return any("two versions" in text for text in result["notices"])


def load_dcp(folder, **state):
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


@pytest.mark.parametrize("options", [{}, {"shard": "1GB"}, {"destination": "copy/"}])
def test_a_dry_run_changes_nothing_and_lists_what_the_save_then_does(opened, options):
    checkpoint = opened(write_model())
    checkpoint.set("l/1", 5)
    before, session, revision = snapshot(), checkpoint.session, checkpoint.revision
    plan = checkpoint.save(dry_run=True, **options)
    assert (snapshot(), checkpoint.session, checkpoint.revision) == (before, session, revision)
    assert (plan["dryRun"], plan["bytes"], plan["unsaved"]) == (True, 0, 1)
    assert not os.path.exists("copy")

    result = checkpoint.save(**options)
    after = snapshot()
    assert set(relative(plan["written"])) == {n for n in after if after[n] != before.get(n)}
    assert set(relative(plan["removed"])) == before.keys() - after.keys()
    same = {name for name in after if after[name] == before.get(name)}
    assert set(relative(plan["kept"])) == (set() if "destination" in options else same)
    assert plan["spaceNeeded"] >= result["bytes"] > 0


def test_a_dry_run_on_the_command_line(daemon):
    lines = daemon.out(write_model(), "export", "/", "one.safetensors", "-n").splitlines()
    assert [line.split() for line in lines[:-1]] == [
        ["write", "one.safetensors"],
        ["leave", "behind", "model/config.json"],
        ["leave", "behind", "model/tokenizer.json"],
    ]
    assert lines[-1].startswith("would save one.safetensors (safetensors, needs ")
    assert os.listdir() == ["model"]


@pytest.mark.parametrize("destination", ["taken.pt", "absent/new.pt", "new.safetensors"])
def test_a_dry_run_refuses_as_the_save_does(opened, destination):
    checkpoint = opened(saved({"w": torch.ones(2), "step": 3}, "model.pt"))
    Path("taken.pt").write_text("mine")
    errors = []
    for dry_run in (True, False):
        with pytest.raises(graftd.Error) as caught:
            checkpoint.save(destination, dry_run=dry_run)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_a_half_rewritten_folder_is_not_exported_until_it_is_whole(opened):
    checkpoint = opened(write_model())
    for number in (0, 1):
        write_shard(number, 2)
        assert tells_of_mix(checkpoint.ls()) and tells_of_mix(checkpoint.ls())
        with pytest.raises(graftd.SourceChangedError, match=r"00003-of-00003.safetensors did not"):
            checkpoint.export("/", "out.safetensors")
    assert tells_of_mix(checkpoint.export("/", "forced.safetensors", force=True))
    write_shard(2, 2)
    assert not tells_of_mix(checkpoint.export("/", "out.safetensors"))
    assert {tensor[0].item() for tensor in load_file("out.safetensors").values()} == {2}


def test_reload_accepts_a_partial_rewrite_but_not_the_next_one(opened):
    checkpoint = opened(write_model())
    write_shard(0, 2)
    assert tells_of_mix(checkpoint.reload())
    assert not tells_of_mix(checkpoint.export("/", "out.safetensors"))
    write_shard(1, 2)
    with pytest.raises(graftd.SourceChangedError):
        checkpoint.save("copy/")


def test_edits_that_move_to_a_mix_are_not_saved_elsewhere_unawares(opened):
    checkpoint = opened(write_model())
    checkpoint.rm("l/2")
    write_shard(0, 2)
    assert tells_of_mix(checkpoint.reload())
    for options in ({"destination": "copy/"}, {"shard": "1GB"}):
        with pytest.raises(graftd.SourceChangedError):
            checkpoint.save(**options)


def test_a_distributed_checkpoint_with_only_new_chunks_is_a_mix(opened):
    for folder, value in (("run", 1.0), ("next", 2.0)):
        writer = dcp.FileSystemWriter(folder, single_file_per_rank=False)
        state = {"a": torch.full((2,), value), "b": torch.full((2,), value)}
        dcp.save(state, storage_writer=writer, no_dist=True)
    checkpoint = opened("run")
    for name in ("__0_0.distcp", "__0_1.distcp", ".metadata"):
        os.replace(f"next/{name}", f"run/{name}")
        assert tells_of_mix(checkpoint.ls()) == (name != ".metadata")


def test_an_onnx_model_with_only_new_external_data_is_a_mix(opened):
    import onnx

    for folder, value in (("old", 1), ("new", 2)):
        os.mkdir(folder)
        weight = onnx.numpy_helper.from_array(np.full(512, value, "f"), "w")
        output = onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [512])
        model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [output], [weight]))
        onnx.save(model, f"{folder}/m.onnx", save_as_external_data=True, location="m.data")
    checkpoint = opened("old/m.onnx")
    for name in ("m.data", "m.onnx"):
        os.replace(f"new/{name}", f"old/{name}")
        assert tells_of_mix(checkpoint.ls()) == (name == "m.data")


def test_a_fresh_open_tells_a_mix_by_times_or_by_steps(daemon):
    assert not tells_of_mix(daemon.json(write_model(), "--private", "ls"))
    write_shard(0, 2)
    assert "two versions" in daemon.run("model", "--private", "ls").stderr
    for number in range(3):
        write_shard(number, 2, step="200" if number else "300")
    assert "has step 300" in daemon.run("model", "--private", "ls").stderr


@pytest.mark.parametrize("file", ["model", shard(1)])
def test_a_save_of_one_shard_by_graftd_is_not_a_mix(opened, daemon, file):
    try:
        os.setxattr(".", "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")
    follower = opened(write_model(), private=True)
    daemon.run(file, "-c", "set l/1 7; save")
    assert not tells_of_mix(follower.save("copy/"))
    assert values("copy") == {"l.0": 1, "l.1": 7, "l.2": 1}
    assert "two versions" not in daemon.run("model", "--private", "ls").stderr


def test_a_folder_that_was_resharded_meanwhile_is_not_replaced_unawares(opened):
    os.mkdir("model")
    save_file({"a": torch.ones(4), "b": torch.ones(4)}, "model/model.safetensors")
    mine, other = opened("model"), opened("model", private=True)
    other.set("a", 2)
    mine.save(shard=16)
    with pytest.raises(graftd.SourceChangedError):
        other.save()
    assert values("model") == {"a": 1, "b": 1}


def test_the_hub_cache_is_written_only_by_force(opened):
    revision = "a" * 40
    folder = write_model(f"hub/models--org--name/snapshots/{revision}")
    pinned = huggingface_hub.hf_hub_download(
        "org/name", INDEX, cache_dir="hub", revision=revision, local_files_only=True
    )
    checkpoint, before = opened(os.path.dirname(pinned)), snapshot()
    checkpoint.set("l/0", 3)
    for write in (checkpoint.save, lambda: checkpoint.export("l", f"{folder}/part.pt")):
        with pytest.raises(graftd.ExistsError, match=r"Hugging Face cache.*outside the cache.*-f"):
            write()
    assert snapshot() == before
    assert any("cache" in text for text in checkpoint.save(force=True)["notices"])
    assert values(folder)["l.0"] == 3
    assert not any("Hugging Face cache" in text for text in checkpoint.save("mine/")["notices"])


@pytest.mark.parametrize("edit", ["mv l/1 l/9", "rm l/1", "cp l/1 extra", "resize l/1 6"])
def test_a_lone_shard_is_not_saved_so_that_its_folder_breaks(daemon, edit):
    folder = os.path.abspath(write_model())
    assert f"open {folder} " in daemon.run(shard(1), "ls").stderr
    before = snapshot()
    assert f"Open {folder} and" in daemon.error(shard(1), "-c", f"{edit}; save")
    assert snapshot() == before
    assert "part of the model" in daemon.run(shard(1), "-c", f"{edit}; save -f").stderr
    assert snapshot()[shard(1)] != before[shard(1)]


def test_a_file_of_a_split_gguf_keeps_its_count_of_tensors(daemon):
    import gguf

    writer = gguf.GGUFWriter("m.gguf", "test", split_max_tensors=2)
    for name in "abcd":
        writer.add_tensor(name, np.ones(2, "f"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    file = "m-00002-of-00002.gguf"
    assert "split model" in daemon.error(file, "-c", "rm c; save")
    daemon.run(file, "-c", "set c 2; save")
    assert [tensor.data[0] for tensor in gguf.GGUFReader(file).tensors] == [2, 1]


def test_a_save_that_mends_a_shard_is_allowed(daemon):
    write_model()
    save_file({"wrong": torch.ones(4)}, shard(1))
    daemon.run(shard(1), "-c", "mv wrong l/1; save")
    assert values("model")["l.1"] == 1


def test_debris_is_not_copied_and_what_stays_behind_is_named(opened):
    write_model()
    for name in (".nfs000000000123abcd00000001", ".graftd-lock", "pytorch_model.bin", ".git/HEAD"):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text("x")
    os.symlink("nowhere", "model/broken")
    os.symlink(".git", "model/linked")
    result = opened("model").save("copy/")
    left = [".git/", "broken", "linked/", "pytorch_model.bin"]
    assert relative(result["leftBehind"]) == [f"model/{name}" for name in left]
    assert any(text.endswith(", ".join(left)) for text in result["notices"])
    shards = {os.path.basename(shard(n)) for n in range(3)}
    assert set(os.listdir("copy")) == {INDEX, "config.json", "tokenizer.json", *shards}


@pytest.fixture
def megatron():
    dcp.save({"w": torch.ones(2), "v": torch.ones(3)}, checkpoint_id="run", no_dist=True)
    torch.save({"iteration": 5}, "run/common.pt")
    Path("run/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    index = pickle.loads(Path("run/.metadata").read_bytes())
    index.mcore_data = {"w": {"nd_reformulated_orig_global_shape": torch.Size([2])}}
    shared = [1.5, b"x" * 5000, "é" * 20000, bytearray(b"ab"), 2**80, None]
    index.odd = OrderedDict(a=shared, b=shared, c={1, 2}, d=frozenset("a"), e=Path("/x"), f=())
    index.state_dict_metadata["v"].hint = ("kept", 1)
    Path("run/.metadata").write_bytes(pickle.dumps(index))
    return index


@pytest.mark.parametrize("destination", [None, "copy"])
def test_all_of_a_megatron_checkpoint_comes_along(opened, megatron, destination):
    checkpoint, folder = opened("run"), destination or "run"
    checkpoint.set("w", 4)
    assert checkpoint.save(destination)["leftBehind"] == []
    index = dcp.FileSystemReader(folder).read_metadata()
    assert (index.mcore_data, index.odd) == (megatron.mcore_data, megatron.odd)
    assert index.odd["a"] is index.odd["b"]
    assert index.storage_meta.save_id == megatron.storage_meta.save_id
    assert index.state_dict_metadata["v"].hint == ("kept", 1)
    assert load_dcp(folder, w=torch.zeros(2))["w"].tolist() == [4, 4]
    assert torch.load(f"{folder}/common.pt") == {"iteration": 5}
    assert json.loads(Path(folder, "metadata.json").read_text())["sharded_backend"] == "torch_dist"


def test_what_a_megatron_checkpoint_loses_or_outgrows_is_named(opened, megatron):
    checkpoint = opened("run")
    said = " ".join(checkpoint.export("/", "all.pt")["notices"])
    assert all(name in said for name in ("common.pt", "metadata.json", "mcore_data"))
    checkpoint.mv("w", "u")
    assert any("mcore_data" in text and " w " in text for text in checkpoint.save()["notices"])


def test_a_failure_after_the_commit_is_a_warning(new_daemon):
    daemon = new_daemon()
    checkpoint = graftd.open(write_model())
    checkpoint.set("l/0", 3)
    [journal] = Path(daemon.home).rglob("journal")
    journal.rename(journal.with_name("moved"))
    journal.mkdir()  # so that the step which takes the edit out of this session cannot be logged
    result = checkpoint.save("copy/")
    assert any(text.startswith("the save is complete, but") for text in result["notices"])
    assert (checkpoint.file, result["unsaved"]) == (os.path.abspath("copy"), 0)
    assert (values("copy")["l.0"], values("model")["l.0"]) == (3, 1)
    journal.rmdir()


def test_a_note_names_its_file_and_ends_with_the_repair(daemon):
    save_file({"w": torch.ones(2)}, "m.safetensors")
    with open("m.safetensors", "ab") as file:
        file.write(bytes(37))
    first, second = daemon.run("m.safetensors", "save").stderr.splitlines()
    assert "m.safetensors: 37 bytes" in first and "does not apply to the saved" in second
    assert load_file("m.safetensors")["w"].tolist() == [1, 1]
    assert daemon.run("m.safetensors", "ls").stderr == ""
