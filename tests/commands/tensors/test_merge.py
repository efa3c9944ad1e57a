"""`merge` as an edit: its sources, its refusals and its replay. mergekit judges its arithmetic."""

import json
import math
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from graftd_daemon.compute.merges.dare import Draw
from support.comparing import assert_same_weights
from support.daemons import wait_until
from support.samples import saved
from support.tiny_llama import llama, load_whole

METHODS = {
    "linear": {},
    "slerp": {},
    "task": {"base": "base.pt"},
    "ties": {"base": "base.pt", "density": 0.5},
    "dare": {"base": "base.pt", "density": 0.5},
    "dare-ties": {"base": "base.pt", "density": 0.5},
}


def _models(**extra):
    found = []
    for seed, name in enumerate(("base.pt", "a.pt", "b.pt")):
        torch.manual_seed(seed)
        weights = {f"layers.{n}.w": torch.randn(30, 40) for n in range(3)}
        saved(weights | {"steps": torch.tensor(seed)} | extra, name)
        found.append(weights)
    return found


def test_a_draw_is_the_same_however_it_is_cut():
    draw = Draw(10_001, 2**100 + 7, 0.25)
    whole = draw.read()
    assert b"".join(draw.read(first, 333) for first in range(0, 10_001, 333)) == whole
    assert sum(whole) == pytest.approx(2500, rel=0.05)


def test_dares_draw_goes_by_seed_tensor_and_model(opened):
    ones = {"v": torch.ones(700_000), "w": torch.ones(700_000)}
    saved({key: 0 * tensor for key, tensor in ones.items()}, "base.pt")
    ckpt = opened(saved(ones, "a.pt"))

    def drawn(key, **options):
        ckpt.merge("a.pt", method="dare", base="base.pt", density=0.5, **options)
        result = ckpt[key].clone()
        ckpt.undo()
        return result

    first = drawn("w")
    assert torch.equal(first, drawn("w", path="w"))
    assert not torch.equal(first, drawn("w", seed=1))
    assert not torch.equal(first, drawn("v"))
    assert first.mean() == pytest.approx(2, rel=1e-4)  # each model keeps its L1 norm
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.005)


def test_ties_keeps_the_first_of_equal_differences_across_chunks(opened):
    saved({"w": torch.zeros(1_000_000).bfloat16()}, "base.pt")
    ckpt = opened(saved({"w": torch.ones(1_000_000).bfloat16()}, "a.pt"))
    ckpt.merge("base.pt", method="ties", base="base.pt", density=0.6)
    assert torch.equal(ckpt["w"], (torch.arange(1_000_000) < 600_000).bfloat16())


@pytest.mark.parametrize("method", METHODS)
def test_masks_and_odd_tensors_come_through(opened, method):
    same = {
        "mask": torch.tensor([0, -math.inf]).bfloat16(),
        "none": torch.ones(0, 3),
        "one": torch.tensor(2.0),
    }
    _models(**same, zeros=torch.zeros(4).half(), wide=torch.tensor([1.5, 3]).double())
    before = torch.load("a.pt")
    ckpt = opened("a.pt")
    assert ckpt.merge("b.pt", method=method, **METHODS[method])["kept"] == 1
    ckpt.save()
    for key, tensor in torch.load("a.pt").items():
        assert torch.equal(tensor, before[key]) != key.startswith("layers"), key


def test_a_merge_is_recovered_bit_for_bit_and_is_not_replayed_on_other_weights(new_daemon):
    _models()
    daemon = new_daemon()
    daemon.run("a.pt", "merge", "b.pt", "--method", "ties", "--base", "base.pt", "--density", "0.3")
    daemon.run("a.pt", "merge", "b.pt", "--method", "dare", "--base", "base.pt", "--density", "0.3")
    before = daemon.out("a.pt", "hash")
    wait_until(lambda: not daemon.json("a.pt", "status")["dependencies"])
    daemon.kill()
    os.remove("b.pt")
    daemon.run("a.pt", "recover")
    assert daemon.out("a.pt", "hash") == before
    os.replace("base.pt", "a.pt")
    assert "merge again" in daemon.error("a.pt", "reload")


