"""Quantized weights built in NumPy from known codes, each with the values that it stands for."""

import json

import ml_dtypes
import numpy as np

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.core.tensor.elements import to_array
from graftd_daemon.core.tensor.encoding import decoded
from graftd_daemon.core.tensor.tensor import dense
from graftd_daemon.core.tree.build import build, from_python, leaf, nested
from graftd_daemon.core.tree.node import ANNOTATION
from graftd_daemon.core.values import new_dict

FLOAT8 = ml_dtypes.float8_e4m3fn


def tree_of(arrays, config=None):
    entries = [
        leaf(key, dense(inline(array.tobytes()), array.dtype.name, array.shape))
        for key, array in arrays.items()
    ]
    if config is not None:
        node = from_python({"quantization_config": config}, separator=None)
        entries.append(nested("__config__", node, ANNOTATION))
    return build(new_dict(), entries)


def values_of(group, dtype=None):
    assert not group.problem, group.problem
    return to_array(decoded(group.tensor, dtype), ReadContext())


def _codes(bits, *shape):
    return np.random.default_rng([bits, *shape]).integers(0, 1 << bits, shape)


def _scales(*shape):
    return np.random.default_rng(shape).uniform(0.01, 2, shape).astype("float32")


def _spread(grid, block, shape):
    return grid.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def _packed(codes, bits, word="int32"):
    """Each row as one run of bits, the lowest first."""
    run = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    padding = [(0, 0)] * (run.ndim - 1) + [(0, -run.shape[-1] % np.iinfo(word).bits)]
    return np.packbits(np.pad(run, padding), -1, "little").copy().view(word)


def _float4(codes):
    return codes.astype("uint8").view(ml_dtypes.float4_e2m1fn).astype("float32")


def _compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


