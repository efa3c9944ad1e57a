"""A quantized model is checked, run and edited as the model that it stands for."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from graftd import UsageError
from support import adapters
from support import tiny_models as tiny

UP = "/model/layers/1/mlp/up_proj/weight"


def round_to_int8(kind="LlamaForCausalLM", names=("_proj.weight",), turns=False):
    """Save a model as bitsandbytes does, and return it with the values that its codes stand for."""
    model = tiny.save_text_model(kind)
    state = load_file("m/model.safetensors")
    for key in [key for key in state if key.endswith(names)]:
        weight = state[key].T if turns else state[key]
        scales = weight.abs().amax(1, keepdim=True)
        codes = (weight / scales * 127).round()
        state[key] = codes.to(torch.int8).contiguous()
        state[key.removesuffix("weight") + "SCB"] = scales.flatten()
        values = codes * scales / 127
        model.get_parameter(key).data = values.T if turns else values
    save_file(state, "rounded.safetensors", {"format": "pt"})
    Path("rounded.safetensors").replace("m/model.safetensors")
    config = json.loads(Path("m/config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    Path("m/config.json").write_text(json.dumps(config))
    return model


def damage(checkpoint):
    return [(f["kind"], f["path"]) for f in checkpoint.check()["findings"]]


def test_check_holds_decoded_shapes_against_the_architecture(opened):
    round_to_int8()
    checkpoint = opened("m")
    assert damage(checkpoint) == []
    checkpoint.mv("/model/layers/2/mlp/up_proj", "/model/layers/2/mlp/lost")
    assert ("missing", "/model/layers/2/mlp/up_proj/weight") in damage(checkpoint)
    checkpoint.set("/__config__/intermediate_size", 256)
    assert ("shape", UP) in damage(checkpoint)


def test_quantized_weights_without_their_config_are_damage(opened):
    round_to_int8()
    checkpoint = opened("m")
    checkpoint.rm("/__config__/quantization_config")
    assert damage(checkpoint) == [("config", "/__config__")] and not checkpoint.check()["ok"]
    with pytest.raises(UsageError, match="does not say so"):
        checkpoint.eval(text=tiny.TEXT)
    checkpoint.dequantize()
    assert damage(checkpoint) == []


def test_a_conv1d_that_became_a_linear_layer_is_healthy(opened, daemon):
    model = round_to_int8("GPT2LMHeadModel", ("c_attn.weight", "c_proj.weight"), turns=True)
    checkpoint = opened("m")
    expected = pytest.approx(tiny.perplexity(model), rel=1e-4)
    assert checkpoint.eval(text=tiny.TEXT)["perplexity"] == expected
    assert "do not fit" not in daemon.run("m", "resize", "-n", "transformer/wte", "80").stderr
    assert damage(checkpoint) == []
    checkpoint.rm("/transformer/h/1/mlp/c_fc/weight")
    assert ("missing", "/transformer/h/1/mlp/c_fc/weight") in damage(checkpoint)


def test_a_plain_graft_that_the_config_does_not_except_is_found(opened):
    tiny.save_text_model(folder="base")
    round_to_int8()
    checkpoint = opened("m")
    checkpoint.dequantize(UP)
    assert damage(checkpoint) == []
    checkpoint.undo()
    checkpoint.rm(UP)
    checkpoint.cp(f"base::{UP}", UP)
    assert damage(checkpoint) == [("layers", UP)]


def test_a_run_is_of_the_decoded_weights(opened):
    expected = pytest.approx(tiny.perplexity(round_to_int8()), rel=1e-4)
    checkpoint = opened("m")
    assert checkpoint.eval(text=tiny.TEXT)["perplexity"] == expected
    with pytest.raises(UsageError, match="open its folder"):
        opened("m/model.safetensors").eval(text=tiny.TEXT)
    checkpoint.dequantize()
    assert checkpoint.compare(text=tiny.TEXT)["kl"] == pytest.approx(0, abs=1e-9)


def test_edits_of_a_quantized_model_are_verified_and_told_truly(daemon):
    round_to_int8()
    assert "the config follows" in daemon.run("m", "resize", "model/embed_tokens", "80").stderr
    assert "scales" not in daemon.run("m", "cp", "model/layers/0", "model/layers/4").stderr


def test_merge_lora_dequantizes_its_base(opened):
    model = adapters.adapted(round_to_int8())
    checkpoint = opened("m")
    assert "dequantized 28 weights" in str(checkpoint.merge_lora("adapter")["notices"])
    checkpoint.save("merged/")
    adapters.assert_loads_as("merged", model.merge_and_unload())


def test_torchao_notes_follow_their_tensors(daemon):
    state, notes = {}, {}
    for number in range(3):
        state[f"layers.{number}._weight_qdata"] = torch.ones(2, 4, dtype=torch.int8)
        state[f"layers.{number}._weight_scale"] = torch.ones(2, 1)
        state[f"layers.{number}.bias"] = torch.ones(2)
        note = {"_type": "Int8Tensor", "_data": {"block_size": [1, 4], "was": number}}
        notes[f"layers.{number}.weight"] = json.dumps(note)
        notes[f"layers.{number}.bias"] = '{"_type": "Tensor"}'
    save_file(state, "ao.safetensors", notes | {"tensor_names": json.dumps(list(notes))})
    daemon.run("ao.safetensors", "-c", "cp layers/1 spare; rm --renumber layers/0; save")
    new = safe_open("ao.safetensors", "pt").metadata()
    origins = {"layers.0": "layers.1", "layers.1": "layers.2", "spare": "layers.1"}
    expected = {
        f"{now}.{name}": notes[f"{was}.{name}"]
        for now, was in origins.items()
        for name in ("weight", "bias")
    }
    assert sorted(json.loads(new.pop("tensor_names"))) == sorted(expected)
    assert {key: note for key, note in new.items() if key != "format"} == expected
