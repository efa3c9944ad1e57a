"""`--sort`, `--top`, folded outliers and `diff --map`, with torch's figures as the judge."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from graftd import UsageError
from support.samples import saved

MEASURES = {
    "size": lambda t: t.nbytes,
    "count": lambda t: t.numel(),
    "std": lambda t: t.double().std(correction=0).item(),
    "absmax": lambda t: t.abs().max().item(),
}
CHANGES = {
    "rel": ("relativeNorm", lambda old, new: (new - old).norm() / old.norm()),
    "max": ("maxAbs", lambda old, new: (new - old).abs().max()),
    "cos": ("cosine", lambda old, new: torch.cosine_similarity(old.ravel(), new.ravel(), 0)),
}


def path(key):
    return "/" + key.replace(".", "/")


@pytest.fixture
def pair():
    torch.manual_seed(0)
    shapes = {"attn": (16, 24), "mlp": (40, 16)}
    base = {
        f"layers.{n}.{kind}.weight": torch.randn(shape) * torch.rand(1) * 3
        for n in range(12)
        for kind, shape in shapes.items()
    }
    base["embed.weight"] = torch.randn(50, 20).bfloat16()
    tuned = {k: v + torch.randn_like(v) * v.std() * torch.rand(()) / 10 for k, v in base.items()}
    tuned["layers.7.mlp.weight"] += 9
    tuned["layers.3.attn.weight"] = base["layers.3.attn.weight"]
    save_file(base, "base.safetensors")
    save_file(tuned, "tuned.safetensors")
    return base, tuned


@pytest.fixture
def ckpt(pair, opened):
    return opened("tuned.safetensors")


def changes(pair, key):
    figure = CHANGES[key][1]
    return {path(k): figure(v.double(), pair[1][k].double()).item() for k, v in pair[0].items()}


def test_ls_du_and_stats_rank_as_torch_does(pair, ckpt):
    for key, measure in MEASURES.items():
        expected = {path(name): measure(tensor) for name, tensor in pair[1].items()}
        for rows in (
            ckpt.stats(sort=key, top=13)["tensors"],
            ckpt.ls("**/weight", sort=key, top=13)["entries"],
            ckpt.du("**/weight", sort=key, top=13)["entries"],
        ):
            assert [expected[row["path"]] for row in rows] == sorted(expected.values())[:-14:-1]
    for entry in ckpt.ls("layers", sort="std")["entries"]:
        inside = [v.ravel() for k, v in pair[1].items() if path(k).startswith(entry["path"] + "/")]
        assert entry["figure"] == pytest.approx(MEASURES["std"](torch.cat(inside)))
    with pytest.raises(UsageError):
        ckpt.stats(top=0)


def test_du_by_kind(ckpt):
    assert [(each["path"], each["bytes"]) for each in ckpt.du(kinds=True)["entries"]] == [
        ("/layers/*/mlp/weight", 12 * 40 * 16 * 4),
        ("/layers/*/attn/weight", 12 * 16 * 24 * 4),
        ("/embed/weight", 50 * 20 * 2),
    ]


def test_diff_ranks_and_maps_as_torch_does(pair, ckpt):
    for key, (field, _) in CHANGES.items():
        expected = changes(pair, key)
        found = ckpt.diff("base.safetensors", sort=key, top=5)
        order = sorted(expected, key=expected.get, reverse=key != "cos")[:5]
        assert [each["path"] for each in found["differences"]] == order and found["omitted"] == 19
        figures = [each[field] for each in found["differences"]]
        assert figures == pytest.approx([expected[name] for name in order], rel=1e-5)
    expected, picture = changes(pair, "rel"), ckpt.diff("base.safetensors", map=True, top=1)["map"]
    [grid] = picture["grids"]
    assert grid["layers"] == list(map(str, range(12)))
    cells = {
        f"/layers/{layer}/{kind}": cell
        for layer, row in zip(grid["layers"], grid["cells"], strict=True)
        for kind, cell in zip(grid["kinds"], row, strict=True)
    } | {cell["path"]: cell for cell in picture["others"]}
    assert {at: c["relativeNorm"] for at, c in cells.items()} == pytest.approx(expected, rel=1e-5)
    assert cells["/layers/7/mlp/weight"]["shade"] == 1
    assert cells["/layers/3/attn/weight"]["state"] == "same"


def test_a_remembered_diff_follows_edits_tolerances_and_the_other_file(pair, ckpt):
    def first(**options):
        found = ckpt.diff("base.safetensors", "layers/7/mlp", **options)["differences"]
        return found and pytest.approx(found[0]["relativeNorm"], rel=1e-5)

    old, new = (side["layers.7.mlp.weight"] for side in pair)
    rel = CHANGES["rel"][1]
    assert [first(), first(), first(atol=100)] == [rel(old, new).item()] * 2 + [[]]
    ckpt.mv("layers/7/mlp/weight", "kept")
    ckpt.mv("layers/8/mlp/weight", "layers/7/mlp/weight")
    new = pair[1]["layers.8.mlp.weight"]
    assert first() == rel(old, new).item()
    save_file(pair[0] | {"layers.7.mlp.weight": old * 2}, "base.safetensors")
    assert first() == rel(old * 2, new).item()


def test_on_a_narrow_terminal_the_outlier_is_named_and_drawn(daemon, terminal, pair):
    script = "diff base.safetensors; diff base.safetensors --map"
    screen = terminal(daemon, "tuned.safetensors", "-c", script, columns=60)
    assert screen.wait_for_exit() == 1
    words = " ".join(screen.text.split())
    assert f"rel {changes(pair, 'rel')['/layers/7/mlp/weight']:.3g}, cos" in words
    assert "most in layers/7, median rel" in words
    assert f"mlp {'▁' * 21}███{'▁' * 12}" in words and f"attn {'▁' * 9}...{'▁' * 24}" in words


def test_a_new_nan_comes_first(daemon, pair, ckpt):
    ckpt.py("layers[10].attn.weight[1, 2] = layers[4].attn.weight[0, 0] = torch.nan")
    ranked = ckpt.diff("base.safetensors", top=3)["differences"]
    assert [each.get("newNan") for each in ranked] == [1, 1, 0]
    text = daemon.out("tuned.safetensors", "diff", "base.safetensors", "--map", status=1)
    assert "the first new NaN or Inf is in /layers/4/attn/weight" in text


def test_a_scalar_shows_both_values_and_a_long_key_pads_nothing(daemon):
    for n, file in enumerate(("a.pt", "b.pt")):
        saved({"step": torch.tensor(7 + n), "w": torch.ones(2) + n, "k" * 150: n}, file)
    lines = daemon.out("b.pt", "diff", "a.pt", status=1).splitlines()
    assert "~  /step  7 -> 8" in lines


def test_cat_and_stats_take_several_paths_and_a_dict_is_laid_out(daemon, terminal, opened):
    settings = {f"option_{n}": "some value" for n in range(9)}
    ckpt = opened(saved({"args": settings, "a": torch.ones(2), "b": torch.zeros(2)}, "c.pt"))
    assert [row["max"] for row in ckpt.stats("a", "b")["tensors"]] == [1, 0]
    screen = terminal(daemon, "c.pt", "cat", "args", "a", columns=60)
    assert screen.wait_for_exit() == 0
    assert "'option_3': 'some value',\n" in screen.text and "/a:\ntensor([1., 1.])" in screen.text


def test_a_save_makes_the_folders_above_a_new_one(pair, ckpt, tmp_path):
    ckpt.save("x/y/z/", dry_run=True)
    assert not (tmp_path / "x").exists()
    ckpt.save("x/y/z/")
    torch.testing.assert_close(load_file("x/y/z/model.safetensors"), pair[1])


def test_a_map_counts_its_tensors_apart_from_settings(daemon):
    torch.save({"w": torch.ones(2), "epoch": 1}, "a.pt")
    torch.save({"w": torch.zeros(2)}, "b.pt")
    assert "1 changed, 1 other difference;" in daemon.out("b.pt", "diff", "a.pt", "--map", status=1)


def test_a_wrong_key_or_count_says_what_would_do(daemon, ckpt):
    assert "--top takes 1 or more" in daemon.error("tuned.safetensors", "ls", "--top", "0")
    with pytest.raises(UsageError, match="sort takes one of absmax, count"):
        ckpt.stats(sort="norm")
