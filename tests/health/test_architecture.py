"""`check` holds a folder against its architecture and its other files, and says what it left."""

import gzip
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import architectures
from support.samples import pretrained, saved

UP = "model.layers.1.mlp.up_proj"


def tiny(kind="llama", edit=None, **settings):
    assert architectures.save_tiny(kind, "model")
    if edit:
        save_file(edit(load_file("model/model.safetensors")), "edited.safetensors")
        os.replace("edited.safetensors", "model/model.safetensors")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return "model"


def without(*names):
    return lambda state: {key: value for key, value in state.items() if key not in names}


def found(daemon, file, status):
    findings = daemon.json(file, "check", status=status)["findings"]
    return [(each["severity"], each["kind"], each.get("path")) for each in findings]


def test_unsaved_edits_are_held_against_the_architecture_and_folded(daemon):
    script = "rm model/layers/*/self_attn/k_proj; transpose model/layers/1/mlp/up_proj/weight"
    text = daemon.out(tiny(), "-c", f"{script}; cp model/norm model/spare; check", status=None)
    assert text.count("missing: LlamaForCausalLM needs [32, 32]") == 1
    assert "is [32, 48], and LlamaForCausalLM needs [48, 32]: it is transposed" in text
    assert "against LlamaForCausalLM: 4 missing, 1 misshapen, 1 extra" in text


def test_one_missing_tensor_is_one_finding(daemon):
    folder = tiny(edit=without(f"{UP}.weight"))
    assert found(daemon, folder, 1) == [("damage", "missing", "/model/layers/1/mlp/up_proj/weight")]


def test_a_tensor_that_only_training_reads_is_a_warning(daemon):
    folder = tiny("wav2vec2", lambda state: {k: v for k, v in state.items() if "masked" not in k})
    [(severity, kind, path)] = found(daemon, folder, status=0)
    assert (severity, kind) == ("warning", "missing") and path.endswith("/masked_spec_embed")


def _old_bert(state):
    spelled = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new, old in spelled.items():
        state = {key.replace(new, old): value for key, value in state.items()}
    return state | {"bert.embeddings.position_ids": torch.arange(512)[None]}


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("bert", _old_bert),
        ("gpt2", lambda state: {k.removeprefix("transformer."): v for k, v in state.items()}),
        ("gpt2", lambda state: state | {"lm_head.weight": state["transformer.wte.weight"].clone()}),
        ("llama", lambda s: s | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
    ],
)
def test_keys_that_the_loader_renames_ties_or_ignores_are_no_finding(daemon, kind, edit):
    folder = tiny(kind, edit)
    _, report = architectures.model_class(kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert found(daemon, folder, 0) == []


def test_a_missing_key_is_named_as_the_file_would_spell_it(daemon):
    def edit(state):
        return without("bert.embeddings.LayerNorm.gamma")(_old_bert(state))

    assert found(daemon, tiny("bert", edit), 1) == [
        ("damage", "missing", "/bert/embeddings/LayerNorm/gamma")
    ]


def test_a_router_wider_than_its_experts(daemon):
    def edit(state):
        return {key: value for key, value in state.items() if ".experts.3." not in key}

    router = "/model/layers/0/block_sparse_moe/gate/weight"
    assert ("damage", "shape", router) in found(
        daemon, tiny("mixtral", edit, num_local_experts=3), 1
    )
    assert ("warning", "layers", router) in found(
        daemon, shutil.copy("model/model.safetensors", "."), 0
    )


def _packed(state):
    del state[f"{UP}.weight"]
    codes = torch.ones(32, 6, dtype=torch.int32)
    return state | {f"{UP}.qweight": codes, f"{UP}.scales": torch.ones(1, 48)}


def test_a_quantized_model_is_checked_but_for_its_packed_modules(daemon):
    folder = tiny(edit=_packed, quantization_config={"quant_method": "novel"})
    assert "the shapes of 1 quantized module" in daemon.run(folder, "check", "--strict").stderr
    text = daemon.out(folder, "-c", "rm model/layers/2/mlp/up_proj; check", status=None)
    assert "1 missing" in text


def test_packed_modules_are_compared_with_their_siblings(daemon):
    def edit(state):
        for key in [key for key in state if "up_proj" in key]:
            state[key] = state[key].to(torch.float8_e4m3fn)
            state[f"{key}_scale"] = torch.ones(1)
        return without(f"{UP}.weight_scale")(state)

    folder = tiny(edit=edit, quantization_config={"quant_method": "novel"})
    assert "only this layer has no mlp/up_proj/weight_scale" in daemon.out(folder, "check")


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"model_type": "novel"}, "does not know `novel`"),
        ({"architectures": ["NovelForCausalLM"]}, "no model class `NovelForCausalLM`"),
        ({"architectures": ["pipeline"]}, "no model class `pipeline`"),
    ],
)
def test_an_unknown_architecture_has_its_layers_compared(daemon, settings, told):
    folder = tiny(edit=without(f"{UP}.weight"), **settings)
    done = daemon.run(folder, "check", "--strict", status=1)
    assert "only this layer has no mlp/up_proj" in done.stdout
    assert "not checked" in done.stderr
    assert told in done.stderr


