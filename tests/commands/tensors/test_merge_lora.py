"""Each variant of a PEFT adapter is judged by PEFT's own merge."""

import os

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import graftd
from support import adapters, corpus, tiny_models
from support.samples import saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

LLAMA = "LlamaForCausalLM"
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}


def merged(opened, base="base", **options):
    checkpoint = opened(base)
    result = checkpoint.merge_lora("adapter", **options)
    checkpoint.save("merged/")
    return result


@pytest.mark.parametrize("name", ["dora", "moe", "tokens"])
def test_the_reference_adapters_merge_as_in_peft(opened, name):
    folder = corpus.path(f"models/adapters/{name}")
    checkpoint = opened(folder / "base")
    assert not checkpoint.merge_lora(folder / "adapter")["warnings"]
    checkpoint.save("merged/")
    expected = load_file(folder / "merged/model.safetensors")
    torch.testing.assert_close(load_file("merged/model.safetensors"), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LLAMA, {"use_dora": True, "target_modules": ["embed_tokens", "up_proj", "q_proj"]}),
        ("gpt2", {"use_dora": True, "target_modules": ["c_attn", "c_proj"]}),
        ("gpt2", {"lora_bias": True, "target_modules": ["c_fc"]}),
        ("vit", {"use_dora": True, "target_modules": ["projection", "q_proj"]}),
        (LLAMA, {"init_lora_weights": "mica", "layers_to_transform": [1], **ATTENTION}),
        (LLAMA, {"init_lora_weights": "nora", "exclude_modules": ".*0.*", **ATTENTION}),
        (LLAMA, {"trainable_token_indices": {"embed_tokens": [63, 0, 5], "lm_head": [7]}}),
        ("gemma3", {"target_modules": "all-linear", "modules_to_save": ["multi_modal_projector"]}),
        ("qwen2_vl", {"target_modules": ["q_proj", "qkv"]}),
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3", "gate"]}),
        ("gpt_oss", EXPERTS),  # stored as stacks of [inputs, outputs]
        ("qwen3_vl_moe", EXPERTS),
        ("nomic_bert", {"use_dora": True, **ATTENTION}),  # the loader splits one stored matrix
    ],
)
def test_a_merge_equals_pefts(opened, kind, options):
    model = adapters.adapted(adapters.base(kind), **options)
    assert not merged(opened)["warnings"]
    adapters.assert_loads_as("merged", model.merge_and_unload())


def test_an_adapter_in_the_stored_spelling_merges_as_peft_loads_it(opened):
    model, weights = adapters.base("mixtral"), {}
    for key, tensor in load_file("base/model.safetensors").items():
        if ".experts." in key:
            stem = "base_model.model." + key.removesuffix("weight")
            weights[stem + "lora_A.weight"] = torch.randn(2, tensor.shape[1])
            weights[stem + "lora_B.weight"] = torch.randn(tensor.shape[0], 2)
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained("adapter")
    save_file(weights, adapters.WEIGHTS)
    merged(opened)
    expected = adapters.merged_by_peft(model, "adapter")
    adapters.assert_loads_as("merged", expected)


@pytest.mark.parametrize("dora", [False, True])
def test_a_strength_scales_as_peft_does(opened, dora):
    model = adapters.adapted(adapters.base(LLAMA), use_dora=dora)
    result = merged(opened, scale=-0.5)
    assert result["layers"][0]["scale"] == -0.75 and bool(result["warnings"]) == dora
    with peft.helpers.rescale_adapter_scale(model, -0.5):
        adapters.assert_loads_as("merged", model.merge_and_unload())


@pytest.mark.parametrize("size", [64, 66])
def test_trained_tokens_reach_a_tied_head(opened, size):
    model, indices = adapters.base(LLAMA, tie_word_embeddings=True), [size - 2, size - 1]
    model.resize_token_embeddings(size, mean_resizing=False)
    model = adapters.adapted(model, embeddings=size > 64, trainable_token_indices=indices)
    assert merged(opened)["tokens"] == {"/model/embed_tokens/weight": indices}
    adapters.assert_loads_as("merged", model.merge_and_unload())


