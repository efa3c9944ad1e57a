import math
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_file

from support.samples import network, saved


def by_path(result):
    return {difference["path"]: difference for difference in result["differences"]}


def test_every_kind_of_difference(opened):
    torch.manual_seed(0)
    old = {name: torch.randn(300, 500) for name in ("same", "gone", "was", "cut", "half", "tuned")}
    new = {
        "same": old["same"].clone(),
        "now": old["was"].clone(),
        "cut": old["cut"][:9].clone(),
        "half": old["half"].half(),
        "tuned": old["tuned"] + torch.randn(300, 500) * 0.1,
        "fresh": torch.ones(2),
    }
    saved(old | {"epoch": 3}, "old.pt")
    result = opened(saved(new | {"epoch": 4}, "new.pt")).diff("old.pt")
    found = by_path(result)
    assert {path: each["kind"] for path, each in found.items()} == {
        "/gone": "removed",
        "/now": "renamed",
        "/fresh": "added",
        **dict.fromkeys(("/cut", "/half", "/tuned", "/epoch"), "changed"),
    }
    assert (found["/now"]["old"], result["unchanged"]) == ("/was", 1)
    assert "shape" in found["/cut"]["aspects"] and "dtype" in found["/half"]["aspects"]
    assert (found["/epoch"]["before"], found["/epoch"]["after"]) == ("3", "4")
    a, b = old["tuned"].double().flatten(), new["tuned"].double().flatten()
    tuned = found["/tuned"]
    assert tuned["maxAbs"] == pytest.approx(float((a - b).abs().max()), rel=1e-6)
    assert tuned["relativeNorm"] == pytest.approx(float((a - b).norm() / a.norm()), rel=1e-6)
    assert tuned["cosine"] == pytest.approx(float(a @ b / a.norm() / b.norm()), rel=1e-6)


def test_a_new_nan_differs_and_an_old_one_does_not(daemon):
    saved({"w": torch.tensor([1.0, 2.0]), "v": torch.tensor([math.nan, 0.0])}, "old.pt")
    saved({"w": torch.tensor([1.0, math.nan]), "v": torch.tensor([-math.nan, 0.0])}, "new.pt")
    [found] = daemon.json("new.pt", "diff", "old.pt", "--atol", "1e9", status=1)["differences"]
    assert (found["path"], found["newNan"]) == ("/w", 1)


@pytest.mark.parametrize("seed", range(5))
def test_tolerances_are_those_of_isclose(opened, seed):
    torch.manual_seed(seed)
    old = torch.randn(400_000, dtype=torch.float64)
    new = old + torch.randn_like(old) * 1e-3
    atol, rtol = 1e-3 * seed, 1e-3 * (4 - seed)
    saved({"w": old}, "old.pt")
    ckpt = opened(saved({"w": new}, "new.pt"))
    [found] = ckpt.diff("old.pt", atol=atol, rtol=rtol)["differences"]
    assert found["changed"] == int((~torch.isclose(new, old, rtol, atol)).sum())
    assert ckpt.diff("old.pt", atol=0.1)["ok"]


def test_across_formats_layouts_and_subtrees(daemon):
    weights = network().state_dict()
    save_file(weights, "a.safetensors")
    turned = {k: v.t().contiguous().t() if v.dim() == 2 else v for k, v in weights.items()}
    saved({"model": turned, "ema": network(1).state_dict()}, "b.pt")
    daemon.run("a.safetensors", "diff", "b.pt::model")
    daemon.run("b.pt", "diff", "a.safetensors", "model")
    assert "classifier/weight" in daemon.out("b.pt", "diff", "::ema", "model", status=1)


def test_without_another_file_it_shows_the_unsaved_changes(opened):
    ckpt = opened(saved(network().state_dict(), "a.pt"))
    assert ckpt.diff()["ok"]
    ckpt.mv("/classifier/weight", "/head")
    ckpt["/classifier/bias"] = torch.zeros(5)
    kinds = {path: each["kind"] for path, each in by_path(ckpt.diff()).items()}
    assert kinds == {"/head": "renamed", "/classifier/bias": "changed"}


