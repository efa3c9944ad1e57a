"""A program's own values: parts of tensors, modules, state dicts, and objects handed back."""

import copy
import datetime
import json
import os
import pathlib
import random

import numpy as np
import pytest
import torch
import yaml

import graftd
from support.comparing import assert_same, load_trusted
from support.samples import saved


def random_index(chance, shape):
    items, has_list = [], False
    for size in shape[: chance.randint(1, len(shape))]:
        kind = chance.choice(["int", "slice", "slice", "list"])
        if kind == "int":
            items.append(chance.randrange(-size, size))
        elif kind == "list" and not has_list:
            items.append(chance.sample(range(size), chance.randint(1, size)))
            has_list = True
        else:
            items.append(
                slice(chance.randrange(size), size - chance.randrange(2), chance.randint(1, 3))
            )
    words = (f"{i.start}:{i.stop}:{i.step}" if isinstance(i, slice) else str(i) for i in items)
    return tuple(items), f"[{', '.join(words)}]"


def test_parts_are_assigned_as_torch_assigns_them(opened):
    chance, model = random.Random(1), {"w": torch.randn(5, 7, 6).permute(2, 0, 1)}
    model["tied"] = model["w"]
    checkpoint = opened(saved(model, "a.pt"))
    for _ in range(30):
        index, text = random_index(chance, model["w"].shape)
        shape = model["w"][index].shape
        value = torch.randn([chance.choice([n, n, 1]) for n in shape[chance.randint(0, 1) :]])
        checkpoint["w" + text] = model["w"][index] = value
        index, text = random_index(chance, model["w"].shape)
        assert torch.equal(checkpoint["tied" + text], model["w"][index])
    checkpoint.save("b.pt")
    loaded = torch.load("b.pt")
    assert torch.equal(loaded["w"], model["w"])
    assert loaded["w"].data_ptr() == loaded["tied"].data_ptr()


def test_a_part_keeps_its_dtype_and_undoes(opened):
    half = torch.nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16))
    state = {"half": half, "array": np.arange(4, dtype="int16"), "one": torch.tensor(1.0).double()}
    checkpoint = opened(saved(state, "a.pt"))
    checkpoint["half[..., 1]"] = 0.1
    checkpoint["array[1:3]"] = [7, 8.0]
    checkpoint["one[...]"] = 0.1
    assert checkpoint.log()["entries"][-2]["command"] == "put /array[1:3]"
    checkpoint.save("b.pt")
    half.data[..., 1], state["array"][1:3], state["one"][...] = 0.1, [7, 8], 0.1
    assert_same(load_trusted("b.pt"), state)
    checkpoint["array[0]"] = 5
    checkpoint.undo()
    assert checkpoint["array"].tolist() == [0, 7, 8, 3]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("bytes[0]", 256, "uint8, which cannot hold 256"),
        ("bytes[0]", 0.5, "cannot hold 0.5"),
        ("bytes[0]", float("nan"), "cannot hold nan"),
        ("half[0]", 1e6, "float16, which cannot hold 1e"),
        ("half[0]", 1j, "complex"),
        ("half[0]", "text", "takes numbers"),
        ("half[0]", [1, 2], r"shape \[2\] does not fit a part of \[3\]"),
        ("half[2]", 0, "out of range"),
        ("half[[0, -2]]", 0, "twice"),
        ("epoch[0]", 0, "not a tensor"),
        ("sparse[0]", 0, "dense"),
    ],
)
def test_a_part_refuses_what_it_cannot_hold(opened, path, value, message):
    state = {"bytes": torch.zeros(3).byte(), "half": torch.zeros(2, 3).half(), "epoch": 1}
    checkpoint = opened(saved(state | {"sparse": torch.eye(2).to_sparse()}, "a.pt"))
    with pytest.raises(graftd.UsageError, match=message):
        checkpoint[path] = value
    assert checkpoint.status()["unsaved"] == 0


