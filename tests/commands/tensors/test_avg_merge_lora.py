"""Averages are judged by torch, and LoRA merges by PEFT."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import graftd
from support import corpus
from support.comparing import assert_same_weights
from support.daemons import wait_until
from support.samples import saved


def _epoch(seed):
    torch.manual_seed(seed)
    table = torch.randn(900, 1000).bfloat16()
    return {"embed": table, "head": table, "bias": torch.randn(5), "count": torch.tensor(seed)}


def test_an_average_is_wide_takes_ties_once_and_leaves_counters(opened):
    epochs = [_epoch(seed) for seed in (1, 2, 3)]
    saved(epochs[1], "b.pt")
    save_file({key: tensor.clone() for key, tensor in epochs[2].items()}, "c.safetensors")
    ckpt = opened(saved(epochs[0], "a.pt"))
    ckpt.avg("b.pt", "c.safetensors", weights=[1, 1, 2])
    wait_until(lambda: not ckpt.status()["dependencies"])
    os.remove("b.pt")
    ckpt.save()
    result, expected = torch.load("a.pt"), {"count": torch.tensor(1)}
    for key in ("embed", "head", "bias"):
        a, b, c = (epoch[key].double() for epoch in epochs)
        expected[key] = ((a + b + 2 * c) / 4).to(epochs[0][key].dtype)
    assert_same_weights(result, expected)
    assert result["embed"].data_ptr() == result["head"].data_ptr()


@pytest.mark.parametrize("other", [{"w": torch.ones(3)}, {"v": torch.ones(2)}])
def test_an_average_of_unlike_checkpoints_is_refused(opened, other):
    saved(other, "b.pt")
    ckpt = opened(saved({"w": torch.ones(2)}, "a.pt"))
    with pytest.raises(graftd.Error, match="w"):
        ckpt.avg("b.pt")
    assert ckpt.status()["unsaved"] == 0


def test_the_reference_adapter_merges_to_the_reference_model(opened):
    ckpt = opened(corpus.path("generated/hf/lora_base"))
    ckpt.merge_lora(corpus.path("generated/hf/lora_adapter"))
    ckpt.save("merged/")
    expected = load_file(corpus.path("generated/hf/lora_merged/model.safetensors"))
    assert_same_weights(load_file("merged/model.safetensors"), expected)


def _adapted(**options):
    import peft
    from transformers import GPT2Config, GPT2ForSequenceClassification

    torch.manual_seed(0)
    config = GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=30, n_positions=8)
    base = GPT2ForSequenceClassification(config)
    base.save_pretrained("base")
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["c_attn", "c_proj"], **options}
    model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained("adapter", save_embedding_layers=False)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"h.1.attn.c_attn": 2}, "alpha_pattern": {"mlp.c_proj": 3}},
        {"target_modules": ["wte", "c_fc"]},
        {"modules_to_save": ["score"]},
    ],
)
def test_a_merge_equals_pefts(daemon, options):
    expected = _adapted(**options).merge_and_unload().state_dict()
    done = daemon.run("base", "-c", "merge-lora adapter; save merged/")
    assert "scale" in done.stdout + done.stderr
    torch.testing.assert_close(load_file("merged/model.safetensors"), dict(expected))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_that_cannot_be_merged_are_refused_by_name(daemon):
    _adapted()
    saved({"other.weight": torch.ones(8, 8)}, "unrelated.pt")
    assert "c_attn" in daemon.error("unrelated.pt", "merge-lora", "adapter")
    weights = load_file(file := "adapter/adapter_model.safetensors")
    save_file(weights | {"base_model.model.ghost.lora_A.weight": torch.ones(4, 8)}, file)
    assert "ghost" in daemon.error("base", "merge-lora", "adapter")
    config = Path("adapter/adapter_config.json")
    for pattern, cause in (
        ("(", "missing )"),
        ("(.?.?.?.?)*(.*)*!", "past the limit of 5 seconds"),
    ):
        save_file(weights, file)
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"rank_pattern": {pattern: 2}})
        )
        assert cause in daemon.error("base", "merge-lora", "adapter")
    for change, name in (({"use_qalora": True}, "qa-lora"), ({"peft_type": "IA3"}, "ia3")):
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
        assert name in daemon.error("base", "merge-lora", "adapter").lower()
    assert daemon.json("base", "status")["unsaved"] == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"target_modules": ["attn.c_proj", "lm_head"]}),
        (True, {"target_modules": ["c_fc"], "modules_to_save": ["wte"]}),
        (False, {"target_modules": ["c_fc"], "modules_to_save": ["wte", "lm_head"]}),
    ],
)
def test_a_merged_language_model_computes_what_the_adapted_one_does(daemon, tied, options):
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=30, tie_word_embeddings=tied)
    (base := GPT2LMHeadModel(config)).save_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    has_twins = "lm_head" in options.get("modules_to_save", ())
    model.save_pretrained("adapter", save_embedding_layers=has_twins)
    daemon.run("base", "-c", "merge-lora adapter; save merged/")
    merged, report = GPT2LMHeadModel.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values())
    tokens = torch.arange(5)[None]
    torch.testing.assert_close(merged(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)


def test_an_average_passes_over_a_trainers_callbacks(opened):
    for name, value in (("a.pt", 1.0), ("b.pt", 3.0)):
        scores = {"best_k_models": {name: torch.tensor(value)}}
        saved({"state_dict": {"w": torch.tensor(value)}, "callbacks": scores}, name)
    (ckpt := opened("a.pt")).avg("b.pt")
    assert ckpt["/state_dict/w"] == 2


def test_a_float64_average_keeps_equal_values_and_does_not_overflow(opened):
    same, huge = torch.randn(1000, dtype=torch.double), torch.tensor([1e308], dtype=torch.double)
    for name, factor in zip("abc", (1.5, 1.6, 1.7), strict=True):
        saved({"same": same, "huge": huge * factor}, f"{name}.pt")
    (ckpt := opened("a.pt")).avg("b.pt", "c.pt")
    assert torch.equal(ckpt["same"], same) and float(ckpt["huge"]) == pytest.approx(1.6e308)