def test_dora_takes_norms_across_tiles(daemon):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict(
        {"up": torch.nn.Linear(700, 900), "table": torch.nn.Embedding(900, 700)}
    )
    saved(model.state_dict(), "base.pt")
    model = adapters.adapted(model, use_dora=True, target_modules=["up", "table"])
    daemon.run("base.pt", "-c", "merge-lora adapter; save merged.pt")
    torch.testing.assert_close(torch.load("merged.pt"), model.merge_and_unload().state_dict())


def _replacing(ending, change):
    return lambda weights: {k: change(t) if k.endswith(ending) else t for k, t in weights.items()}


def _without(part):
    return lambda weights: {key: tensor for key, tensor in weights.items() if part not in key}


def test_a_spoilt_adapter_is_refused_or_named(opened):
    adapters.adapted(adapters.base(LLAMA), modules_to_save=["lm_head"])
    checkpoint, sound = opened("base"), load_file(adapters.WEIGHTS)
    zeros = _replacing("B.weight", torch.zeros_like)
    for change, cause in [
        (_replacing("lm_head.weight", lambda _: torch.ones(0)), "no values for lm_head.*ZeRO-3"),
        (_replacing("A.weight", lambda _: torch.ones(0)), "ZeRO-3"),
        (_replacing("lm_head.weight", lambda t: t.flatten()[:100]), "one rank's share"),
        (_replacing("B.weight", lambda t: t / 0), "NaN or infinite"),
        (_replacing("B.weight", lambda t: t[:5]), r"holds \[32, 32\]"),
        (_without("3.self_attn.q_proj.lora_B"), "other half"),
        (_without("lora_"), "no LoRA weights"),
        (lambda weights: zeros(_without("lm_head")(weights)), "would change nothing"),
    ]:
        save_file(sound, adapters.WEIGHTS)
        adapters.rewrite(change)
        with pytest.raises(graftd.Error, match=cause):
            checkpoint.merge_lora("adapter")
    for change, cause in [
        (_without("layers.3"), "partial: its config names model.layers.3.self_attn.q_proj"),
        (_without("lm_head"), "partial: its config names lm_head.weight"),
        (_replacing("v_proj.lora_B.weight", torch.zeros_like), "4 of the adapter's 8 updates"),
    ]:
        save_file(sound, adapters.WEIGHTS)
        adapters.rewrite(change)
        assert cause in str(checkpoint.merge_lora("adapter", dry_run=True)["warnings"])
    save_file(sound, adapters.WEIGHTS)
    for setting, value in [
        ("use_dora", True),
        ("lora_bias", True),
        ("use_qalora", True),
        ("use_next_years_method", True),
        ("init_lora_weights", "next_years"),
        ("modules_to_save", 3),
    ]:
        adapters.configure(**{setting: value})
        with pytest.raises(graftd.Error, match=setting):
            checkpoint.merge_lora("adapter")
        adapters.configure(**{setting: None})
    for scale in (0, float("nan")):
        with pytest.raises(graftd.Error, match="scale"):
            checkpoint.merge_lora("adapter", scale=scale)
    os.remove("adapter/adapter_config.json")
    with pytest.raises(graftd.Error, match="holds the adapter's scale"):
        checkpoint.merge_lora("adapter")
    assert checkpoint.status()["unsaved"] == 0


def test_what_an_adapter_does_not_share_with_the_model_is_named(opened):
    options = {"layers_to_transform": [1], "modules_to_save": ["lm_head"], **ATTENTION}
    adapters.adapted(adapters.base(LLAMA), **options)
    tiny_models.save_tokenizer("adapter", [*tiny_models.WORDS, "<tool>"])
    checkpoint = opened("base")
    checkpoint.rm("model/layers/0", renumber=True)
    checkpoint.set("lm_head/weight", 0)
    said = " ".join(checkpoint.merge_lora("adapter")["warnings"])
    assert "q_proj/weight was /model/layers/2/self_attn/q_proj/weight" in said
    assert "replace the unsaved edits of /lm_head/weight" in said
    assert "has '<tool>', which this one lacks" in said
