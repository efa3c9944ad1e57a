"""Decoded values equal those of each scheme's own library, where it or the corpus is present."""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from graftd_daemon.formats.open import open_checkpoint
from graftd_daemon.models import quantized
from support import corpus
from support.schemes import values_of


def _weight(*shape):
    return torch.randn(shape or (96, 256), generator=torch.Generator().manual_seed(0)) / 20


def _assert_equal(group, expected):
    ours = values_of(group, str(expected.dtype).removeprefix("torch.")).astype("float32")
    torch.testing.assert_close(torch.from_numpy(ours), expected.float(), rtol=0, atol=0)


def _only_group(file):
    [group] = quantized.groups(open_checkpoint(str(Path(file).resolve())).root).values()
    return group


def _stored(parts, config, metadata=None):
    Path("m").mkdir()
    tensors = {f"fc.{name}": part.detach().contiguous() for name, part in parts.items()}
    save_file(tensors, "m/model.safetensors", metadata)
    Path("m/config.json").write_text(json.dumps({"quantization_config": config}))
    return _only_group("m")


def _without_init(monkeypatch, name):
    """Import one module of a package whose `__init__` files need an older transformers."""
    top, *rest = name.split(".")
    if not (spec := importlib.util.find_spec(top)):
        pytest.skip(f"{top} is not installed")
    for depth in range(len(rest)):
        package = types.ModuleType(".".join([top, *rest[:depth]]))
        package.__path__ = [str(Path(spec.submodule_search_locations[0], *rest[:depth]))]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module(name)


@pytest.mark.parametrize("alone", ["", "model.safetensors"])
@pytest.mark.parametrize("name", ["ao", "awq", "ctfp8", "fp8", "int8", "nf4", "w4a16"])
def test_the_corpus_with_its_config_and_without(name, alone):
    expected = load_file(corpus.path(f"models/quantized/{name}_dequantized.safetensors"))
    root = open_checkpoint(str(corpus.path(f"models/quantized/{name}") / alone)).root
    assert len(quantized.groups(root)) == 7
    for path, group in quantized.groups(root).items():
        _assert_equal(group, expected[".".join(path)])


@pytest.mark.parametrize(
    ("kind", "scale"), [("fp8", "float32"), ("fp8", "uint8"), ("fp4", "uint8")]
)
def test_transformers_float8(kind, scale):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, block = (_weight(2, 96, 256) * 500).to(torch.float8_e4m3fn), [32, 64]
    scales = (_weight(2, 3, 4) if kind == "fp8" else _weight(2, 96, 16)) * 40 + 125
    codes = codes if kind == "fp8" else codes.view(torch.int8)
    parts = {"up": codes, "up_scale_inv": scales.to(getattr(torch, scale))}
    expected = Fp8Dequantize(None)._dequantize_one(*parts.values(), torch.bfloat16)
    _assert_equal(_stored(parts, {"quant_method": "fp8", "weight_block_size": block}), expected)


def test_transformers_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = _weight(2, 40, 3, 4).view(torch.uint8)
    parts = {"up_blocks": blocks, "up_scales": (_weight(2, 40, 3) * 60 + 124).to(torch.uint8)}
    expected = convert_moe_packed_tensors(*parts.values())
    _assert_equal(_stored(parts, {"quant_method": "mxfp4"}), expected)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.reference
def test_bitsandbytes(kind, is_nested, storage):
    functional = pytest.importorskip("bitsandbytes.functional")
    options = {"quant_type": kind, "compress_statistics": is_nested, "quant_storage": storage}
    codes, state = functional.quantize_4bit(_weight(300, 100), **options)
    parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    expected = functional.dequantize_4bit(codes, state)
    _assert_equal(_stored(parts | {"weight": codes}, {"quant_method": "bitsandbytes"}), expected)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.reference
def test_auto_gptq(bits, is_shuffled, monkeypatch):
    module = _without_init(monkeypatch, "auto_gptq.nn_modules.qlinear.qlinear_cuda")
    torch.manual_seed(0)
    order = (torch.randperm(256) if is_shuffled else torch.arange(256)).int() // 64
    scales, zeros = _weight(96, 4).abs().half() + 0.01, torch.randint(1, 1 << bits, (96, 4))
    linear, layer = torch.nn.Linear(256, 96, False), module.QuantLinear(bits, 64, 256, 96, False)
    linear.weight.data = (torch.randint(1 << bits, (96, 256)) - zeros[:, order]) * scales[:, order]
    layer.pack(linear, scales, zeros.float(), order)
    config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": is_shuffled}
    _assert_equal(_stored(layer.state_dict(), config), layer(torch.eye(256).half()).T)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        *((name, {}) for name in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC")),
        *((name, {}) for name in ("FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP8A16")),
        ("W4A16_ASYM", {"num_bits": 3}),
        ("W8A8", {"symmetric": False}),
    ],
)
@pytest.mark.reference
def test_compressed_tensors(preset, changes):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, layer = library.preset_name_to_scheme(preset, ["Linear"]), torch.nn.Linear(256, 200)
    scheme.weights = scheme.weights.model_copy(update=changes)
    layer.bias, layer.weight.data = None, _weight(200, 256).bfloat16()
    config = library.QuantizationConfig(config_groups={"g": scheme})
    library.apply_quantization_config(torch.nn.Sequential(layer), config)
    high, whole = _weight(*layer.weight_scale.shape).abs() + 0.1, None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data = generate_gparam(-high.max(), high.max())
    scales, zeros = calculate_qparams(-high / 2, high, scheme.weights, whole)
    layer.weight_scale.data = scales.to(layer.weight_scale.dtype)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zeros
    compress_module(layer)
    group = _stored(layer.state_dict(), config.model_dump(mode="json"))
    decompress_module(layer)
    _assert_equal(group, layer.weight.data)


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize("grain", ["PerRow", "PerTensor"])
@pytest.mark.parametrize("kind", ["Int8Tensor", "Float8Tensor"])
@pytest.mark.reference
def test_torchao(kind, grain, is_pickled):
    library = pytest.importorskip("torchao.quantization")
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    weight = _weight().bfloat16()
    tensor = getattr(library, kind).from_hp(weight, granularity=getattr(library, grain)())
    if is_pickled:
        torch.save({"state_dict": {"fc.weight": tensor}}, "m.file")
    else:
        parts, metadata = flatten_tensor_state_dict({"fc.weight": tensor})
        save_file(parts, "m.file", metadata)
    _assert_equal(_only_group("m.file"), tensor.dequantize())
