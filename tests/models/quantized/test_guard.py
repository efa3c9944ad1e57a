"""Figures of a quantized weight are of its values, and no edit takes its codes for them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import graftd
from support import corpus, schemes

CORPUS = corpus.ROOT / "models" / "quantized"
FP8 = {"quant_method": "fp8", "weight_block_size": [4, 4]}


def folder(name, tensors, quantization=None):
    Path(name).mkdir()
    save_file(tensors, f"{name}/model.safetensors", {"format": "pt"})
    config = {"quantization_config": quantization} if quantization else {}
    Path(name, "config.json").write_text(json.dumps(config))
    return name


def block_float8(seed=0):
    """The original weights, what is stored, and the values that it stands for."""
    torch.manual_seed(seed)
    base = {"p.weight": torch.randn(8, 8) * 0.02, "norm.weight": torch.rand(8)}
    scale = base["p.weight"].view(2, 4, 2, 4).abs().amax((1, 3)) / 448
    spread = scale.repeat_interleave(4, 0).repeat_interleave(4, 1)
    codes = (base["p.weight"] / spread).to(torch.float8_e4m3fn)
    return base, base | {"p.weight": codes, "p.weight_scale_inv": scale}, codes.float() * spread


@pytest.fixture
def fp8(opened):
    base, stored, values = block_float8()
    folder("base", base)
    return opened(folder("fp8", stored, FP8)), stored, values


def test_figures_are_of_the_decoded_weight(fp8):
    ckpt, stored, values = fp8
    [found] = ckpt.stats("p")["tensors"]
    assert (found["path"], found["dtype"]) == ("/p/weight", "fp8")
    assert found["std"] == pytest.approx(values.std(correction=0).item())
    assert ckpt.stats("p/weight[1]")["total"]["max"] == values[1].max()
    assert ckpt.hist("p/weight")["edges"][-1] == values.max()
    assert ckpt.heatmap("p/weight")["values"] == values.tolist()
    assert ckpt.parameters()["parameters"] == 72 and ckpt.parameters(raw=True)["parameters"] == 76
    assert ckpt.stats("p/weight", raw=True)["total"]["max"] == stored["p.weight"].float().max()
    scale = ckpt.stats("p/weight_scale_inv")["total"]
    assert scale["max"] == stored["p.weight_scale_inv"].max()


def test_the_heads_of_a_packed_layer_are_refused_as_quantized(opened):
    parts = {
        "qweight": torch.zeros(16, 2, dtype=torch.int32),
        "qzeros": torch.zeros(1, 2, dtype=torch.int32),
        "scales": torch.ones(1, 16, dtype=torch.float16),
    }
    stored = {f"attn.{x}_proj.{name}": t.clone() for x in "qkvo" for name, t in parts.items()}
    ckpt = opened(folder("awq", stored, {"quant_method": "awq", "bits": 4, "group_size": 16}))
    with pytest.raises(graftd.UsageError, match=r"is quantized.*`dequantize /attn` first"):
        ckpt.slice("attn[0:2]", heads=4)
    ckpt.dequantize("attn")
    ckpt.slice("attn[0:2]", heads=4)
    assert ckpt["attn/q_proj/weight"].shape == (8, 16)


def test_info_tree_and_ls_name_the_scheme(fp8, daemon):
    assert "fp8: 1 weight, 10 bits for each value" in daemon.out("fp8", "info")
    assert daemon.out("fp8", "tree", "p").split()[-2:] == ["10", "bits"]
    assert "fp8 codes of [8, 8], 10 bits" in daemon.out("fp8", "ls", "-l", "p")
    assert "stored codes of /p/weight (fp8)" in fp8[0].cat("p/weight")["notices"][0]
    assert not fp8[0].shape("p/weight_scale_inv")["notices"]
    assert daemon.out("fp8", "ls", "p") == "weight\nweight_scale_inv\n"


def test_diff_shows_what_quantizing_cost(fp8):
    ckpt, _, values = fp8
    original = load_file("base/model.safetensors")["p.weight"]
    [change] = [d for d in ckpt.diff("base")["differences"] if d["tensor"]]
    assert change["path"] == "/p/weight"
    assert change["relativeNorm"] == pytest.approx((values - original).norm() / original.norm())


def test_diff_sees_a_stored_part_that_the_values_do_not_show(opened):
    stored = block_float8()[1]
    folder("a", stored | {"p.input_scale": torch.tensor(1.0)}, FP8)
    ckpt = opened(folder("b", stored | {"p.input_scale": torch.tensor(2.0)}, FP8))
    assert not ckpt.diff("a")["ok"]


@pytest.mark.parametrize("scale", [None, torch.ones(3, 3), torch.full((2, 2), torch.nan)])
def test_a_bad_scale_is_damage_with_its_path(opened, scale):
    stored = block_float8()[1] | {"p.weight_scale_inv": scale}
    ckpt = opened(folder("m", {k: t for k, t in stored.items() if t is not None}, FP8))
    found = [f["path"] for f in ckpt.check()["findings"] if f["severity"] == "damage"]
    assert found == ["/p/weight_scale_inv"]


def test_a_healthy_model_passes_check(fp8):
    assert fp8[0].check()["ok"] and fp8[0].check("p/weight")["ok"]


@pytest.mark.parametrize(
    "line",
    [
        "cast p/weight float16",
        "transpose p/weight",
        "slice 'p/weight[:4]'",
        "split p/weight p/a p/b",
        "avg other",
        "py p.weight = torch.ones(4, 4)",
    ],
)
def test_arithmetic_on_codes_is_refused(fp8, daemon, line):
    folder("other", block_float8(1)[1], FP8)
    assert "dequantize" in daemon.error("fp8", "-c", line)
    assert fp8[0].status()["unsaved"] == 0


def test_a_plain_model_is_not_averaged_with_codes(fp8, daemon):
    assert "codes and scales of /p/weight (fp8) in" in daemon.error("base", "avg", "fp8")


def test_casts_of_many_tensors_leave_quantized_weights_whole(fp8):
    ckpt, stored, _ = fp8
    said = ckpt.export("/", "out/", dtype="bfloat16")["notices"]
    said += ckpt.cast("/", "bfloat16")["notices"]
    ckpt.save()
    assert sum("stay as they are" in text for text in said) == 2
    for name in ("out", "fp8"):
        saved = load_file(f"{name}/model.safetensors")
        assert saved["norm.weight"].dtype == torch.bfloat16
        assert torch.equal(saved["p.weight_scale_inv"], stored["p.weight_scale_inv"])
        assert torch.equal(saved["p.weight"].view(torch.int8), stored["p.weight"].view(torch.int8))


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("rm p/weight", []),
        ("mv p/weight q/weight", ["q.weight", "q.weight_scale_inv"]),
        ("mv p q", ["q.weight", "q.weight_scale_inv"]),
        (
            "cp p/weight q/weight",
            ["p.weight", "p.weight_scale_inv", "q.weight", "q.weight_scale_inv"],
        ),
    ],
)
def test_a_weight_takes_its_scales_along(fp8, daemon, line, keys):
    assert "parts" not in daemon.run("fp8", "-c", f"{line}; save").stderr
    assert sorted(load_file("fp8/model.safetensors")) == ["norm.weight", *keys]


def test_codes_moved_over_others_bring_their_own_scales(opened):
    stored, other = block_float8()[1], block_float8(1)[1]
    stored |= {key.replace("p.", "q."): t for key, t in other.items() if key.startswith("p.")}
    ckpt = opened(folder("m", stored, FP8))
    ckpt.mv("p/weight", "q/weight", force=True)
    ckpt.save()
    saved = load_file("m/model.safetensors")
    assert len(saved) == 3 and torch.equal(
        saved["q.weight_scale_inv"], stored["p.weight_scale_inv"]
    )


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("fp8", "rm p/weight_scale_inv"),
        ("fp8", "mv p/weight q/weight --no-follow"),
        ("fp8", "export p/weight w.pt"),
        ("base", "cp fp8::p/weight q/weight"),
    ],
)
def test_parting_codes_from_scales_is_said(fp8, daemon, file, line):
    assert "parts the codes of /p/weight" in daemon.run("--private", file, "-c", line).stderr


def test_replacing_a_scale_is_allowed_and_said(fp8):
    ckpt, stored, values = fp8
    with pytest.warns(graftd.CheckpointWarning, match="stored codes or scales"):
        ckpt["p/weight_scale_inv"] = stored["p.weight_scale_inv"] * 2
    assert ckpt.stats("p")["total"]["max"] == 2 * values.max()


def test_an_unknown_scheme_is_named_and_never_taken_for_numbers(opened, daemon):
    tensors = {"p.codes": torch.ones(4, 4, dtype=torch.uint8), "p.table": torch.ones(4)}
    ckpt = opened(folder("m", tensors, {"quant_method": "novel"}))
    assert "novel" in daemon.error("m", "stats") and "novel" in ckpt.parameters()["warnings"][0]
    assert "novel" in daemon.error("m", "cast", "/", "float16")
    assert "novel" in daemon.error("m", "export", "/", "out/", "--dtype", "float16")
    assert not ckpt.mv("p", "q")["warnings"]


@pytest.mark.skipif(not CORPUS.is_dir(), reason="needs the corpus")
@pytest.mark.parametrize("name", ["ao", "awq", "ctfp8", "fp8", "int8", "nf4", "w4a16"])
def test_real_models_measure_as_their_libraries_decode_them(opened, name):
    ckpt = opened(CORPUS / name, private=True)
    expected = load_file(CORPUS / f"{name}_dequantized.safetensors")
    found = {t["path"][1:].replace("/", "."): t for t in ckpt.stats()["tensors"]}
    for key, values in expected.items():
        assert found[key]["shape"] == list(values.shape)
        assert found[key]["std"] == pytest.approx(values.float().std(correction=0).item(), rel=0.01)
    assert ckpt.parameters()["parameters"] == opened(CORPUS / "base").parameters()["parameters"]
    assert not ckpt.rm("model/layers/0", renumber=True, no_follow=True)["warnings"]


@pytest.fixture
def awq():
    parts, config, values = schemes.awq()
    norm = {"norm.weight": torch.ones(64)}
    folder("base", norm | {"p.weight": torch.tensor(values).contiguous()})
    stored = {f"p.{name}": torch.tensor(part) for name, part in parts.items()}
    return folder("awq", norm | stored, config)


def test_a_pattern_reaches_a_weight_that_is_stored_under_another_name(awq, daemon):
    assert daemon.json(awq, "check", "**/weight")["tensors"] == 4
    assert "stay as they are" in daemon.run(awq, "cast", "**/weight", "float16", "-n").stderr
    for line in ("set **/weight 0", "slice **/weight[:4]", "avg base --path **/weight"):
        assert "run `dequantize`" in daemon.error(awq, "-c", line)
    for pattern in ("**/weight", "{p,norm}/weight"):
        assert "go with their codes" in daemon.run(awq, "rm", pattern, "-n").stderr


def test_awqs_rescaling_is_told_where_models_meet(awq, daemon):
    assert "different scales" in daemon.run("base", "merge", awq, "-n").stderr
    assert "overstate" in daemon.run(awq, "diff", "base", status=None).stderr


def test_an_adapters_factors_are_not_quantized(daemon):
    save_file({f"p.lora_{side}.weight": torch.rand(8, 8) for side in "AB"}, "a.safetensors")
    assert "no weight left" in daemon.error("a.safetensors", "quantize", "--scheme", "fp8")
