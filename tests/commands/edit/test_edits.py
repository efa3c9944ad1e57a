import decimal
import pathlib

import numpy as np
import pytest
import torch

import graftd
from support.comparing import assert_same, load_trusted
from support.samples import network, saved


@pytest.mark.parametrize(
    ("old", "literal", "new"),
    [
        (0.5, "1", 1.0),
        (3, "1e3", 1000),
        (3, "2.5", 2.5),
        (True, "false", False),
        (True, "0", False),
        ("old", "123", "123"),
        ("old", "two words", "two words"),
        ("old", "None", None),
        (None, "[1, 2]", [1, 2]),
        (None, '{"a": true}', {"a": True}),
        ((0.9, 0.99), "[0.8, 0.9]", (0.8, 0.9)),
        (0.5, "-inf", float("-inf")),
        (b"x", "yz", b"yz"),
        (np.float32(1), "0.25", np.float32(0.25)),
        (np.int8(1), "300", 300),
        (pathlib.PosixPath("a/b"), "/data/c", pathlib.PosixPath("/data/c")),
        (torch.tensor(5.0), "0", torch.tensor(0.0)),
        (torch.ones(2, 2, dtype=torch.bfloat16), "0.5", torch.full((2, 2), 0.5).bfloat16()),
        (torch.zeros(2, dtype=torch.int64), "[1, 2]", torch.tensor([1, 2])),
    ],
)
def test_set_keeps_the_type_where_it_can(opened, old, literal, new):
    checkpoint = opened(saved({"before": 0, "x": old, "after": 0}, "a.pt"))
    checkpoint.set("x", literal)
    checkpoint.save()
    assert_same(load_trusted("a.pt"), {"before": 0, "x": new, "after": 0})


@pytest.mark.parametrize(("dtype", "literal"), [("int8", "300"), ("int64", "0.5"), ("half", "1e9")])
def test_set_refuses_what_a_tensor_cannot_hold(opened, dtype, literal):
    checkpoint = opened(saved({"x": torch.zeros(2, dtype=getattr(torch, dtype))}, "a.pt"))
    with pytest.raises(graftd.UsageError, match="cannot hold"):
        checkpoint.set("x", literal)


def test_set_makes_an_entry_but_no_directory(opened):
    checkpoint = opened(saved({"labels": {0: "cat"}, "items": [1]}, "a.pt"))
    assert checkpoint.set("labels/1", "dog")["notices"] == ["/labels/1 is a new entry"]
    checkpoint.set("items/1", 5)
    assert checkpoint["/"] == {"labels": {0: "cat", 1: "dog"}, "items": [1, 5]}
    with pytest.raises(graftd.NotFoundError, match="did you mean /labels"):
        checkpoint.set("lables/2", "bird")


def test_key_types_survive_moves(opened):
    checkpoint = opened(saved({"a": {0: "int", "0": "str", (1, "t"): 2, None: 3}, "b": {}}, "a.pt"))
    checkpoint.mv("a/*", "b")
    checkpoint.mv("b/0~int", "b/7")
    checkpoint.save()
    assert torch.load("a.pt") == {"a": {}, "b": {7: "int", "0": "str", (1, "t"): 2, None: 3}}


def test_two_paths_never_share_a_key(opened):
    checkpoint = opened(saved({"n.x": 1, "n": {"x": 2}, "y": 3}, "a.pt"))
    checkpoint.rm("n")
    with pytest.raises(graftd.Error, match="same key"):
        checkpoint.mv("y", "n/x")


def test_a_value_can_also_be_a_directory(opened):
    checkpoint = opened(saved({"k": 1, "k.adam": 2, "z": 3}, "a.pt"))
    checkpoint.mv("k", "kernel")
    checkpoint.mv("z", "kernel", force=True)
    assert checkpoint["/"] == {"kernel": 3, "kernel.adam": 2}


