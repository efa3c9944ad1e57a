"""The manual's recipes work."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from support.comparing import assert_same_weights
from support.samples import saved

ROOT = Path(__file__).parents[1]


def _model(depth=3):
    return nn.ModuleDict({"layers": nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))})


def _trained(file, seed):
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam((model := _model()).parameters())
    model.layers(torch.randn(2, 4)).square().sum().backward()
    optimizer.step()
    return torch.load(
        saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_recipe(daemon):
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    state, earlier = _trained("train.pt", 0), _trained("earlier.pt", 1)["model"]
    weights = state["model"]
    for file, prefix in (("wrapped.pt", "_orig_mod.module."), ("prefixed.pt", "net.")):
        saved({prefix + key: value for key, value in weights.items()}, file)
    gpt2 = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=8, n_head=2))
    gpt2.save_pretrained("gpt2")
    fused = gpt2.transformer.h[3].attn.c_attn.weight.detach().clone()
    adapted = peft.get_peft_model(gpt2, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained("adapter", save_embedding_layers=False)

    recipes = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for recipe in recipes:
        subprocess.run(
            ["bash", "-o", "pipefail", "-c", recipe], env=daemon.env | {"PATH": path}, check=True
        )

    for file in ("plain.pt", "fitted.pt"):
        assert_same_weights(torch.load(file), weights)
    shorter, model = torch.load("shorter.pt"), _model(2)
    model.load_state_dict(shorter["model"])
    (optimizer := torch.optim.Adam(model.parameters())).load_state_dict(shorter["optimizer"])
    assert_same_weights(optimizer.state[model.layers[1].weight], state["optimizer"]["state"][4])
    assert torch.load("slower.pt")["optimizer"]["param_groups"][0]["lr"] == 1e-5
    assert_same_weights(
        load_file("weights.safetensors"), {k: v.bfloat16() for k, v in weights.items()}
    )
    mean = {key: (value + earlier[key]) / 2 for key, value in weights.items()}
    assert_same_weights(torch.load("averaged.pt")["model"], mean)
    first = {key: value for key, value in earlier.items() if key.startswith("layers.0")}
    assert_same_weights(torch.load("grafted.pt")["model"], weights | first)
    small, report = GPT2LMHeadModel.from_pretrained("small", output_loading_info=True)
    assert not any(report.values()) and small.config.n_layer == 2
    assert small(torch.tensor([[50259]])).logits.shape == (1, 1, 50260)
    merged = GPT2LMHeadModel.from_pretrained("merged").state_dict()
    torch.testing.assert_close(merged, adapted.merge_and_unload().state_dict())
    assert torch.equal(
        load_file("qkv.safetensors")["transformer.h.3.attn.k.weight"], fused[:, 8:16]
    )
    assert torch.equal(torch.load("renamed.pt")["model"]["blocks.2.bias"], earlier["layers.2.bias"])