def test_parts_come_back_after_a_crash(new_daemon):
    daemon, weight = new_daemon(), torch.zeros(600, 1000)
    checkpoint = graftd.open(saved({"w": weight}, "a.pt"))
    checkpoint["w[1::2]"] = weight[1::2] = torch.randn(300, 1000)
    checkpoint["w[:, [5, 2]]"] = weight[:, [5, 2]] = torch.randn(600, 2)
    daemon.kill()
    assert torch.equal(graftd.open("a.pt")["w"], weight)


def test_keys_are_those_of_a_mapping(opened):
    checkpoint = opened(saved({"model": {"fc.weight": torch.ones(2)}, "a b": 3}, "a.pt"))
    assert checkpoint.keys() == list(checkpoint) == ["/a\\ b", "/model"]
    assert dict(checkpoint)["/a\\ b"] == 3
    assert checkpoint.keys("model") == ["/model/fc"]
    assert checkpoint.keys(recursive=True) == ["/a\\ b", "/model/fc/weight"]


class Network(torch.nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5))
        self.head = torch.nn.Linear(5, classes)


def test_fit_takes_a_module(opened):
    weights = {f"module.{key}": value for key, value in Network().state_dict().items()}
    checkpoint = opened(saved(weights, "a.pt"))
    assert not checkpoint.fit(Network())["ok"]
    assert checkpoint.fit(Network(), apply=True)["ok"]
    Network().load_state_dict(checkpoint.state_dict())
    with torch.device("meta"):
        huge = Network(10**11)
    assert checkpoint.fit(huge)["misshapen"][0]["expected"] == [10**11, 5]
    with pytest.raises(graftd.UsageError, match="a file, a module or a state dict"):
        checkpoint.fit(3)


def test_diff_takes_a_state_dict_or_a_module(opened):
    network = Network()
    training = opened(saved({"model": network.state_dict(), "epoch": 2}, "a.pt"))
    plain = opened(saved(network.state_dict(), "b.pt"))
    assert plain.diff(network)["ok"] and plain.diff(network.state_dict())["ok"]
    assert training.diff(network.state_dict(), "model")["ok"]
    network.head.bias.data[1] += 2
    result = training.diff(network.state_dict(), "model")
    [found] = result["differences"]
    assert (found["path"], found["changed"]) == ("/model/head/bias", 1)
    assert found["maxAbs"] == pytest.approx(2) and result["before"] == "the state dict"


def test_a_dict_with_objects_is_assigned_back(opened):
    day, folder = datetime.date(2020, 2, 3), pathlib.PurePosixPath("/data")
    settings = {"lr": 0.1, "day": day, "again": day, "act": torch.nn.ReLU, "paths": [folder]}
    checkpoint = opened(saved({"settings": settings}, "a.pt"))
    fetched = copy.deepcopy(checkpoint["settings"])
    assert isinstance(fetched["day"], graftd.Opaque)
    checkpoint["settings"] = fetched
    assert checkpoint.status()["unsaved"] == 0
    checkpoint.set("settings/act", "gone")
    checkpoint["settings"]  # a later fetch does not change what the objects are
    for each in (fetched, settings):
        each["lr"] = 0.5
        each["paths"].append(each["day"])
    checkpoint["settings"], checkpoint["copy"] = fetched, (fetched["paths"][0],)
    checkpoint.save()
    loaded = load_trusted("a.pt")
    assert loaded == {"settings": settings, "copy": (folder,)}
    assert loaded["settings"]["day"] is loaded["settings"]["again"]
    with pytest.raises(graftd.UsageError, match="fetch it again"):
        opened(saved({}, "b.pt"))["settings"] = fetched


def test_a_result_is_stored_as_any_dict_is(opened):
    checkpoint = opened(saved({"w": torch.ones(2)}, "a.pt"))
    result = checkpoint.stats()
    plain = json.loads(json.dumps(result))
    assert result == plain and repr(result) == repr(plain)
    assert yaml.safe_dump(result) == yaml.dump(result) == yaml.safe_dump(plain)
    assert type(copy.deepcopy(result)) is type(copy.copy(result)) is dict
    assert torch.load(saved({"stats": result}, "b.pt"))["stats"] == plain
    checkpoint["stats"] = result
    checkpoint.save()
    assert type(torch.load(os.path.abspath("a.pt"))["stats"]) is dict
