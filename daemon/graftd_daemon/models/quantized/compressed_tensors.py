"""Recognises compressed-tensors' formats, which llm-compressor writes."""

from typing import Any

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.tensor import Shape, Tensor
from graftd_daemon.encodings.matrix import Block
from graftd_daemon.encodings.packed_integers import PackedIntegers
from graftd_daemon.encodings.scaled import Scaled
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.scaled import SCALES
from graftd_daemon.models.quantized.settings import WIDE_FLOATS
from graftd_daemon.models.quantized.site import Site, block_setting, is_size

METHOD = "compressed-tensors"
_SUFFIXES = ("_packed", "", "_scale", "_zero_point", "_g_idx", "_shape", "_global_scale")


def _arguments(site: Site, kind: str) -> list[dict[str, Any]]:
    """The config's ways to quantize weights to "int" or "float". The shapes tell which applies."""
    groups = site.settings.config.get("config_groups")
    schemes = groups.values() if isinstance(groups, dict) else ()
    found = [scheme.get("weights") for scheme in schemes if isinstance(scheme, dict)]
    return [each for each in found if isinstance(each, dict) and each.get("type", "int") == kind]


def _blocks(arguments: dict[str, Any]) -> list[Block]:
    size, strategy = arguments.get("group_size"), arguments.get("strategy")
    if strategy == "block":
        return block_setting(arguments.get("block_structure"))
    if isinstance(size, int) and is_size(size):
        return [(1, size)]
    return [(1, 0) if strategy == "channel" or size == -1 else (0, 0)]


def _scaling(
    site: Site, shape: Shape, ways: list[dict[str, Any]], packed_bits: int = 0
) -> tuple[Block, tuple[str, ...], list[Tensor]]:
    """The block, the roles of the parts that follow the scales, and the scales with those."""
    scale, zero, order = (site.stem + end for end in ("_scale", "_zero_point", "_g_idx"))
    scales = site.part(scale, SCALES)
    block = site.block(scale, shape, [block for way in ways for block in _blocks(way)])
    extras: dict[str, Tensor] = {}
    if site.find(zero) or (ways and not any(way.get("symmetric", True) for way in ways)):
        kinds, wanted = ("int8", *dtypes.FLOATS), scales.shape
        if packed_bits and block[0] == 1 and site.part(zero, dtypes.ITEM_SIZES).dtype == "int32":
            words = -(-shape[-2] * packed_bits // 32)
            kinds, wanted = ("int32",), (*shape[:-2], words, -(-shape[-1] // block[1]))
        extras["zeros"] = site.part(zero, kinds, wanted)
    if site.find(order) or (ways and all(way.get("actorder") in ("group", True) for way in ways)):
        extras["groups"] = site.part(order, dtypes.INTEGERS, shape[-1:])
    if site.find(f"{site.stem}_global_scale") or site.scheme == "nvfp4":
        extras["divisor"] = site.part(
            f"{site.stem}_global_scale", WIDE_FLOATS, (1,), (), shape[:-2]
        )
    return block, tuple(extras), [scales, *extras.values()]


def _packed_integers(site: Site, name: str) -> Group:
    words, ways = site.matrix(name, ["int32"]), _arguments(site, "int")
    shape = tuple(site.read(f"{site.stem}_shape", dtypes.INTEGERS).ravel().tolist())
    if len(shape) != len(words.shape) or min(shape) < 1:
        raise site.damage(f"{site.stem}_shape", f"holds {list(shape)}, which is not its shape")
    widths = [bits for bits in range(1, 9) if not ways or any(_has(way, bits) for way in ways)]
    fitting = [b for b in widths if words.shape == (*shape[:-1], -(-shape[-1] * b // 32))]
    if not fitting:
        raise site.misshapen(name, f"the packed form of {list(shape)}")
    if fitting[1:]:
        raise site.unknown("and neither the shapes nor a config settle the bits of its codes")
    [bits] = fitting
    site.claim(f"ct-int{bits}", bits)
    block, extras, parts = _scaling(site, shape, [way for way in ways if _has(way, bits)], bits)
    return site.group(PackedIntegers(block, extras, bits=bits), shape, words, *parts)


def _has(arguments: dict[str, Any], bits: int) -> bool:
    return bool(arguments.get("num_bits", 8) == bits)


def _float4(site: Site, name: str) -> Group:
    pairs, scales = site.matrix(name, ["uint8"]), site.part(f"{site.stem}_scale", SCALES)
    ways = _arguments(site, "float")
    scheme, size = ("mxfp4", 32) if scales.dtype == "uint8" else ("nvfp4", 16)
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    if not any(_has(way, 4) for way in ways) and (
        site.settings.method or scales.count * size != 2 * pairs.count
    ):
        raise site.unknown("in a packing that graftd does not know")
    site.claim(scheme, 4)
    block, extras, parts = _scaling(site, shape, [{"group_size": size}])
    return site.group(Scaled(block, extras, float4=True), shape, pairs, *parts)


def recognise(site: Site) -> Group | None:
    stem, method = site.stem, site.settings.method
    names = [stem + suffix for suffix in _SUFFIXES]
    packed, codes, scales = site.find(names[0]), site.find(stem), site.find(f"{stem}_scale")
    if packed and (scales or method == METHOD or site.find(f"{stem}_shape")):
        site.claim(METHOD, None, *names)
        return (_float4 if packed.dtype == "uint8" else _packed_integers)(site, names[0])
    if method == METHOD and scales and not codes and stem == "weight":
        site.claim(METHOD, None, *names)
        raise site.damage(names[0] if site.find(f"{stem}_shape") else stem, "is missing")
    if not codes or codes.dtype not in ("int8", *dtypes.FLOAT8):
        return None
    is_integer = codes.dtype == "int8"
    # Without a config, only this library gives int8 a matrix of scales under that name.
    is_like = is_integer and scales and len(scales.shape) == 2 and not site.find("comfy_quant")
    if method != METHOD and (method or not is_like or site.settings.note("_quantization_metadata")):
        return None
    site.claim("ct-int8" if is_integer else "fp8", 8, *names)
    codes, ways = (
        site.matrix(stem, [codes.dtype]),
        _arguments(site, "int" if is_integer else "float"),
    )
    block, extras, parts = _scaling(site, codes.shape, ways)
    return site.group(Scaled(block, extras), codes.shape, codes, *parts)
