"""Recognises gpt-oss's experts: `NAME_blocks` beside `NAME_scales`."""

from graftd_daemon.encodings.mxfp4 import Mxfp4Experts
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.site import Site


def recognise(site: Site) -> Group | None:
    names = f"{site.stem}_blocks", f"{site.stem}_scales"
    found = [tensor for name in names if (tensor := site.find(name)) and tensor.dtype == "uint8"]
    is_like = any(len(tensor.shape) == 4 and tensor.shape[-1] == 16 for tensor in found)
    if not (is_like or (found and site.settings.method == "mxfp4")):
        return None
    site.claim("mxfp4", 4, *names)
    blocks = site.part(names[0], ["uint8"])
    if len(blocks.shape) != 4 or blocks.shape[-1] != 16:
        raise site.misshapen(names[0], "[experts, outputs, blocks, 16]")
    experts, outputs, count, _ = blocks.shape
    scales = site.part(names[1], ["uint8"], blocks.shape[:-1])
    return site.group(Mxfp4Experts(), (experts, 32 * count, outputs), blocks, scales)