def float8(shape=(70, 100), block=(32, 32), names=("weight", "weight_scale_inv"), config=True):
    codes = (_codes(8, *shape) - 128).astype("float32").astype(FLOAT8)
    scales = _scales(*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    values = codes.astype("float32") * _spread(scales, block, shape)
    stated = {"quant_method": "fp8", "weight_block_size": list(block)} if config else None
    scales = scales.reshape(()) if scales.size == 1 else scales
    return dict(zip(names, (codes, scales), strict=True)), stated, values


def gptq(bits=4, is_v2=False, is_shuffled=False):
    codes, zeros, scales = _codes(bits, 96, 160), _codes(bits, 3, 96), _scales(3, 96)
    zeros, order = np.maximum(zeros, 0 if is_v2 else 1), np.arange(160, dtype="int32") // 64
    order = np.random.default_rng(0).permutation(order) if is_shuffled else order
    parts = {
        "qweight": _packed(codes, bits).T,
        "qzeros": _packed(zeros if is_v2 else zeros - 1, bits),
        "scales": scales,
        "g_idx": order,
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": is_shuffled}
    config["checkpoint_format"] = "gptq_v2" if is_v2 else "gptq"
    return parts, config, (codes - zeros[order].T).astype("float32") * scales[order].T


def awq():
    codes, zeros, scales = _codes(4, 64, 40), _codes(4, 2, 40), _scales(2, 40)
    order = np.arange(40).reshape(5, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    parts = {"qweight": _packed(codes[:, order], 4), "qzeros": _packed(zeros[:, order], 4)}
    values = (codes - zeros.repeat(32, 0)).astype("float32") * scales.repeat(32, 0)
    return parts | {"scales": scales}, {"quant_method": "awq", "group_size": 32}, values.T


def packed_integers(bits=4, stack=()):
    shape = (*stack, 70, 100)
    codes, zeros = _codes(bits, *shape), _codes(bits, *stack, 70, 4)
    scales = _scales(*stack, 70, 4)
    order = np.random.default_rng(0).permutation(100).astype("int32") // 32
    parts = {
        "weight_packed": _packed(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": _packed(zeros.swapaxes(-1, -2), bits).swapaxes(-1, -2),
        "weight_g_idx": order,
        "weight_shape": np.array(shape),
    }
    config = _compressed(num_bits=bits, group_size=32, symmetric=False, actorder="group")
    return parts, config, (codes - zeros[..., order]).astype("float32") * scales[..., order]


def int8(names=("weight", "weight_scale", "weight_zero_point"), config=None):
    codes, zeros, scales = _codes(8, 9, 20) - 128, _codes(8, 9, 1) - 128, _scales(9, 1)
    parts = dict(zip(names, (codes.astype("int8"), scales, zeros.astype("int8")), strict=True))
    config = config or _compressed(strategy="channel", symmetric=False)
    return parts, config, (codes - zeros).astype("float32") * scales


def nvfp4(is_modelopt=False):
    codes, scales, whole = _codes(4, 6, 64), _scales(6, 4).astype(FLOAT8), _scales(1)
    packed, grid = _packed(codes, 4, "uint8"), scales.astype("float32").repeat(16, 1)
    if is_modelopt:
        parts = {"weight": packed, "weight_scale": scales, "weight_scale_2": whole.reshape(())}
        return parts, {"quant_method": "modelopt"}, _float4(codes) * (grid * whole)
    parts = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": whole}
    return parts, _compressed(type="float", num_bits=4), _float4(codes) * (grid / whole)


def mxfp4(is_stacked=False):
    codes, powers = _codes(4, 3, 10, 64), (_codes(4, 3, 10, 2) + 119).astype("uint8")
    packed = _packed(codes, 4, "uint8")
    values = np.ldexp(_float4(codes), powers.astype(int).repeat(32, -1) - 127)
    if is_stacked:
        parts = {"up_blocks": packed.reshape(3, 10, 2, 16), "up_scales": powers}
        return parts, {"quant_method": "mxfp4"}, values.swapaxes(1, 2)
    parts = {"weight_packed": packed[0], "weight_scale": powers[0]}
    return parts, _compressed(type="float", num_bits=4), values[0]


def bnb_int8():
    codes, largest = (_codes(8, 9, 20) - 128).astype("int8"), _scales(9)
    values = codes * largest[:, None] * np.float32(1 / 127)
    return {"weight": codes, "SCB": largest}, {"quant_method": "bitsandbytes"}, values


def bnb_4bit(kind="nf4", is_nested=False):
    """Blocks of 64 run across rows of 45, and the last byte is half used."""
    codes, table, scales = _codes(4, 33 * 45 + 1), _scales(16) - 1, _scales(24)
    state = {"quant_type": kind, "blocksize": 64, "dtype": "float16", "shape": [33, 45]}
    parts = {"weight": (codes[::2] << 4 | codes[1::2]).astype("uint8")[:, None]}
    parts |= {"weight.absmax": scales, "weight.quant_map": table}
    if is_nested:
        inner, outer, lookup = _codes(8, 24).astype("uint8"), _scales(2), _scales(256)
        state |= {"nested_blocksize": 16, "nested_offset": 0.25}
        parts |= {"weight.absmax": inner, "weight.nested_absmax": outer}
        parts["weight.nested_quant_map"] = lookup
        scales = lookup[inner] * outer.repeat(16)[:24] + 0.25
    text = json.dumps(state).encode()
    parts[f"weight.quant_state.bitsandbytes__{kind}"] = np.frombuffer(text, "uint8")
    values = (table[codes] * scales.repeat(64)[: len(codes)])[:-1].reshape(33, 45)
    return parts, {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": kind}, values


_TORCHAO = {"quant_method": "torchao", "quant_type": {"default": {"_type": "Int8WeightOnlyConfig"}}}

# Each gives a module's arrays, a quantization config or None, and the weight's values.
SAMPLES = {
    "fp8 blocks": float8,
    "fp8 blocks without a config": lambda: float8(config=False),
    "fp8 experts": lambda: float8((3, 70, 100), names=("up", "up_scale_inv")),
    "fp8 channels": lambda: float8((7, 9), (1, 9), ("weight", "weight_scale"), config=False),
    "fp8 of ComfyUI": lambda: float8((7, 9), (7, 9), ("weight", "scale_weight"), config=False),
    **{f"gptq {bits}": lambda bits=bits: gptq(bits) for bits in (2, 3, 4, 8)},
    "gptq v2": lambda: gptq(is_v2=True),
    "gptq act-order": lambda: gptq(is_shuffled=True),
    "awq": awq,
    **{f"ct int{bits}": lambda bits=bits: packed_integers(bits) for bits in (3, 4, 8)},
    "ct experts": lambda: packed_integers(stack=(2,)),
    "ct unpacked": int8,
    "torchao": lambda: int8(("_weight_qdata", "_weight_scale", "_weight_zero_point"), _TORCHAO),
    "nvfp4": nvfp4,
    "nvfp4 of ModelOpt": lambda: nvfp4(is_modelopt=True),
    "mxfp4": mxfp4,
    "mxfp4 experts": lambda: mxfp4(is_stacked=True),
    "bnb int8": bnb_int8,
    "bnb fp4": lambda: bnb_4bit("fp4"),
    "bnb nf4 nested": lambda: bnb_4bit(is_nested=True),
}
