"""`quantize` and `dequantize`, judged by transformers, the gguf package and llama.cpp."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from support import corpus, schemes
from support.tiny_llama import assert_computes_like, llama, load_whole

Kind = gguf.GGMLQuantizationType


def _settings(folder):
    return json.loads(Path(folder, "config.json").read_text()).get("quantization_config")


def _mixtral():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes, **heads, num_hidden_layers=2)
    )


def _scaled_file(scale):
    codes = torch.full((4, 4), 448.0).to(torch.float8_e4m3fn)
    parts = {
        "a.weight": codes,
        "a.scale_weight": torch.tensor(scale),
        "scaled_fp8": codes[0].clone(),
    }
    save_file(parts | {"a.scale_input": torch.ones(())}, "m.safetensors")


@pytest.mark.parametrize("name", ["ao", "awq", "ctfp8", "fp8", "int8", "nf4", "w4a16"])
def test_a_dequantized_folder_computes_with_the_library_s_weights(daemon, name):
    folder = corpus.copy(f"models/quantized/{name}", ".")
    daemon.run(folder, "-c", "dequantize; undo; save same/; redo; save plain/")
    for file in ("model.safetensors", "config.json"):
        assert Path("same", file).read_bytes() == (folder / file).read_bytes()
    assert _settings("plain") is None
    shutil.copytree("plain", "theirs")
    weights = corpus.path(f"models/quantized/{name}_dequantized.safetensors")
    shutil.copyfile(weights, "theirs/model.safetensors")
    assert_computes_like("plain", load_whole("theirs"))


@pytest.mark.parametrize("make", [llama, lambda: llama(tied=True), _mixtral])
def test_float8_is_what_transformers_writes_and_loads(daemon, make):
    make().save_pretrained("m")
    daemon.run("m", "-c", "quantize --scheme fp8 --block 8 --skip 1.self_attn.o_proj; save q/")
    daemon.run("q", "-c", "dequantize; save plain/")
    config, expected = transformers.FineGrainedFP8Config(weight_block_size=(8, 8)), {}
    theirs = Fp8Quantize(SimpleNamespace(quantization_config=config))
    for key, weight in load_file("m/model.safetensors").items():
        is_linear = re.search(r"_proj|experts", key) and "1.self_attn.o_proj" not in key
        expected |= theirs.convert({key: [weight]}) if is_linear else {key: weight}
    torch.testing.assert_close(load_file("q/model.safetensors"), expected, rtol=0, atol=0)
    assert _settings("q")["modules_to_not_convert"] == [
        "model.layers.1.self_attn.o_proj",
        "lm_head",
    ]
    assert_computes_like("q", load_whole("plain"))


def test_the_config_follows_a_part_by_the_loader_s_names(daemon):
    _mixtral().save_pretrained("m")
    experts = "model/layers/0/block_sparse_moe/experts"
    daemon.run("m", "-c", "quantize --scheme fp8 --block 8; save q/")
    assert "all of its weights or none" in daemon.error("q", "dequantize", f"{experts}/0")
    daemon.run("q", "-c", f"dequantize {experts}; save part/")
    assert _settings("part")["modules_to_not_convert"] == ["lm_head", "model.layers.0.mlp.experts"]
    assert "own --block" in daemon.error("part", "quantize", "--scheme", "fp8")
    daemon.run("part", "-c", "quantize --scheme fp8 --block 8; save again/")
    assert _settings("again")["modules_to_not_convert"] == ["lm_head"]


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "library"),
    [("nf4", "bitsandbytes"), ("w4a16", "compressed_tensors"), ("ao", "torchao")],
)
def test_a_partly_decoded_model_loads_with_its_library(daemon, name, library):
    pytest.importorskip(library)
    folder = corpus.copy(f"models/quantized/{name}", ".")
    daemon.run(folder, "-c", "dequantize **/mlp; save part/")
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[1, 5, 9]])
    part, report = load("part", device_map="cpu", output_loading_info=True)
    assert not any(report.values())
    expected = load(folder, device_map="cpu")(tokens).logits
    torch.testing.assert_close(part(tokens).logits, expected, rtol=0, atol=0.06)


def test_gpt2_s_weights_turn_back(daemon):
    """Its layers hold [inputs, outputs], and bitsandbytes replaces them with ordinary ones."""
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2)
    model, parts = transformers.GPT2LMHeadModel(config).eval(), {}
    for name, module in model.named_modules():
        if isinstance(module, transformers.Conv1D):
            codes = torch.randint(-9, 9, module.weight.T.shape, dtype=torch.int8)
            module.weight.data = codes.T.contiguous() * (1 / 127)
            parts |= {f"{name}.weight": codes, f"{name}.SCB": torch.ones(len(codes))}
    model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    model.save_pretrained("m")
    save_file(load_file("m/model.safetensors") | parts, "m/model.safetensors", {"format": "pt"})
    daemon.run("m", "-c", "dequantize; save plain/")
    assert_computes_like("plain", model)
    daemon.run("m", "diff", "plain", "transformer")  # which fails if anything differs


def test_a_weight_goes_by_its_own_name_whatever_its_codes_are_called(opened):
    parts = {
        f"a.{name}": torch.tensor(part).contiguous() for name, part in schemes.awq()[0].items()
    }
    save_file(parts, "m.safetensors")
    model = opened("m.safetensors")
    [weight] = model.shape("a/weight")["tensors"]
    [root] = model.ls("/", itself=True, long=True)["entries"]
    assert root["parameters"] == np.prod(weight["shape"]) == schemes.awq()[2].size
    model.cp(["a/weight"], "b/weight")
    model.mv(["a/weight"], "c/weight")
    model.rm(["b/weight"])
    model.save("out.safetensors")
    moved = {key.replace("a.", "c.", 1): part for key, part in parts.items()}
    torch.testing.assert_close(load_file("out.safetensors"), moved)


def test_awq_s_scaled_activations_are_refused(daemon):
    parts = {
        f"fc.{name}": torch.tensor(part).contiguous() for name, part in schemes.awq()[0].items()
    }
    save_file(parts | {"act.scales": torch.ones(64)}, "m.safetensors")
    assert "/act/scales" in daemon.error("m.safetensors", "dequantize")


def test_both_edits_survive_a_crash(new_daemon):
    daemon, weight = new_daemon(), torch.randn(16, 32)
    save_file({"a.weight": weight, "b.weight": weight.clone()}, "m.safetensors")
    assert "would quantize /a/weight" in daemon.out(
        "m.safetensors", "quantize", "--scheme", "fp8", "-n"
    )
    daemon.run("m.safetensors", "-c", "quantize --scheme fp8 --block 8; dequantize a --dtype f32")
    daemon.kill()
    daemon.run("m.safetensors", "save", "out.safetensors")
    saved = load_file("out.safetensors")
    scales = saved["b.weight_scale_inv"].repeat_interleave(8, 0).repeat_interleave(8, 1)
    assert torch.equal(saved["a.weight"], saved["b.weight"].float() * scales)
    torch.testing.assert_close(saved["a.weight"], weight, rtol=0.07, atol=1e-3)


def test_a_diffusion_checkpoint_loses_its_markers(daemon):
    _scaled_file(0.5)
    Path("hf_quant_config.json").write_text("{}")
    done = daemon.run("m.safetensors", "-c", "dequantize; save out.safetensors")
    assert "hf_quant_config.json still describes" in done.stderr
    expected = {"a.weight": torch.full((4, 4), 224.0, dtype=torch.bfloat16)}
    torch.testing.assert_close(load_file("out.safetensors"), expected)


@pytest.mark.parametrize(("scale", "dtype"), [(float("nan"), "f32"), (1000.0, "f16")])
def test_values_that_are_not_finite_are_reported(daemon, scale, dtype):
    _scaled_file(scale)
    script = f"dequantize --dtype {dtype}; save out.safetensors"
    done = daemon.run("m.safetensors", "-c", script, status=None)
    assert "/a/weight decodes to NaN or infinite values" in done.stderr


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("dequantize a", "no quantized weight"),
        ("dequantize", "/h/weight cannot be decoded: it is quantized as hqq"),
        ("dequantize --dtype int8", "--dtype must be"),
        ("quantize --scheme q8_0", "any other takes fp8"),
        ("quantize --scheme fp8 --block 0", "--block is for fp8"),
        ("quantize --scheme fp8 --block 16", "do not divide a"),
        ("quantize --scheme fp8 --skip a --skip {h,weight}", "no weight left"),
        ("quantize --scheme fp8 --skip nothing,a", "nothing matches"),
        ("quantize --scheme fp8; save out.safetensors", "/a/weight has NaN"),
    ],
)
def test_refusals(daemon, script, message):
    weights = {"a.weight": torch.full((24, 8), torch.nan), "h.W_q": torch.ones(4, 4).byte()}
    save_file(weights, "m.safetensors")
    assert message in daemon.error("--private", "m.safetensors", "-c", script)
    assert not Path("out.safetensors").exists()


def _write_gguf():
    """A Llama of one block that llama.cpp runs, whose tokens are the bytes."""
    writer, chance = gguf.GGUFWriter("m.gguf", "llama"), np.random.default_rng(0)
    sizes = {"block_count": 1, "context_length": 128, "embedding_length": 64}
    for name, size in (sizes | {"feed_forward_length": 80, "attention.head_count": 2}).items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_layer_norm_rms_eps(1e-5), writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3, *[6] * 256])
    shapes = {f"blk.0.attn_{name}": (64, 64) for name in ("q", "k", "v", "output")}
    shapes |= {"blk.0.ffn_gate": (80, 64), "blk.0.ffn_up": (80, 64), "blk.0.ffn_down": (64, 80)}
    for name, shape in (shapes | {"token_embd": (259, 64)}).items():
        writer.add_tensor(f"{name}.weight", chance.normal(0, 0.1, shape).astype("float16"))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(64, "float32"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(("kind", "file_type"), [(Kind.Q8_0, 7), (Kind.Q4_0, 2)])
def test_gguf_blocks_are_the_package_s(daemon, kind, file_type):
    _write_gguf()
    script = f"quantize --scheme {kind.name.lower()}; save q.gguf; dequantize; save plain.gguf"
    assert "which leaves /blk/0/ffn_down/weight" in daemon.run("m.gguf", "-c", script).stderr
    files = [gguf.GGUFReader(f"{name}.gguf") for name in ("m", "q", "plain")]
    assert [file.fields["general.file_type"].contents() for file in files[1:]] == [file_type, 0]
    for old, new, plain in zip(*(file.tensors for file in files), strict=True):
        is_left = re.search("norm|down", old.name)
        blocks = old.data if is_left else gguf.quantize(old.data, kind)
        np.testing.assert_array_equal(new.data, blocks, strict=True)
        np.testing.assert_array_equal(plain.data, gguf.dequantize(blocks, new.tensor_type))


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH")
def test_llama_cpp_runs_what_was_quantized(daemon):
    def perplexity(file):
        words = ["llama-perplexity", "-m", file, "-f", "text", "-c", "64", "-b", "64", "-t", "1"]
        done = subprocess.run(words, capture_output=True, text=True, check=True)
        # The first chunk's: its last lines can be lost as it exits.
        return float(re.search(r"\[1\]([\d.]+)", done.stdout + done.stderr)[1])

    _write_gguf()
    Path("text").write_text("The quick brown fox jumps over the lazy dog. " * 6)
    daemon.run("--private", "m.gguf", "-c", "quantize --scheme q8_0; save q8.gguf")
    assert perplexity("q8.gguf") == pytest.approx(perplexity("m.gguf"), rel=0.01)
    # Four bits move a random model's perplexity by a tenth, so compare with the decoded values.
    script = "quantize --scheme q4_0; save q4.gguf; dequantize; save plain.gguf"
    daemon.run("--private", "m.gguf", "-c", script)
    assert perplexity("q4.gguf") == pytest.approx(perplexity("plain.gguf"), rel=0.01)