def test_a_pattern_and_a_gradient_choose_what_each_layer_gets(daemon):
    _, a, b = _models()
    saved({"state_dict": a, "epoch": 3}, "a.pt")
    save_file(b | {"unrelated": torch.ones(1)}, "b.safetensors")
    line = "merge b.safetensors --weights 1:0,0:1 --path 'state_dict/layers/{1,2}'; save"
    assert "merged 2 tensors of 2 models by linear" in daemon.out("a.pt", "-c", line)
    middle = (a["layers.1.w"] + b["layers.1.w"]) / 2
    expected = a | {"layers.1.w": middle, "layers.2.w": b["layers.2.w"]}
    assert_same_weights(torch.load("a.pt")["state_dict"], expected)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fewer.pt", "lacks layers.2.w"),
        ("more.pt", "has bias"),
        ("wider.pt", "float32 [30, 41] in"),
        ("b.pt --method task --base wider.pt", "wider.pt"),
        ("b.pt --method ties", "needs --base"),
        ("b.pt --density 0.5", "does not take --density"),
        ("b.pt base.pt --method slerp", "one other model"),
        ("b.pt --weights 1", "needs 2 numbers"),
        ("b.pt --weights 1:-1,1", "add up to zero at layers.2.w"),
        ("b.pt --method slerp --t nan", "finite"),
        ("b.pt --method slerp --t half", "not 'half'"),
        ("b.pt --method ties --base base.pt --density 50", "from 0 to 1"),
    ],
)
def test_bad_input_is_refused_with_its_cause(daemon, words, cause):
    _, a, _ = _models()
    saved({key: a[key] for key in list(a)[:2]}, "fewer.pt")
    saved(a | {"bias": torch.ones(1)}, "more.pt")
    saved(a | {"layers.1.w": torch.ones(30, 41)}, "wider.pt")
    assert cause in daemon.error("a.pt", "merge", *words.split())
    assert daemon.json("a.pt", "status")["unsaved"] == 0


def test_unlike_tokenizers_are_refused_with_the_tokens(daemon):
    for name, last in (("a", "cat"), ("b", "dog")):
        llama().save_pretrained(name)
        content = {"model": {"vocab": {"the": 0, last: 1}}}
        Path(name, "tokenizer.json").write_text(json.dumps(content))
    assert "added ('dog'); 1 token removed ('cat')" in daemon.error("a", "merge", "b")
    assert "'dog'" in daemon.run("a", "merge", "b", "-f", "-n").stderr
    assert "'dog'" in daemon.run("a", "avg", "b", "-n").stderr
    daemon.run("a", "merge", "b", "--path", "model/layers", "-n")


def test_a_tied_model_merges_with_its_state_dict(opened):
    model = llama(tied=True)
    model.save_pretrained("a")
    for parameter in model.parameters():
        parameter.data *= 3
    saved(model.state_dict(), "b.pt")
    ckpt = opened("a")
    ckpt.merge("b.pt")
    ckpt.save("out/")
    expected = {key: 2 * tensor for key, tensor in llama(tied=True).state_dict().items()}
    torch.testing.assert_close(dict(load_whole("out").state_dict()), expected)


def test_quantized_models_merge_as_their_decoded_weights(daemon):
    for name, factor in (("a", 1), ("b", -2)):
        model = llama()
        for parameter in model.parameters():
            parameter.data *= factor
        model.save_pretrained(name)
        daemon.run(name, "-c", "quantize --scheme fp8 --block 16; save")
    daemon.run("a", "-c", "merge b; save out/")
    expected = {key: -0.5 * tensor for key, tensor in llama().state_dict().items()}
    torch.testing.assert_close(dict(load_whole("out").state_dict()), expected, rtol=0.1, atol=1e-4)