def test_repeated_layers_are_folded(daemon):
    for name, value in (("old.pt", 1.0), ("new.pt", 2.0)):
        saved(
            {f"layers.{n}.fc.weight": torch.full((3,), value + n) * n for n in range(1, 41)}, name
        )
    assert len(daemon.out("new.pt", "diff", "old.pt", status=1).splitlines()) < 8
    assert len(daemon.out("new.pt", "diff", "old.pt", "-a", status=1).splitlines()) >= 40


def test_renumbered_layers_are_renames_although_their_new_names_were_taken(opened):
    torch.manual_seed(0)
    state = {f"layers.{n}.weight": torch.randn(99) for n in range(4)}
    saved(state | {f"layers.{n}.norm": torch.ones(9) for n in range(4)}, "old.pt")
    ckpt = opened("old.pt")
    ckpt.rm("/layers/1", renumber=True)
    unsaved = ckpt.diff()
    ckpt.save("new.pt")
    for result in (unsaved, ckpt.diff("old.pt")):
        assert sorted((d["kind"], d["path"], d.get("old")) for d in result["differences"]) == [
            *(("removed", f"/layers/1/{name}", None) for name in ("norm", "weight")),
            *(
                ("renamed", f"/layers/{n}/{name}", f"/layers/{n + 1}/{name}")
                for n in (1, 2)
                for name in ("norm", "weight")
            ),
        ]
        assert result["unchanged"] == 2


def test_renumbered_layers_are_folded(daemon):
    file = saved({f"layers.{n}.w": torch.arange(9.0) + n for n in range(9)}, "a.pt")
    shown = daemon.out(file, "-c", "rm --renumber layers/1; diff", status=1)
    assert "/layers/{2..8}/w -> /layers/{1..7}/w (7)" in shown


def test_the_protocol_takes_a_bare_folder(daemon, tmp_path):
    (tmp_path / "base").mkdir()
    save_file({"w": torch.ones(2)}, "base/model.safetensors")
    client = daemon.connect()
    client.open(saved({"w": torch.zeros(2)}, tmp_path / "a.pt"))
    assert by_path(client.do("diff", other=str(tmp_path / "base")))["/w"]["changed"] == 2


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        (torch.nn.Sequential(torch.nn.ReLU()), torch.nn.Sequential(torch.nn.Tanh()), True),
        (torch.nn.Dropout(0.1), torch.nn.Dropout(0.5), True),
        ({0: torch.ones(1)}, {"0": torch.ones(1)}, True),
        ([1, 2], {0: 1, 1: 2}, True),
        (OrderedDict(a=1), {"a": 1}, False),
    ],
)
def test_classes_attributes_and_key_types_count(opened, old, new, differs):
    saved({"m": old}, "old.pt")
    ckpt = opened(saved({"m": new}, "new.pt"))
    assert [ckpt.diff("old.pt", path)["ok"] for path in ("/", "/m")] == [not differs] * 2


def test_counters_that_pass_each_other_are_not_renames(opened):
    saved({"epoch": torch.tensor(9), "best": torch.tensor(8)}, "old.pt")
    ckpt = opened(saved({"epoch": torch.tensor(10), "best": torch.tensor(9)}, "new.pt"))
    assert [each["kind"] for each in ckpt.diff("old.pt")["differences"]] == ["changed"] * 2
    assert ckpt.diff("old.pt", atol=1)["ok"]


def test_a_layer_that_was_all_zeros_is_not_folded_away(daemon):
    old = {f"layers.{n}.w": torch.randn(9) * (n != 3) for n in range(6)}
    saved({key: tensor + 1e-3 for key, tensor in old.items()}, "new.pt")
    assert "/layers/3/w" in daemon.out("new.pt", "diff", saved(old, "old.pt"), status=1)


@pytest.mark.filterwarnings("ignore:.*(quantized tensor|TypedStorage)")
def test_neighbouring_32_bit_quantized_values_differ(opened):
    old, new = (
        torch._make_per_tensor_quantized_tensor(torch.tensor([7, n], dtype=torch.int32), 0.5, 0)
        for n in (2**30, 2**30 + 1)
    )
    saved({"bias": old}, "old.pt")
    [change] = opened(saved({"bias": new}, "new.pt")).diff("old.pt")["differences"]
    assert (change["changed"], change["maxAbs"]) == (1, 0.5)
