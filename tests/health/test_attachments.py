"""Values that are in a file but not in its tree of tensors must not pass for healthy or equal."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from support.samples import saved


def parameter(**attributes):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    vars(weight).update(attributes)
    return weight


def test_nan_in_an_attached_tensor_is_damage(opened):
    master = torch.tensor([1, math.nan, math.nan])
    state = {"weight": parameter(master=master, grad_sum=torch.zeros(2, 2)), "fine": parameter(a=1)}
    report = opened(saved(state, "a.pt")).check()
    [finding] = (each for each in report["findings"] if each["kind"] != "pickle")
    assert (report["ok"], finding["path"], finding["count"]) == (False, "/weight", 2)
    assert finding["message"].startswith("in its attribute master: 2 NaN among 3 values")


@pytest.mark.parametrize("key", ["w", 0])
def test_a_flipped_bit_in_an_attached_tensor_is_found_and_salvaged_around(daemon, key):
    master = torch.arange(64.0)
    weight = parameter(master=master)
    file = Path(saved({"m": {key: weight} if key else [weight]}, "a.pt"))
    raw = bytearray(file.read_bytes())
    raw[raw.index(master.numpy().tobytes()) + 9] ^= 1
    file.write_bytes(raw)
    assert "in its attribute master" in daemon.out("a.pt", "check", status=1)
    assert f"/m/{key}/__dict__" in daemon.run("a.pt", "salvage", "b.pt").stdout
    rescued = torch.load("b.pt")["m"][key]
    assert torch.equal(rescued, weight) and not vars(rescued)


@pytest.mark.parametrize(
    ("attributes", "differs"),
    [
        ({"axis": 0, "master": torch.ones(2)}, False),
        ({"axis": 1, "master": torch.ones(2)}, True),
        ({"axis": 0, "master": torch.zeros(2)}, True),
        ({}, True),
    ],
)
def test_attributes_count_in_a_diff(daemon, attributes, differs):
    saved({"w": parameter(axis=0, master=torch.ones(2))}, "old.pt")
    saved({"w": parameter(**attributes)}, "new.pt")
    shown = daemon.out("new.pt", "diff", "old.pt", status=int(differs))
    assert ("its attributes differ" in shown) == differs


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arrays_that_are_not_plain_are_named_as_unsearched(daemon, protocol):
    arrays = {
        "masked": np.ma.array([1, math.nan], mask=[True, False]),
        "matrix": np.matrix([[math.nan]]),
        "records": np.array([(1, math.nan)], [("a", "i1"), ("b", "f4")]),
        "words": np.array(["a", "b"]),
        "plain": np.ones(2),
    }
    Path("a.pkl").write_bytes(pickle.dumps(arrays, protocol))
    note = daemon.run("a.pkl", "check").stderr
    assert [name for name in arrays if f"/{name}" in note] == ["masked", "matrix", "records"]
