"""Which entries of a directory are signs of a quantized weight, and which scheme it then has."""

import re

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.encodings.float4 import PAIRS
from graftd_daemon.models.quantized import (
    bitsandbytes,
    compressed_tensors,
    gptq_awq,
    mxfp4,
    scaled,
    torchao,
)
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.settings import Settings
from graftd_daemon.models.quantized.site import Site, UndecodableError
from graftd_protocol.errors import FormatError

_RECOGNISERS = (bitsandbytes, torchao, gptq_awq, mxfp4, compressed_tensors, scaled)
_CODES = frozenset((*dtypes.FLOAT8, *dtypes.INTEGERS, PAIRS)) - {"int64", "uint64"}

# Keys that give away a scheme which graftd cannot decode. The first is stored as codes.
_FOREIGN = {
    ("W_q",): "hqq",
    ("codes", "codebooks"): "aqlm",
    ("trellis",): "exl3",
    ("q_weight", "q_scale"): "exl2",
    ("Qidxs",): "quip",
    ("B", "s"): "marlin",
    ("qweight", "wscales"): "svdquant",
    ("weight/_data",): "quanto",
    ("weight/_data/_data",): "quanto",
    ("weight", "scales"): "mlx",
    ("weight", "pre_quant_scale"): "modelopt awq",
    ("bitmask", "compressed"): "compressed-tensors bitmask",
    ("weight_packed", "meta"): "compressed-tensors marlin-24",
}
_SIGNS = frozenset(
    ("weight", "qweight", "qzeros", "SCB", "weight_format", *(names[0] for names in _FOREIGN))
)
_SUFFIXES = ("_scale_inv", "_scale", "_packed", "_blocks", "_scales", "_qdata")
_STEM = re.compile(rf"_?(.+?)(?:{'|'.join(_SUFFIXES)})")


def stem_of(name: str, node: Node, settings: Settings) -> str | None:
    """The name of the weight that an entry may be a part of. This runs for every node."""
    value = node.value
    if node.children:
        if bitsandbytes.has_state(node.children) or (name == "weight" and "_data" in node.children):
            return name
        if value is not None and torchao.pickled_class(node):
            return name
    if type(value) is not Tensor:
        return None
    if name.endswith(_SUFFIXES):
        match = _STEM.fullmatch(name)
        return match[1] if match else None
    if value.dtype not in _CODES:
        return "weight" if name == "SCB" else None
    if name in _SIGNS:
        return "weight"
    if settings.method and len(value.shape) > 1 and name != "bias":
        return name if value.dtype in dtypes.FLOAT8 else "weight" if settings.is_unknown else None
    return None


def _has_codes(site: Site, name: str) -> bool:
    tensor = site.find(name)
    return tensor is not None and tensor.dtype in _CODES


def _foreign_scheme(site: Site) -> str | None:
    if site.stem == "weight":
        for names, scheme in _FOREIGN.items():
            if _has_codes(site, names[0]) and all(map(site.find, names)):
                return site.settings.method if site.settings.is_unknown else scheme
    if not site.settings.is_unknown:
        return None
    own = (name for name in site.node.children if site.stem == "weight" or site.stem in name)
    return site.settings.method if any(_has_codes(site, name) for name in own) else None


def _unnamed_scheme(site: Site) -> str | None:
    """For codes that no recogniser took, but that a config or scales show to be codes."""
    packed = ["qweight", "weight_packed"] if site.stem == "weight" else []
    for name in (*packed, site.stem):
        tensor = site.find(name)
        if tensor and tensor.dtype in _CODES and len(tensor.shape) > 1:
            others = [n for n in site.node.children if n.startswith(name) or name == "weight"]
            if name in packed or site.settings.method or any("scale" in n for n in others):
                return site.settings.method or f"scaled {tensor.dtype}"
    return None


def recognise(site: Site) -> Group | None:
    try:
        scheme = _foreign_scheme(site)
        for module in () if scheme else _RECOGNISERS:
            group: Group | None = module.recognise(site)
            if group:
                return group
        if scheme := scheme or _unnamed_scheme(site):
            site.claim_all(scheme)
            raise site.unknown("in a form that graftd does not know")
    except UndecodableError as error:
        return site.failed(error)
    except FormatError as error:  # from reading a part that describes the others
        return site.failed(UndecodableError(str(error), site.path(site.stem)))
    return None