def _gguf(name, values, tokens):
    kind, writer = gguf.GGMLQuantizationType.Q8_0, gguf.GGUFWriter(name, "llama")
    writer.add_token_list(tokens)
    writer.add_tensor("blk.0.ffn_up.weight", blocks := gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf.dequantize(blocks, kind)


def test_gguf_files_merge_if_their_tokens_agree(daemon):
    values = np.random.default_rng(0).normal(size=(2, 4, 64)).astype(np.float32)
    tokens = [f"t{number}" for number in range(5000)]
    a, b = _gguf("a.gguf", values[0], tokens), _gguf("b.gguf", values[1], tokens)
    _gguf("c.gguf", values[1], [*tokens, "more"])
    assert "'more'" in daemon.error("a.gguf", "merge", "c.gguf")
    daemon.run("a.gguf", "-c", "merge b.gguf; save out.gguf")
    np.testing.assert_allclose(gguf.GGUFReader("out.gguf").tensors[0].data, (a + b) / 2, atol=1e-6)


def test_a_result_that_overflows_is_reported(opened):
    saved({"w": torch.zeros(3).half()}, "base.pt")
    ckpt = opened(saved({"w": torch.full((3,), 4e4).half()}, "a.pt"))
    ckpt.merge("a.pt", method="task", base="base.pt")
    with pytest.warns(UserWarning, match="overflow float16"):
        ckpt.save("out.pt")


@pytest.mark.parametrize("command", ["avg", "merge"])
@pytest.mark.parametrize("key", ["p.lora_A.weight", "lora_unet_p.lora_down.weight", "p.hada_w1_a"])
def test_an_adapters_factors_are_not_merged_apart_unless_forced(daemon, command, key):
    for name, value in (("a", 1.0), ("b", 3.0)):
        save_file({key: torch.tensor([value])}, f"{name}.safetensors")
    assert "merge-lora" in daemon.error("a.safetensors", command, "b.safetensors")
    done = daemon.run("a.safetensors", "-c", f"{command} b.safetensors -f; save")
    assert "factor" in done.stderr
    assert load_file("a.safetensors")[key] == 2


@pytest.mark.parametrize(
    ("line", "result"), [("avg '*.pt'", 3), ("merge '*.pt' --method task --base 0.pt", 9)]
)
def test_a_glob_counts_this_model_once_and_leaves_out_the_base(daemon, line, result):
    for step, value in enumerate((1.0, 2.0, 4.0, 5.0)):
        saved({"w": torch.tensor([value])}, f"{step}.pt")
    daemon.run("1.pt", "-c", f"{line}; save")
    assert torch.load("1.pt")["w"] == result


def test_ties_takes_weights_that_float16_cannot_hold(opened):
    for name, value in (("base.pt", 0.0), ("a.pt", 1.0), ("b.pt", 5.0)):
        saved({"w": torch.tensor([value]).half()}, name)
    ckpt = opened("a.pt")
    ckpt.merge("b.pt", method="ties", base="base.pt", weights=[100_000, 300_000])
    assert ckpt["w"].item() == pytest.approx(4, abs=0.01)


def _configured(name, **settings):
    Path(name).mkdir()
    save_file({"score.weight": torch.rand(2, 3)}, f"{name}/model.safetensors")
    Path(name, "config.json").write_text(json.dumps(settings))
    return name


@pytest.mark.parametrize("command", ["merge", "avg"])
def test_settings_that_change_what_the_weights_compute_are_named(opened, command):
    new = {"rope_theta": 1e4, "rope_type": "default"}
    run = getattr(opened(_configured("a", rope_parameters=new, dtype="float32")), command)
    old = _configured("old", rope_theta=1e4, rope_scaling=None, dtype="float16", mlp_bias=False)
    assert not run(old)["warnings"]
    with pytest.warns(match=r"rope_theta = 500000.0 \(here 10000.0\)"):
        run(_configured("wide", rope_theta=5e5))
    with pytest.warns(match="rope_type = 'yarn'"):
        run(_configured("long", rope_theta=1e4, rope_scaling={"type": "yarn", "factor": 4}))


def test_classes_in_another_order_are_not_merged(daemon):
    _configured("a", id2label={0: "no", 1: "yes"})
    _configured("b", id2label={0: "yes", 1: "no"})
    assert "'no', 'yes' in other rows" in daemon.error("a", "merge", "b")
    assert "id2label" in daemon.run("a", "avg", "b", "-n").stderr
    daemon.run("a", "-c", "slice score[[1,0]]; merge b")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"method": "task", "base": "base.pt"}, 1.5),
        ({"method": "task", "base": "base.pt", "weights": [0.25, 0.25]}, 5.75),
        ({"method": "dare", "base": "base.pt", "density": 0.5, "weights": [3, 1]}, 1.25),
        ({"method": "linear", "weights": [3, -2]}, 1),
    ],
)
def test_a_running_variance_stays_between_the_models_own(opened, settings, expected):
    for name, variance in (("base.pt", 10.0), ("a.pt", 1.0), ("b.pt", 2.0)):
        saved({"bn.weight": torch.ones(4), "bn.running_var": torch.full((4,), variance)}, name)
    ckpt = opened("a.pt")
    ckpt.merge("b.pt", **settings)
    ckpt.save()
    assert torch.load("a.pt")["bn.running_var"].tolist() == [expected] * 4


def test_check_names_a_negative_running_variance(daemon):
    saved({"a.running_var": torch.tensor([1.0, -1]), "b.running_var": torch.ones(2)}, "a.pt")
    [line] = [line for line in daemon.out("a.pt", "check").splitlines() if "negative" in line]
    assert "/a/running_var" in line


def test_a_metric_that_is_a_tensor_is_not_merged(opened):
    for name, value in (("a.pt", 1.0), ("b.pt", 3.0)):
        saved({"model": {"loss": torch.tensor(value)}, "val_loss": torch.tensor(value)}, name)
    ckpt = opened("a.pt")
    ckpt.avg("b.pt")
    assert (ckpt["model/loss"], ckpt["val_loss"]) == (2, 1)


@pytest.mark.parametrize("command", ["merge", "avg"])
def test_a_model_with_a_directory_called_model_merges_into_a_training_checkpoint(opened, command):
    def weights(value):
        return {"model.w": torch.full((2,), value), "lm_head.weight": torch.full((2,), 2 * value)}

    checkpoint = opened(saved({"model": weights(1.0), "step": 3}, "train.pt"))
    getattr(checkpoint, command)([saved(weights(3.0), "bare.pt")], path="model")
    assert_same_weights(checkpoint.state_dict("model"), weights(2.0))
    getattr(checkpoint, command)([saved({"model": weights(6.0)}, "later.pt")], path="model")
    assert_same_weights(checkpoint.state_dict("model"), weights(4.0))
