import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import graftd
from support.tiny_llama import assert_computes_like, llama

INDEX = Path("model/model.safetensors.index.json")


def contents():
    return {path.name: path.read_bytes() for path in Path("model").iterdir()}


def shards(files, listed=None):
    os.mkdir("model")
    for name, key in files.items():
        save_file({key: torch.ones(2)}, f"model/model-{name}.safetensors")
    if listed:
        weight_map = {key: f"model-{name}.safetensors" for name, key in listed.items()}
        INDEX.write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("fault", ["earlier", "missing", "cut short"])
def test_a_folder_that_does_not_open_loads_after_it(daemon, fault):
    llama().save_pretrained("model", max_shard_size="10KB")
    llama().save_pretrained("earlier", max_shard_size="4KB")
    right = json.loads(INDEX.read_text())
    if fault == "earlier":
        Path("earlier", INDEX.name).replace(INDEX)
    elif fault == "missing":
        INDEX.unlink()
    else:
        INDEX.write_text(INDEX.read_text()[:90])
    before = contents()
    assert "`reindex` makes a new index" in daemon.error("model", "ls")
    assert daemon.run("model", "reindex", "-n").stdout.startswith(f"would write {INDEX}")
    assert contents() == before
    assert graftd.reindex("model")["tensors"] == len(right["weight_map"])
    assert_computes_like("model", llama())
    made = json.loads(INDEX.read_text())
    assert made["weight_map"] == right["weight_map"]
    assert made["metadata"]["total_size"] == right["metadata"]["total_size"]
    assert {name for name, data in contents().items() if before.get(name) != data} == {INDEX.name}
    assert "is right as it is" in daemon.run("model", "reindex").stdout


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"1-of-2": "a", "2-of-2": "a"}, "a is in both model-1-of-2"),
        ({"1-of-2": "a", "2-of-2": "b", "3-of-3": "c"}, "shards of 2 sets"),
        ({"1-of-3": "a", "3-of-3": "b"}, "it lacks number 2"),
        ({"1-of-3": "a", "2-of-3": "b"}, "it lacks number 3"),
        ({"1-of-1": "a", "2-of-1": "b"}, "past its count"),
        ({"1-of-4": "a", "2-of-4": "b", "3-of-4": "c", "4-of-4": "d"}, "0-of-4.safetensors is mis"),
    ],
)
def test_doubt_is_refused_and_not_advised(daemon, files, cause):
    shards(files, {"0-of-4": "a"})
    before = contents()
    assert "reindex" not in daemon.error("model", "ls")
    assert cause in daemon.error("model", "reindex")
    assert contents() == before


def test_it_says_which_keys_come_and_go(daemon):
    shards({"0-of-1": "a", "1-of-1": "b"}, {"1-of-3": "a", "2-of-3": "gone"})
    with pytest.warns(graftd.CheckpointWarning, match="no shard holds: gone"):
        result = graftd.reindex(INDEX)
    assert (result["added"], result["removed"], result["moved"]) == (["b"], ["gone"], 1)


def test_an_open_session_keeps_its_edits(opened):
    shards({"1-of-2": "a", "2-of-2": "b"}, {"1-of-2": "a"})
    checkpoint = opened("model")
    checkpoint.set("a", 3)
    assert checkpoint.reindex()["added"] == ["b"]
    checkpoint.reload()
    assert (checkpoint["a"].tolist(), checkpoint["b"].tolist()) == ([3, 3], [1, 1])


def test_a_model_of_one_file_needs_none(daemon):
    shards({"1-of-1": "a"})
    save_file({"a": torch.ones(2)}, "model/model.safetensors")
    assert "needs no index" in daemon.error("model", "reindex")
    assert "is one file" in daemon.error("model/model.safetensors", "reindex")
