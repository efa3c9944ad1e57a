"""What a path means to a command that goes by values: a quantized weight is one decoded tensor."""

from typing import Annotated

from graftd_daemon.commands.framework.declare import Flag
from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.models import quantized
from graftd_daemon.models.quantized.guard import warn_of_undecoded
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError
from graftd_protocol.paths import Path

Raw = Annotated[bool, Flag("--raw", "take quantized weights as stored: codes and scales apart")]


def located(root: Node, text: str, raw: bool = False) -> list[Located]:
    """Select nodes. The path of a weight's codes means the weight, and a scale's is itself."""
    if raw:
        return select.select_parts(root, text)
    logical = quantized.logical(root)
    try:
        found = select.select_parts(logical, text)
    except NotFoundError:
        if logical is root:
            raise
        found, (plain, _) = [], select.split_index(text)
        for at, _node in select.select(root, plain):
            group = quantized.group_at(root, at)
            is_codes = group is not None and group.stored[0] == at
            home, path = (logical, group.path) if group and is_codes else (root, at)
            found += select.select_parts(home, paths.spell(path) + text[len(plain) :])
    warn_of_undecoded(root, [at for at, _ in found])
    return found


def one(root: Node, text: str, raw: bool = False) -> Located:
    return select.only(located(root, text, raw), text)


def tensors(root: Node, text: str, raw: bool = False) -> list[tuple[Path, AnyTensor]]:
    """Every tensor at or below what a pattern names."""
    matches = select.outermost(located(root, text, raw))
    return [found for at, node in matches for found in tree.tensors(node, at)]
