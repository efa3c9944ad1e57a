"""Llama in the names and the rotary order of Meta's code and of torchtitan."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import graftd
from support import tiny_models
from support.samples import saved

NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"^model\.": "",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
PARAMS = {"dim": 32, "n_heads": 4, "n_kv_heads": 2, "rope_theta": 10000.0}


@pytest.fixture
def model():
    return tiny_models.save_text_model(folder="base", num_hidden_layers=1, num_key_value_heads=2)


def renamed(model):
    def name(key):
        for old, new in NAMES.items():
            key = re.sub(old, new, key)
        return key

    return {name(key): weight for key, weight in model.state_dict().items()}


def folder(state, **params):
    os.makedirs("run")
    Path("run/params.json").write_text(json.dumps(PARAMS | params))
    saved(state, "run/consolidated.00.pth")
    return "run"


def test_attention_scores_are_those_of_rotating_neighbours(model, opened):
    state = renamed(model)
    opened(folder(state | {"rope.freqs": torch.ones(4)})).export("/", "out/", like="base")
    out, x = load_file("out/model.safetensors"), torch.randn(5, 32)

    def heads(weight):
        return (x @ weight.T).view(5, -1, 8).transpose(0, 1)[None].contiguous()

    def scores(q, k):
        return q @ k.repeat_interleave(2, 1).mT

    angles = torch.arange(5)[:, None] * 10000 ** (-torch.arange(4) / 4)
    theirs = (heads(state[f"layers.0.attention.w{n}.weight"]).unflatten(-1, (4, 2)) for n in "qk")
    turned = (torch.view_as_complex(each) * torch.exp(1j * angles) for each in theirs)
    expected = scores(*(torch.view_as_real(each).flatten(-2) for each in turned))
    ours = [heads(out.pop(f"model.layers.0.self_attn.{n}_proj.weight")) for n in "qk"]
    rotation = model.model.rotary_emb(x, torch.arange(5)[None])
    torch.testing.assert_close(scores(*apply_rotary_pos_emb(*ours, *rotation)), expected)
    assert all(torch.equal(weight, model.state_dict()[key]) for key, weight in out.items())


@pytest.mark.parametrize("other", [{"n_heads": 2}, {"use_scaled_rope": True}, {"rope_theta": 5e5}])
def test_other_params_are_refused(model, opened, other):
    with pytest.raises(graftd.UsageError, match=f"{next(iter(other))} is"):
        opened(folder(renamed(model), **other)).export("/", "out/", like="base")


def test_training_state_beside_the_weights_is_left_out(model, opened):
    run = {"optimizer.state.norm.weight.exp_avg": torch.ones(32), "train_state.step": torch.ones(1)}
    result = opened(saved(renamed(model) | run, "a.pt")).export("/", "out/", like="base")
    assert not result["unused"] and "none is checked" in " ".join(result["notices"])


def test_queries_that_are_only_renamed_get_a_warning(model, opened):
    state = {key.replace("self_attn", "attn"): each for key, each in model.state_dict().items()}
    result = opened(saved(state, "a.pt")).export("/", "out/", like="base", accept=True)
    assert "rotary" in result["warnings"][0]
