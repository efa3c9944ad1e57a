"""Recognises GPTQ and AWQ, which share their names and differ in the axis that they pack."""

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.encodings.awq import Awq
from graftd_daemon.encodings.codes import unpacked
from graftd_daemon.encodings.gptq import Gptq
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.settings import WIDE_FLOATS, gptq_format
from graftd_daemon.models.quantized.site import Site, is_size

_NAMES = ("qweight", "scales", "qzeros", "g_idx")


def _group_size(site: Site, inputs: int, count: int) -> int:
    config = site.settings.config
    size = config.get("group_size")
    if size is None or config.get("dynamic"):  # which gives some modules sizes of their own
        if inputs % count == 0:
            return inputs // count
        size = size or 1 << (inputs // count).bit_length()
    size = size if is_size(size) else inputs
    if -(-inputs // size) != count:
        raise site.misshapen("scales", f"a row for each {size} of {inputs} inputs")
    return int(size)


def _stores_zeros_less_one(site: Site, zeros: Tensor, bits: int) -> bool:
    """Without a config, symmetric zero points tell: they are all the middle code, or one less."""
    import numpy as np

    if site.settings.method:
        return gptq_format(site.settings.config) == "gptq"
    raw = np.frombuffer(contents(zeros).read(0, 3072, ReadContext()), np.uint8)
    found, middle = set(unpacked(raw[None], bits, len(raw) * 8 // bits)[0]), 1 << bits - 1
    if found not in ({middle}, {middle - 1}):
        raise site.unknown("and only its config tells how its zero points are stored")
    return found == {middle - 1}


def _gptq(site: Site, codes: Tensor, scales: Tensor) -> Group:
    config, count, outputs = site.settings.config, scales.shape[0], codes.shape[1]
    site.part("scales", WIDE_FLOATS, (count, outputs))
    bits = config.get("bits")
    if bits is None or config.get("dynamic"):
        bits = site.matrix("qzeros", ["int32"]).shape[1] * 32 // outputs
    if type(bits) is not int or bits not in (2, 3, 4, 8):
        raise site.unknown(f"with {bits} bits, which graftd does not know")
    site.claim(f"gptq-int{bits}", bits)
    inputs = codes.shape[0] * 32 // bits
    size = _group_size(site, inputs, count)
    parts = [codes, scales, site.part("qzeros", ["int32"], (count, -(-outputs * bits // 32)))]
    if site.find("g_idx") or (config.get("desc_act") and count > 1):
        parts.append(site.part("g_idx", dtypes.INTEGERS, (inputs,)))
    encoding = Gptq(bits, size, _stores_zeros_less_one(site, parts[2], bits), len(parts) > 3)
    return site.group(encoding, (outputs, inputs), *parts)


def _awq(site: Site, codes: Tensor, scales: Tensor) -> Group:
    if (bits := site.settings.config.get("bits", 4)) != 4:
        raise site.unknown(f"with {bits} bits, which graftd does not know")
    site.claim("awq-int4", 4)
    (inputs, words), count = codes.shape, scales.shape[0]
    site.part("scales", WIDE_FLOATS, (count, 8 * words))
    encoding = Awq(_group_size(site, inputs, count))
    zeros = site.part("qzeros", ["int32"], (count, words))
    return site.group(encoding, (8 * words, inputs), codes, scales, zeros)


def recognise(site: Site) -> Group | None:
    if site.stem != "weight" or not (site.find("qweight") or site.find("qzeros")):
        return None
    method, codes, scales = site.settings.method, site.find("qweight"), site.find("scales")
    if method not in ("gptq", "awq"):
        if method or (codes and codes.dtype != "int32") or not site.find("qzeros"):
            return None
        is_awq = codes and scales and scales.shape[1:] == tuple(8 * n for n in codes.shape[1:])
        method = "awq" if is_awq else "gptq"
    site.claim(method, None, *_NAMES)
    codes = site.matrix("qweight", ["int32"], stacked=False)
    scales = site.matrix("scales", WIDE_FLOATS, stacked=False)
    return (_awq if method == "awq" else _gptq)(site, codes, scales)
