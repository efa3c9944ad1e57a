"""Recognises bitsandbytes' int8, and its NF4 and FP4, whose state is in keys below the weight's."""

import json
from collections.abc import Collection
from math import prod

from graftd_daemon.core import dtypes
from graftd_daemon.encodings.bitsandbytes import Bnb4Bit, BnbInt8
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.settings import WIDE_FLOATS
from graftd_daemon.models.quantized.site import Site, is_size

_MOST_BLOCK = 1 << 16


def _int8(site: Site) -> Group:
    site.claim("bnb-int8", 8, "weight", "SCB", "weight_format")
    codes = site.matrix("weight", ["int8"], stacked=False)
    if site.find("weight_format") and site.read("weight_format", dtypes.ITEM_SIZES).any():
        raise site.unknown("in a GPU's tile order, which graftd does not know")
    scales = site.part("SCB", WIDE_FLOATS, codes.shape[:1])
    return site.group(BnbInt8(), codes.shape, codes, scales)


def _four_bits(site: Site) -> Group:
    stem, configured = site.stem, site.settings.config.get("bnb_4bit_quant_type", "nf4")
    states = {kind: f"{stem}/quant_state/bitsandbytes__{kind}" for kind in ("nf4", "fp4")}
    kind = next((kind for kind in states if site.find(states[kind])), None)
    kind = kind or ("fp4" if configured == "fp4" else "nf4")
    site.claim(f"bnb-{kind}", 4, stem)
    try:
        state = json.loads(site.read(states[kind], ["uint8"]).tobytes())
        shape, block = tuple(state["shape"]), state["blocksize"]
        nested = [state["nested_blocksize"]] if "nested_offset" in state else []
        offset = float(state.get("nested_offset", 0))
        if not (shape and all(map(is_size, (*shape, block, *nested)))):
            raise ValueError
        if block % 2 or block > _MOST_BLOCK:
            raise ValueError
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise site.damage(states[kind], "does not hold a quantization state") from None
    if state.get("dtype") in WIDE_FLOATS:
        site.dtype = site.dtype or state["dtype"]
    codes, blocks = site.part(stem, dtypes.ITEM_SIZES), -(-prod(shape) // block)
    if codes.nbytes != -(-prod(shape) // 2):  # FSDP stores the same bytes under a float's dtype
        raise site.misshapen(stem, f"half a byte for each value of {list(shape)}")
    parts = [
        site.part(f"{stem}/absmax", ["uint8"] if nested else WIDE_FLOATS, (blocks,)),
        site.part(f"{stem}/quant_map", WIDE_FLOATS, (16,)),
    ]
    if nested:
        parts.append(site.part(f"{stem}/nested_absmax", ["float32"], (-(-blocks // nested[0]),)))
        parts.append(site.part(f"{stem}/nested_quant_map", ["float32"], (256,)))
    return site.group(Bnb4Bit(block, sum(nested), offset), shape, codes, *parts)


def recognise(site: Site) -> Group | None:
    node, codes = site.node.children.get(site.stem), site.find(site.stem)
    expected = codes.dtype if codes and site.settings.method == "bitsandbytes" else None
    if expected == "uint8" or (node and has_state(node.children)):
        return _four_bits(site)
    if site.stem != "weight":
        return None
    if expected == "int8" or site.find("SCB") or site.find("weight_format"):
        return _int8(site)
    return None


def has_state(names: Collection[str]) -> bool:
    return "quant_state" in names or ("absmax" in names and "quant_map" in names)
