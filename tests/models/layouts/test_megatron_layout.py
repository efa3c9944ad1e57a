"""Converted Megatron models, judged by the logits of megatron-core's own GPTModel."""

import argparse
import importlib.util
import subprocess
import sys

import pytest
import torch

from graftd_daemon.models.layouts.table import LayoutError
from graftd_daemon.models.layouts.trained_settings import hold_megatron
from support import megatron_models, tiny_models
from support.megatron_models import DIVIDED, TOKENS, VOCABULARY
from support.samples import saved
from support.tiny_llama import load_whole

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
BASES = {
    "llama": ("LlamaForCausalLM", {}),
    "qwen2": ("Qwen2ForCausalLM", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 16}),
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 3}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        EXPERTS | {"shared_expert_intermediate_size": 40, "norm_topk_prob": True},
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS | {"head_dim": 8, "norm_topk_prob": True}),
}


def save_base(name, **changes):
    kind, own = BASES[name]
    sizes = {"num_hidden_layers": 2, "intermediate_size": 24, "num_key_value_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
    return tiny_models.save_text_model(kind, "base", **sizes | own | changes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    if not importlib.util.find_spec("megatron"):
        pytest.skip("megatron-core is not installed")
    folder = tmp_path_factory.mktemp("megatron")
    subprocess.run([sys.executable, megatron_models.__file__, folder], check=True, timeout=300)
    return folder


@pytest.mark.reference
def test_the_logits_are_megatrons(trained, new_daemon):
    daemon = new_daemon(PYTHONPATH="")  # graftd must not need Megatron
    for name in BASES:
        save_base(name)
        expected = torch.load(trained / f"{name}.logits")[..., :VOCABULARY]
        for source in (name, f"{name}.pt", *([f"{name}.ranks"] if name in DIVIDED else [])):
            done = daemon.run(trained / source, "export", "/", "out/", "--like", "base", "-f")
            assert "every weight is used" in done.stderr and "shapes only" not in done.stderr
            logits = load_whole("out")(torch.tensor(TOKENS)).logits
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    saved({"args": argparse.Namespace(num_attention_heads=8)}, trained / name / "common.pt")
    assert "heads is 8" in daemon.error(trained / name, "export", "/", "no/", "--like", "base")


def stacked(model):
    """A Llama's weights as Megatron stacks them, with a padded vocabulary."""
    state = model.state_dict()

    def stack(*names, groups=1):
        layers = [[state[f"model.layers.{n}.{name}.weight"] for name in names] for n in range(2)]
        grouped = [[w.unflatten(0, (groups, -1)) for w in layer] for layer in layers]
        return torch.stack([torch.cat(layer, 1).flatten(0, 1) for layer in grouped])

    layers = {
        "self_attention.linear_qkv.weight": stack(
            *(f"self_attn.{n}_proj" for n in "qkv"), groups=2
        ),
        "self_attention.linear_qkv.layer_norm_weight": stack("input_layernorm"),
        "self_attention.linear_proj.weight": stack("self_attn.o_proj"),
        "mlp.linear_fc1.weight": stack("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc1.layer_norm_weight": stack("post_attention_layernorm"),
        "mlp.linear_fc2.weight": stack("mlp.down_proj"),
    }
    padding = torch.ones(14, 32)
    return {f"decoder.layers.{key}": value for key, value in layers.items()} | {
        "embedding.word_embeddings.weight": torch.cat(
            [state["model.embed_tokens.weight"], padding]
        ),
        "output_layer.weight": torch.cat([state["lm_head.weight"], padding]),
        "decoder.final_layernorm.weight": state["model.norm.weight"],
    }


def test_fit_converts_in_the_session_and_undoes(opened):
    model = save_base("llama")
    ckpt = opened(saved(stacked(model), "a.pt"))
    assert not ckpt.fit("base")["ok"]
    result = ckpt.fit("base", apply=True)
    assert result["ok"] and "split by the config" in " ".join(result["notices"])
    ckpt.export("/", "b.pt")
    torch.testing.assert_close(torch.load("b.pt"), dict(model.state_dict()), atol=0, rtol=0)
    ckpt.undo()
    assert "/decoder" in ckpt


def test_fit_keeps_the_layers_that_the_reference_lacks(opened):
    weights = stacked(save_base("llama"))
    save_base("llama", num_hidden_layers=1)
    ckpt = opened(saved(weights, "a.pt"))
    assert len(ckpt.fit("base", apply=True)["unexpected"]) == 9
    assert "/model/layers/1/mlp/up_proj/weight" in ckpt


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_attention_heads": 2, "num_query_groups": 1}, "num_attention_heads is 2"),
        ({"num_attention_heads": 4, "rotary_base": 500000}, "rotary_base is 500000"),
        ({"num_attention_heads": 4, "apply_layernorm_1p": True}, "apply_layernorm_1p"),
        ({"num_attention_heads": 4, "vocab_size": 60}, "60 tokens"),
    ],
)
def test_a_run_of_other_settings_is_refused(arguments, cause, daemon):
    saved({"model": stacked(save_base("llama")), "args": argparse.Namespace(**arguments)}, "a.pt")
    assert cause in daemon.error("a.pt", "export", "/", "out/", "--like", "base")


def test_heads_are_never_guessed(opened):
    model = save_base("llama")
    ckpt = opened(saved(stacked(model), "a.pt"))
    result = ckpt.fit(saved(model.state_dict(), "keys.pt"), apply=True)
    assert "no config.json" in result["warnings"][0] and not result["unsaved"]


@pytest.mark.parametrize(
    ("name", "value", "fitting"),
    [
        ("swiglu", False, {"hidden_act": "gelu"}),
        ("layernorm_epsilon", 0.01, {"rms_norm_eps": 0.01}),
        ("use_rope_scaling", True, {"rope_parameters": {"rope_type": "llama3"}}),
        (
            "rotary_seq_len_interpolation_factor",
            4,
            {"rope_scaling": {"type": "linear", "factor": 4}},
        ),
        ("window_size", (8, 0), {"sliding_window": 8}),
        ("moe_router_pre_softmax", True, {"model_type": "qwen2_moe"}),
        ("position_embedding_type", "none", None),
        ("moe_router_score_function", "sigmoid", None),
        ("softmax_scale", 1.0, None),
    ],
)
def test_settings_that_no_shape_shows_must_be_the_configs(name, value, fitting):
    config = {"model_type": "mixtral", "num_attention_heads": 4, "rms_norm_eps": 1e-6}
    arguments = {"num_attention_heads": 4, "num_experts": 3, name: value}
    with pytest.raises(LayoutError, match=name):
        hold_megatron(arguments, config)
    if fitting:
        hold_megatron(arguments, config | fitting)