def test_lists_renumber_and_records_keep_their_length(opened):
    checkpoint = opened(saved({"l": list("abcd"), "p": decimal.DecimalTuple(0, (1,), 2)}, "a.pt"))
    checkpoint.rm("l/{0,2}")
    checkpoint.cp("l/0", "l")
    assert checkpoint["l"] == ["b", "d", "b"]
    with pytest.raises(graftd.UsageError, match="fields are fixed"):
        checkpoint.rm("p/0")
    with pytest.raises(graftd.UsageError, match="numbered"):
        checkpoint.mv("l/0", "l/name")


def test_a_copy_keeps_its_own_ties_and_shares_nothing(opened):
    weight = torch.randn(3)
    checkpoint = opened(saved({"model": {"a": weight, "b": weight}}, "a.pt"))
    checkpoint.cp("model", "ema")
    twin = weight.clone()
    expected = {"model": {"a": weight, "b": weight}, "ema": {"a": twin, "b": twin}}
    checkpoint.save()
    assert_same(torch.load("a.pt"), expected)


def test_a_pickled_module_can_be_edited_and_still_runs(opened):
    checkpoint = opened(saved(network(), "a.pt"))
    assert [e["name"] for e in checkpoint.ls("classifier")["entries"]] == ["bias", "weight"]
    checkpoint.mv("classifier", "head")
    checkpoint.set("head/bias", 0)
    checkpoint.save()
    loaded, expected = load_trusted("a.pt").eval(), network().eval()
    torch.nn.init.zeros_(expected.classifier.bias)
    inputs = torch.randn(2, 3, 4, 4)
    assert torch.equal(loaded(inputs), expected(inputs))
    assert isinstance(loaded.head.bias, torch.nn.Parameter)


def test_retagging_needs_no_gpu_and_keeps_ties(opened):
    weight = torch.randn(3)
    checkpoint = opened(saved({"a": weight, "b": weight[1:], "c": torch.ones(1)}, "a.pt"))
    assert "also retags /b" in checkpoint.device("a", "cuda:3")["notices"][0]
    checkpoint.save()
    tags = []

    def stay_on_cpu(storage, tag):
        tags.append(tag)
        return storage

    loaded = torch.load("a.pt", map_location=stay_on_cpu)
    assert tags == ["cuda:3", "cpu"]
    assert_same(loaded, {"a": weight, "b": weight[1:], "c": torch.ones(1)})
    checkpoint.device("/", "cpu")
    checkpoint.save()
    assert torch.load("a.pt")["a"].is_cpu
    with pytest.raises(graftd.UsageError, match="not a device"):
        checkpoint.device("/", "gpu")


def test_a_dry_run_shows_the_effect_and_changes_nothing(daemon):
    saved({"a.w": 1, "b.w": 2}, "a.pt")
    assert daemon.out("a.pt", "rm", "-n", "*/w") == "would remove /a/w\nwould remove /b/w\n"
    assert daemon.json("a.pt", "status")["revision"] == 0


def test_an_edit_is_all_or_nothing(opened):
    checkpoint = opened(saved({"a": 1, "b": 2, "d": {"b": 3}}, "a.pt"))
    with pytest.raises(graftd.ExistsError):
        checkpoint.mv(["a", "b"], "d")
    with pytest.raises(graftd.NotFoundError):
        checkpoint.rm("a", "missing")
    assert checkpoint["/"] == {"a": 1, "b": 2, "d": {"b": 3}}


def test_a_huge_directory_stays_right_through_many_edits(opened):
    state = {f"k{number}": number for number in range(2000)}
    checkpoint = opened(saved(state, "a.pt"))
    with checkpoint.batch():
        for number in range(0, 1200, 3):
            checkpoint.mv(f"k{number}", f"m{number}")
            checkpoint.rm(f"k{number + 1}")
    kept = [n for n in range(2000) if n >= 1200 or n % 3 != 1]
    assert list(checkpoint["/"].items()) == [
        (f"{'km'[n < 1200 and n % 3 == 0]}{n}", n) for n in kept
    ]
    assert checkpoint.ls(limit=0)["total"] == len(kept)
