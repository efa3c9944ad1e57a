"""Another program writes the checkpoint while graftd has it open, or while no daemon runs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.hosts import cluster

INDEX = "model/model.safetensors.index.json"
SINGLE = "model/model.safetensors"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
WEIGHT = np.arange(4.0).reshape(2, 2)


def write_shard(key, value):
    save_file({key: np.full(4, float(value))}, f"model/{SHARDS[key]}")


def write_shards():
    os.makedirs("model", exist_ok=True)
    for key in SHARDS:
        write_shard(key, 1)
    Path(INDEX).write_text(json.dumps({"weight_map": SHARDS}))


def write_single():
    os.makedirs("model", exist_ok=True)
    save_file({key: np.full(4, 2.0) for key in SHARDS}, SINGLE)


def contents():
    return {path.name: path.read_bytes() for path in Path("model").iterdir()}


def test_a_save_leaves_shards_that_a_trainer_put_beside_its_file(daemon):
    write_single()
    daemon.run("model", "set", "a", "7")
    write_shards()
    before = contents()
    assert SHARDS["a"] in daemon.error("model", "save", "--shard", "32B")
    assert "still in the folder" in daemon.run("model", "save").stderr
    assert load_file(SINGLE)["a"][0] == 7
    assert contents() | {"model.safetensors": before["model.safetensors"]} == before


def test_a_save_removes_a_trainers_single_file_only_by_force(daemon):
    write_shards()
    daemon.run("model", "set", "a", "7")
    write_single()
    before = contents()
    for flags in ((), ("-n",), ("--shard", "1GB")):
        assert "other weights" in daemon.error("model", "save", *flags)
    assert contents() == before
    daemon.run("model", "save", "-f")
    assert not os.path.exists(SINGLE) and load_file(f"model/{SHARDS['a']}")["a"][0] == 7


def test_an_index_without_shards_is_still_removed(daemon):
    write_single()
    Path(INDEX).write_text(json.dumps({"weight_map": SHARDS}))
    daemon.run("model", "-c", "mv a c; save")
    assert os.listdir("model") == ["model.safetensors"]


def test_an_export_that_hides_the_shards_says_so(daemon):
    write_shards()
    assert "in place of the shards" in daemon.run("model", "export", "/", SINGLE).stderr


def test_a_mix_is_told_to_other_readers_until_it_is_accepted(daemon):
    write_shards()
    shutil.copytree("model", "other")
    daemon.run("model", "ls")
    write_shard("a", 2)
    assert "two versions" in daemon.run("other", "-c", "cp model::a c; revert").stderr
    assert "two versions" in daemon.error("model", "--private", "export", "/", "out.safetensors")
    daemon.run("model", "reload")
    daemon.run("model", "--private", "export", "/", "out.safetensors")


def test_a_deleted_folder_is_saved_without_naming_its_neighbours(daemon):
    write_shards()
    Path("neighbour.txt").touch()
    daemon.run("model", "mv", "a", "c")
    shutil.rmtree("model")
    assert "`save DEST/`" in daemon.error("model", "save")
    notes = daemon.run("model", "save", "copy/").stderr
    assert "is gone" in notes and "neighbour" not in notes
    assert list(load_file(f"copy/{SHARDS['a']}")) == ["c"]


def test_after_a_kill_a_mix_is_noticed_and_a_deleted_files_edits_can_be_dropped(new_daemon):
    daemon = new_daemon()
    write_shards()
    save_file({"w": WEIGHT}, "gone.safetensors")
    daemon.run("model", "set", "b", "7")
    daemon.run("gone.safetensors", "rm", "w")
    daemon.kill()
    write_shard("a", 2)
    os.unlink("gone.safetensors")
    assert "two versions" in daemon.error("model", "export", "/", "out.safetensors")
    shutil.rmtree(daemon.error("gone.safetensors", "ls").split("to drop them, delete ")[1].strip())
    assert daemon.json("daemon", "status")["recoverable"] == []


@pytest.mark.parametrize(("choice", "expected"), [("revert", WEIGHT.T), ("reload", WEIGHT)])
def test_edits_that_a_dying_daemon_saved_are_not_made_again_unasked(
    daemon, tmp_path, choice, expected
):
    file = "m.safetensors"
    save_file({"w": WEIGHT, "x": np.zeros(1)}, file)
    with cluster(tmp_path / "home") as host:
        dying = host("a", die="journal")
        dying.run(file, "transpose", "w")
        dying.error(file, "save")
        daemon.run(file, "-c", "set x 1; save")
        restarted = host("a")
        assert "may hold them already" in restarted.error(file, "save")
        restarted.run(file, choice)
        restarted.run(file, "save")
    saved = load_file(file)
    assert np.array_equal(saved["w"], expected) and saved["x"] == 1