def test_without_the_extra_layers_are_compared_and_the_install_is_named(new_daemon):
    Path("sitecustomize.py").write_text("import sys\nsys.modules['transformers'] = None\n")
    daemon = new_daemon(PYTHONPATH=os.getcwd())

    def edit(state):
        return state | {f"{UP}.weight": state[f"{UP}.weight"].t().contiguous()}

    done = daemon.run(tiny(edit=edit), "check")
    assert "is [32, 48], and [48, 32] in every other layer" in done.stdout
    assert ".[models]" in done.stderr


def test_a_config_that_transformers_refuses_is_damage(daemon):
    assert ("damage", "config", "/__config__") in found(daemon, tiny(hidden_act="novel"), 1)


def test_a_model_s_own_code_does_not_run_and_may_want_other_weights(daemon):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = tiny(edit=without("model.norm.weight"), auto_map=classes, trust_remote_code=True)
    Path("model/own.py").write_text(f"open({os.path.abspath('ran')!r}, 'w')")
    assert found(daemon, folder, 0) == [("warning", "missing", "/model/norm/weight")]
    assert not Path("ran").exists()


def test_an_adapter_is_not_held_against_its_base_model_s_config(daemon):
    os.remove(f"{tiny()}/model.safetensors")
    save_file({f"{UP}.lora_A.weight": torch.ones(2, 32)}, "model/adapter_model.safetensors")
    assert found(daemon, "model", 0) == []


def test_an_empty_weight_is_damage(daemon):
    file = saved({"a.weight": torch.ones(0), "a.placeholder": torch.ones(0)}, "a.pt")
    assert found(daemon, file, 1) == [("damage", "shape", "/a/weight")]


@pytest.mark.parametrize(("special", "status"), [(False, 1), (True, 0)])
def test_a_tokenizer_larger_than_the_table(daemon, special, status):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(128)}))
    words.save(f"{tiny()}/tokenizer.json")
    assert found(daemon, "model", 0) == []
    (words.add_special_tokens if special else words.add_tokens)(["<new>"])
    words.save("model/tokenizer.json")
    assert "128 rows: no row for '<new>'" in daemon.out("model", "check", status=status)


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("optimizer.pt", 1),
        ("global_step5/mp_rank_00_model_states.pt", 1),
        ("tokenizer.json", 1),
        ("trainer_state.json", 1),
        ("tokenizer.model", 1),
        ("pytorch_model.bin", 0),  # the loader takes model.safetensors
    ],
)
def test_a_truncated_file_beside_the_weights(daemon, name, status):
    file = Path(tiny(), name)
    file.parent.mkdir(exist_ok=True)
    if name.endswith(".json"):
        file.write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    elif name.endswith(".model"):
        file.write_bytes(b"\n\x03\n\x01a" * 5)
    else:
        torch.save({"w": torch.ones(999)}, file)
    assert found(daemon, "model", 0) == []
    os.truncate(file, file.stat().st_size // 2)
    assert name in daemon.out("model", "check", status=status)


def test_a_nan_in_the_optimizer_s_file(daemon):
    torch.save({"exp_avg": torch.tensor([torch.nan])}, f"{tiny()}/optimizer.pt")
    assert "optimizer.pt: /exp_avg: 1 NaN" in daemon.out("model", "check", status=1)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai/whisper-tiny"])
def test_real_models_fit(daemon, name):
    result = daemon.json(pretrained(name), "check", "--strict")
    assert result["architecture"].endswith("ForConditionalGeneration")


def _package(file):
    with torch.package.PackageExporter(file) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "model.pkl", torch.nn.Linear(2, 2))


def _tar(file):
    with tarfile.open(file, "w") as archive:
        archive.add(saved({"w": torch.ones(2)}, "inner.h5"))


def _zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "text")


def _folder_with(name):
    return lambda folder: os.makedirs(f"{folder}/{name}")


@pytest.mark.parametrize(
    ("make", "name", "told"),
    [
        (_package, "a.pt", "a torch.package archive"),
        (_tar, "a.pth", "a tar archive"),
        (lambda file: Path(file).write_bytes(gzip.compress(bytes(99))), "a.pt", "compressed"),
        (_zip, "a.zip", "not one that torch.save wrote"),
        (lambda file: Path(file).write_text("some notes of a run"), "a.txt", "not a checkpoint"),
        (_folder_with("_CHECKPOINT_METADATA"), "orbax", "an Orbax checkpoint"),
        (_folder_with("checkpoint-5"), "run", "no model weights"),
    ],
)
def test_a_format_that_is_not_read_is_not_damage(daemon, make, name, told):
    make(name)
    assert told in daemon.error(name, "check")


def test_a_config_without_its_weights_is_damage(daemon):
    os.remove(f"{tiny()}/model.safetensors")
    assert found(daemon, "model", 1) == [("damage", "file", None)]
