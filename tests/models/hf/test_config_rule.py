"""Layers keep what their numbers gave them, or the edit says what differs. transformers judges."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.layer_removal import TOKENS, enliven, is_close, outputs

SMALL = {
    **{"vocab_size": 24, "num_hidden_layers": 4, "hidden_size": 16, "intermediate_size": 20},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0},
}
INPUTS = {"input_ids": TOKENS, "use_cache": False}
PERIODS = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}


def read(file="config"):
    return json.loads(Path(f"model/{file}.json").read_text())


def write(file, settings):
    Path(f"model/{file}.json").write_text(json.dumps(settings))


def written(kind, left_out=(), **settings):
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    enliven(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained("model")
    write("config", {name: value for name, value in read().items() if name not in left_out})
    return loaded()


def loaded():
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        "model", output_loading_info=True
    )
    assert not any(report.values())
    return model


def edited(daemon, script):
    return daemon.run("--private", "model", "-c", f"cd model/layers; {script}; save").stderr


def bare(**files):
    """Write a folder of four layers whose architecture nobody knows."""
    Path("model").mkdir()
    weights = {f"model.decoder.layers.{n}.mlp.weight": torch.ones(2) for n in range(4)}
    save_file(weights, "model/model.safetensors")
    for file, settings in files.items():
        write(file, settings)


@pytest.mark.parametrize(
    ("script", "order"),
    [
        ("rm --renumber 0", [1, 2, 3]),
        ("rm 0; mv 1 0; mv 2 1; mv 3 2", [1, 2, 3]),
        ("mv 0 t; mv 3 0; mv t 3", [3, 1, 2, 0]),
        ("cp 1 4", [0, 1, 2, 3, 1]),
    ],
)
def test_an_implicit_pattern_is_written_out(daemon, script, order):
    model = written("gemma2", ["layer_types"], sliding_window=4)
    kinds = model.config.layer_types
    assert "the config follows" in edited(daemon, script)
    model.model.layers = torch.nn.ModuleList(model.model.layers[number] for number in order)
    model.config.num_hidden_layers, model.config.layer_types = len(order), [kinds[n] for n in order]
    assert is_close(outputs(loaded(), INPUTS), outputs(model, INPUTS))


@pytest.mark.parametrize(
    ("kind", "settings", "wanted"),
    [
        ("jamba", PERIODS, {"attn_layer_offset": 0, "expert_layer_offset": 0}),
        (
            "llama4_text",
            {"interleave_moe_layer_step": 2, "num_local_experts": 2, "intermediate_size_mlp": 8},
            {"moe_layers": [0, 2]},
        ),
    ],
)
def test_a_period_shifts_with_the_layers(daemon, kind, settings, wanted):
    written(kind, ["moe_layers"], **settings)
    assert "the config follows" in edited(daemon, "rm --renumber 0")
    assert {name: getattr(loaded().config, name) for name in wanted} == wanted


def test_what_no_config_can_hold_is_named_by_the_edit_and_by_the_save(daemon):
    written("jamba", **PERIODS | {"num_hidden_layers": 6})
    notes = edited(daemon, "rm --renumber 2")
    assert "follows" not in notes and "the layers will not load: model.layers." in notes
    assert "would fill in random weights" in notes


def test_a_scale_that_the_code_takes_from_the_number_is_named(daemon):
    written("diffllama")
    notes = edited(daemon, "rm --renumber 0")
    assert "follows" not in notes and "model.layers.0.self_attn.lambda_init would be" in notes


def test_a_stored_layer_that_the_model_does_not_build_is_not_counted(daemon):
    written("llama")
    write("config", read() | {"num_hidden_layers": 3, "num_nextn_predict_layers": 1})
    edited(daemon, "rm --renumber 0")
    assert read()["num_hidden_layers"] == 2


def test_a_size_follows_once_every_tensor_has_it(daemon):
    written("llama")
    script = "slice */mlp/{up,gate}_proj/weight :12; slice */mlp/down_proj/weight :,:12"
    first, second = edited(daemon, script).split("the config follows: ")
    assert "the weights do not fit it" in first and "random" not in second
    assert loaded().config.intermediate_size == 12


@pytest.mark.parametrize("command", ["save out/", "export / out/"])
def test_a_save_tells_of_weights_that_would_be_random(daemon, command):
    written("llama")
    script = f"rm model/layers/1/mlp/up_proj; {command}; revert"
    notes = daemon.run("--private", "model", "-c", script).stderr
    assert "random weights for 1 tensor, missing here: /model/layers/1/mlp/up_proj/weight" in notes


def test_other_edits_and_saves_start_no_helper(new_daemon):
    written("llama")
    daemon = new_daemon()
    daemon.run("model", "-c", "cast / bfloat16; save; mv model/norm x; export / lone.safetensors")
    assert "x.weight" in load_file("lone.safetensors")
    commands = [path.read_bytes() for path in children(daemon)]
    assert not any(b"hf.helper" in command for command in commands)
    daemon.run("model", "-c", "undo; rm --renumber model/layers/0")
    assert any(b"hf.helper" in path.read_bytes() for path in children(daemon))


def children(daemon):
    lists = Path(f"/proc/{daemon.pid}/task").glob("*/children")
    return [Path(f"/proc/{pid}/cmdline") for each in lists for pid in each.read_text().split()]


@pytest.mark.parametrize("kind", [{}, {"model_type": "nobody's"}])
def test_an_unknown_architecture_follows_by_name_and_says_so(daemon, kind):
    bare(config=kind | {"num_hidden_layers": 4, "layer_types": list("abcd")})
    notes = daemon.run("model", "-c", "rm --renumber model/decoder/layers/1; save").stderr
    assert "follows" not in notes and "not checked against the new weights" in notes
    assert read() == kind | {"num_hidden_layers": 3, "layer_types": list("acd")}


def test_layer_numbers_follow_in_names_patterns_and_heads(daemon):
    def quantizer(*numbers):
        return {
            "skip": ["lm_head", *(f"model.decoder.layers.{n}.mlp" for n in numbers)],
            "ignore": [r"re:.*layers\.\d+\.gate", *(rf"re:.*layers\.{n}\..*" for n in numbers)],
            "dynamic": {f"layers.{n}": {"bits": 8} for n in numbers},
            "stale": r"layers\.(1|3)\.mlp",
            "other": "vision.blocks.3",
        }

    heads = {"alignment_heads": [[0, 5], [1, 6], [3, 7]]}
    bare(config={"quantization_config": quantizer(0, 1, 3)}, generation_config=heads)
    notes = daemon.run("model", "-c", "rm --renumber model/decoder/layers/1; save").stderr
    assert r"old numbers in layers\.(1|3)\.mlp;" in notes
    assert read()["quantization_config"] == quantizer(0, 2)
    assert read("generation_config") == {"alignment_heads": [[0, 5], [2, 7]]}


def test_an_adapter_loads_onto_the_model_that_lost_the_same_layer(daemon):
    peft = pytest.importorskip("peft")
    ranks = {"layers.3.self_attn.q_proj": 4}
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], layers_to_transform=[1, 3], rank_pattern=ranks
    )
    tuned = enliven(peft.get_peft_model(written("llama"), config))
    tuned.save_pretrained("adapter")
    edited(daemon, "rm --renumber 1")
    daemon.run("adapter", "-c", "rm --renumber base_model/model/model/layers/1; save")
    again = peft.PeftModel.from_pretrained(loaded(), "adapter")
    old, new = (each.base_model.model.model.layers[-1].self_attn.q_proj for each in (tuned, again))
    assert torch.equal(new.get_delta_weight("default"), old.get_delta_weight("default"))
    assert again.peft_config["default"].layers_to_transform == [2]
