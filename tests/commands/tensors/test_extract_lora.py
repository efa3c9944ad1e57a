"""An extracted adapter is judged by PEFT, which loads and merges it."""

import copy
import os

import pytest
import torch
from safetensors.torch import load_file

import graftd
from support import adapters
from support.samples import saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def distance(one, other):
    others = dict(other.named_parameters())
    return sum(
        float((p - others[key]).detach().square().sum()) for key, p in one.named_parameters()
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LlamaForCausalLM", {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("vit", {"target_modules": ["projection", "q_proj"]}),
        ("nomic_bert", {"target_modules": ["k_proj"]}),
        ("mixtral", {"target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_a_merged_adapter_is_recovered(opened, kind, options):
    base = adapters.base(kind)
    tuned = adapters.adapted(copy.deepcopy(base), **options).merge_and_unload()
    tuned.save_pretrained("tuned")
    result = opened("tuned").extract_lora("base", "out", rank=4)
    assert result["captured"] == pytest.approx(1, abs=1e-4) and not result["warnings"]
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]
    again = adapters.merged_by_peft(base, "out")
    torch.testing.assert_close(again.state_dict(), tuned.state_dict(), atol=1e-4, rtol=1e-4)
    (checkpoint := opened("base")).merge_lora("out")
    checkpoint.save("merged/")
    adapters.assert_loads_as("merged", tuned, atol=1e-4, rtol=1e-4)


def test_the_share_is_what_peft_recovers_and_the_rest_is_named(daemon):
    base = adapters.base("LlamaForCausalLM", tie_word_embeddings=True)
    tuned = copy.deepcopy(base)
    for parameter in tuned.parameters():
        parameter.data += torch.randn_like(parameter) / 100
    tuned.save_pretrained("tuned")
    result, whole = (
        daemon.json("tuned", "extract-lora", "base", "out", "--rank", "3"),
        distance(base, tuned),
    )
    name = "model.layers.0.mlp.up_proj.weight"
    squares = torch.linalg.svdvals(tuned.state_dict()[name] - base.state_dict()[name]) ** 2
    [share] = [layer["captured"] for layer in result["layers"] if layer["name"] == name]
    assert share == pytest.approx(float(squares[:3].sum() / squares.sum()), rel=1e-3)
    again = adapters.merged_by_peft(base, "out")
    assert result["captured"] == pytest.approx(1 - distance(again, tuned) / whole, rel=1e-3)
    reasons = {each["path"]: each["reason"] for each in result["leftOut"]}
    assert reasons.pop("/model/embed_tokens/weight") == "tied to another weight"
    assert set(reasons.values()) == {"not a matrix"} and len(reasons) == 9
    shown = daemon.run("tuned", "extract-lora", "base", "out", "--rank", "3", "-f")
    assert f"{result['captured']:.1%}" in shown.stdout and "leaves out 10" in shown.stderr


def test_what_cannot_be_extracted_is_refused_and_nothing_is_written(opened):
    own = {"fc.weight": torch.ones(4, 6), "fc.bias": torch.ones(4)}
    checkpoint = opened(saved(own, "tuned.pt"))
    for number, (change, rank, cause) in enumerate(
        [
            ({}, 2, "in nothing"),
            ({"fc.bias": torch.zeros(4)}, 2, "only in what a LoRA cannot hold: /fc/bias"),
            ({"fc.weight": torch.ones(5, 6)}, 2, r"\[4, 6\] here, \[5, 6\] there"),
            ({"more.weight": torch.ones(2)}, 2, "has more.weight"),
            ({"fc.weight": torch.full((4, 6), torch.nan)}, 2, "NaN"),
            ({"fc.weight": torch.zeros(4, 6)}, 0, "from 1 to 4"),
            ({"fc.weight": torch.zeros(4, 6)}, 10**9, "from 1 to 4"),
        ]
    ):
        with pytest.raises(graftd.Error, match=cause):
            checkpoint.extract_lora(saved(own | change, f"{number}.pt"), "out", rank=rank)
        assert not os.path.exists("out")
    assert "guessed" in str(checkpoint.extract_lora("6.pt", "out", rank=1)["warnings"])
    with pytest.raises(graftd.Error, match="already holds"):
        checkpoint.extract_lora("6.pt", "out", rank=2)
    assert len(load_file("out/adapter_model.safetensors")["base_model.model.fc.lora_A.weight"]) == 1
