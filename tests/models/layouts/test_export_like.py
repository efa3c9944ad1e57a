import os

import pytest
import torch
from safetensors.torch import load_file

import graftd
from support import tiny_models
from support.samples import saved
from support.tiny_llama import load_whole


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), atol=0, rtol=0)


def tuned(name="LlamaForCausalLM", **settings):
    """Save a base, and return the loaded weights of another model like it."""
    tiny_models.save_text_model(name, "base", num_hidden_layers=2, **settings)
    return tiny_models.save_text_model(name, "tuned", seed=1, num_hidden_layers=2, **settings)


def test_a_wrapped_state_dict_gets_the_bases_names_dtype_and_tokenizer(opened):
    model = tuned(tie_word_embeddings=True)
    tiny_models.load("base").bfloat16().save_pretrained("base")
    weights = {f"module._orig_mod.{k}": v.clone() for k, v in model.state_dict().items()}
    result = opened(saved({"model": weights, "step": 3}, "a.pt")).export("/", "out/", like="base")
    assert "every weight is used: 21 in the source make 20" in result["notices"]
    assert sorted(os.listdir("out")) == sorted(os.listdir("base"))
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    assert_equal(load_whole("out").state_dict(), model.bfloat16().state_dict())


def test_a_base_needs_no_weights(opened):
    model = tuned()
    os.remove("base/model.safetensors")
    opened(saved(model.state_dict(), "a.pt")).export("/", "out/", like="base", dtype="float16")
    assert os.path.exists("out/tokenizer.json")
    assert_equal(load_whole("out").state_dict(), model.half().state_dict())


def test_nothing_is_written_if_a_tensor_is_missing_left_over_or_untied(opened):
    weights = tuned(tie_word_embeddings=True).state_dict()
    cases = {
        "missing: model.norm.weight": {k: v for k, v in weights.items() if ".norm." not in k},
        r"model.norm.weight is \[3\], not \[32\]": weights | {"model.norm.weight": torch.ones(3)},
        "from which it differs": weights | {"lm_head.weight": torch.ones(64, 32)},
        "left over: /value_head": weights | {"value_head": torch.ones(2)},
    }
    for number, (cause, state) in enumerate(cases.items()):
        ckpt = opened(saved(state, f"{number}.pt"))
        with pytest.raises(graftd.Error, match=cause):
            ckpt.export("/", "out/", like="base")
    assert not os.path.exists("out")
    assert ckpt.export("/", "out/", like="base", lossy=True)["unused"] == ["/value_head"]
    for own in ("base/", "tuned/"):
        with pytest.raises(graftd.UsageError, match="which it reads"):
            opened("tuned").export("/", own, like="base", force=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MixtralForCausalLM", {"num_local_experts": 3, "intermediate_size": 16}),
        (
            "Qwen3MoeForCausalLM",
            {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        ),
    ],
)
def test_experts_are_split_and_fused_as_transformers_does(name, settings, opened):
    fused = tuned(name, num_key_value_heads=2, **settings).state_dict()
    opened(saved(fused, "fused.pt")).export("/", "out/", like="base")
    assert_equal(load_file("out/model.safetensors"), load_file("tuned/model.safetensors"))
    ckpt = opened("tuned")
    assert ckpt.fit("fused.pt", apply=True)["ok"]
    ckpt.save()
    assert_equal(load_file("tuned/model.safetensors"), fused)
    assert_equal(load_whole("tuned").state_dict(), fused)


def test_keys_that_transformers_renames_get_their_stored_names(opened):
    sizes = tiny_models.SIZES | {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
    tiny_models.save("ViTForImageClassification", "base", **sizes)
    state = tiny_models.save("ViTForImageClassification", "tuned", seed=1, **sizes).state_dict()
    opened(saved({f"net.{k}": v for k, v in state.items()}, "a.pt")).export(
        "/", "out/", like="base"
    )
    assert_equal(load_file("out/model.safetensors"), load_file("tuned/model.safetensors"))


def test_fit_goes_by_decoded_shapes(opened):
    tuned()
    ckpt = opened("tuned")
    ckpt.quantize(scheme="fp8", block=16)
    ckpt.mv("model", "net")
    result = ckpt.fit("base", apply=True)
    assert result["ok"] and "stored keys differ" in " ".join(result["warnings"])
    assert "/net" not in ckpt
    assert not ckpt.fit("base", raw=True)["ok"]


def test_settings_that_the_source_loses_are_named(opened):
    tuned()
    ckpt = opened("tuned")
    assert not ckpt.export("/", "same/", like="base")["warnings"]
    ckpt.set("/__config__/rope_parameters/rope_theta", 500.0)
    [warning] = ckpt.export("/", "out/", like="base")["warnings"]
    assert "rope_theta goes from 500.0 to 10000.0" in warning
