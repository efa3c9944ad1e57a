"""What the commands that merge another checkpoint into this one have in common."""

import re
from typing import Annotated

from graftd_daemon.commands.framework.declare import Flag
from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.models import anatomy
from graftd_protocol.paths import Path

Scope = Annotated[str, Flag("--path", "merge into this part of the checkpoint", "PATH", "path")]
Keyed = dict[str, tuple[Path, AnyTensor]]

# What a trainer saves beside the model. It may be a tensor, and is no weight.
_FIGURE = re.compile(r"(?<![a-z])(loss|acc|accuracy|ppl|score|metric|epoch|step|lr)(?![a-z])")


def keyed(path: Path, node: Node) -> Keyed:
    """The tensors by dotted key, without the state that belongs to one run."""
    skipped = [at for at, part in anatomy.parts_of(node) if anatomy.is_bookkeeping(at, part)]
    is_nested = any(is_kind(part, "dict", "module") for at, part in anatomy.parts_of(node) if at)
    return {
        ".".join(at): (path + at, tensor)
        for at, tensor in tree.tensors(node)
        if not (len(at) == 1 and tensor.count == 1 and is_nested and _FIGURE.search(at[0]))
        if not any(at[: len(part)] == part for part in skipped) and not anatomy.optimizer_at(at)
    }


def is_real(tensor: AnyTensor) -> bool:
    return tensor.dtype in dtypes.FLOATS or tensor.dtype in ("complex64", "complex128")
