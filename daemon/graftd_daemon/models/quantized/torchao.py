"""Recognises torchao's tensors: pickled, or flattened into safetensors as `_weight_qdata`."""

import json
from typing import Any

from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Symbol
from graftd_daemon.encodings.scaled import Scaled
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.settings import WIDE_FLOATS
from graftd_daemon.models.quantized.site import Site, block_setting

_SCHEMES = {"Int8Tensor": "torchao-int8", "Float8Tensor": "torchao-fp8"}
_REBUILD = "torch._tensor._rebuild_from_type_v2"


def pickled_class(node: Node | None) -> str | None:
    """The name of the torchao class that a node is a pickled tensor of."""
    if node and isinstance(node.value, Container) and node.value.type_name == _REBUILD:
        kind = node.children.get("1")
        if kind and isinstance(kind.value, Symbol) and kind.value.module.startswith("torchao"):
            return kind.value.name
    return None


def _pickled(node: Node) -> tuple[object, object]:
    """The dtype and the block size. The call's arguments are in "2", the attributes in "3"."""
    dtype, block = tree.find(node, ("2", "1")), tree.find(node, ("3", "block_size"))
    name = dtype.value.name if dtype and isinstance(dtype.value, Symbol) else None
    try:
        return name, block and keys.to_python(block)
    except keys.NotLiteralError:
        return name, None


def _noted(site: Site) -> tuple[str, Any, Any]:
    """The class, the dtype and the block size that the file's metadata gives."""
    try:
        note = json.loads(site.settings.note(".".join(site.path(site.stem))) or "")
        data = note["_data"]
        return str(note["_type"]), data.get("dtype", {}).get("_data"), data.get("block_size")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return "", None, None


def recognise(site: Site) -> Group | None:
    stem, children = site.stem, site.node.children
    if kind := pickled_class(children.get(stem)):
        prefix, names, (dtype, block) = f"{stem}/3/", [stem], _pickled(children[stem])
    elif site.find(f"_{stem}_qdata") or (site.find(f"_{stem}_scale") and _noted(site)[0]):
        prefix, (kind, dtype, block) = f"_{stem}_", _noted(site)
        names = [f"{prefix}qdata", *(name for name in children if name.startswith(prefix))]
    else:
        return None
    codes = site.find(f"{prefix}qdata")
    if not kind and codes and codes.dtype in dtypes.FLOAT8:  # renamed, so the metadata is stale
        kind = "Float8Tensor" if site.find(f"{prefix}scale") else ""
    elif not kind and codes and codes.dtype == "int8" and "'Int8" in str(site.settings.config):
        kind = "Int8Tensor"
    site.claim(_SCHEMES.get(kind, f"torchao {kind}".strip()), None, *names)
    if not codes and not kind:
        raise site.damage(f"{prefix}qdata", "is missing")
    if kind not in _SCHEMES or site.find(f"{prefix}act_pre_scale"):
        raise site.unknown("in a form that graftd does not know")
    site.bits, site.dtype = 8, str(dtype) if dtype in WIDE_FLOATS else site.dtype
    codes = site.matrix(f"{prefix}qdata", ["int8"] if kind == "Int8Tensor" else dtypes.FLOAT8)
    parts = [site.part(f"{prefix}scale", WIDE_FLOATS)]
    declared = block_setting(block[-2:] if isinstance(block, list | tuple) else None)
    size = site.block(f"{prefix}scale", codes.shape, declared)
    if site.find(f"{prefix}zero_point"):
        parts.append(site.part(f"{prefix}zero_point", dtypes.INTEGERS, parts[0].shape))
    return site.group(Scaled(size, ("zeros",) if parts[1:] else ()), codes.shape, codes, *parts)
