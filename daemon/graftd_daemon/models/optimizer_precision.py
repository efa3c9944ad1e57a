"""The tensors that a cast would ruin: parts of an optimizer's state, and quantized weights."""

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_daemon.models.quantized import guard
from graftd_protocol import paths
from graftd_protocol.paths import Path


def spared_from_cast(root: Node, matches: list[Path], found: list[Path], dtype: str) -> set[Path]:
    """The tensors to leave alone: steps, which bfloat16 cannot count past 256, and tiny moments."""
    spared, is_narrow = guard.spared_from_cast(root, found), dtype in ("float16", *dtypes.FLOAT8)
    parts = anatomy.parts_of(root)
    for at in (at for at, node in parts if anatomy.is_optimizer(node) or at[-1:] == ("opt_state",)):
        inside = [path for path in found if path[: len(at)] == at]
        is_named = all(match[: len(at)] == at for match in matches)
        if inside and not is_named and is_narrow:
            progress.notice(f"{paths.spell(at)} is left alone, since its moments would underflow")
            spared.update(inside)
        spared.update(path for path in inside if path[-1] == "step")
    # TensorFlow restores a slot only in its variable's dtype, so those cannot be spared.
    others = (anatomy.optimizer_at(path) for path in found if is_narrow and path not in spared)
    if at_risk := next(filter(None, others), None):
        progress.warn(f"the moments in {paths.spell(at_risk)} may underflow to zero in {dtype}")
    return spared
