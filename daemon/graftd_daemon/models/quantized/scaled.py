"""Recognises codes under the weight's own name with scales beside them, as float8 is stored."""

from graftd_daemon.core import dtypes
from graftd_daemon.encodings.float4 import PAIRS
from graftd_daemon.encodings.scaled import Scaled
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.settings import FLOAT8_METHODS, WIDE_FLOATS
from graftd_daemon.models.quantized.site import Site, block_setting

SCALES = (*dtypes.FLOATS, "uint8")
_OTHER_NAMES = ("scale_weight", "qscale_weight", "scale")  # ComfyUI's, Mistral's, DeepSeek's


def _modelopt_nvfp4(site: Site, scale: str) -> Group:
    site.claim("nvfp4", 4, site.stem, scale, f"{scale}_2")
    if site.settings.method != "modelopt":
        raise site.unknown("and only a config tells ModelOpt's layout from ComfyUI's")
    codes = site.matrix(site.stem, ["uint8"])
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    scales, block = site.part(scale, ["float8_e4m3fn"]), site.block(scale, shape, [(1, 16)])
    factor = site.part(f"{scale}_2", WIDE_FLOATS, (), (1,), shape[:-2])
    return site.group(Scaled(block, ("factor",), float4=True), shape, codes, scales, factor)


def recognise(site: Site) -> Group | None:
    stem, method = site.stem, site.settings.method
    names = [f"{stem}_scale_inv", f"{stem}_scale", *(_OTHER_NAMES if stem == "weight" else ())]
    scale, codes = next(filter(site.find, names), names[0]), site.find(stem)
    is_float8 = codes is not None and codes.dtype in dtypes.FLOAT8
    is_bytes = codes is not None and codes.dtype in ("int8", "uint8", PAIRS)
    if site.find(f"{stem}_scale_2") or (method == "modelopt" and codes and codes.dtype == "uint8"):
        return _modelopt_nvfp4(site, names[1])
    if method == "fp8" and is_bytes and site.find(scale):  # DeepSeek-V4's experts
        site.claim("mxfp4", 4, stem, scale)
        pairs = site.matrix(stem, ["int8", PAIRS])
        shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
        encoding = Scaled(site.block(scale, shape, [(1, 32)]), float4=True)
        return site.group(encoding, shape, pairs, site.part(scale, SCALES))
    is_expected = is_float8 and method in FLOAT8_METHODS
    if not (site.find(names[0]) or is_expected or (is_float8 and site.find(scale))):
        return None
    site.claim("fp8", 8, stem, scale)
    if is_bytes:
        site.claim(f"{scale} beside bytes", None)
        raise site.unknown()
    codes, scales = site.part(stem, dtypes.FLOAT8), site.part(scale, SCALES)
    declared = block_setting(site.settings.config.get("weight_block_size"))
    if not method and scales.dtype not in WIDE_FLOATS:
        site.claim("mxfp8", 8)
        raise site.unknown("and only a config tells the order of its scales")
    if not codes.shape:
        raise site.misshapen(stem, "a matrix")
    block = site.block(scale, codes.shape, declared)
    return site.group(Scaled(block), codes.shape, codes, scales)
