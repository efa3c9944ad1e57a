"""What a path means to a command that goes by values: a quantized weight is one decoded tensor."""

from contextlib import suppress
from typing import Annotated

from graftd_daemon.commands.framework.declare import Flag
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.models import quantized
from graftd_daemon.models.quantized.dequantize import Dequantize, conv1d_weights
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


def comparable(root: Node, text: str, raw: bool = False) -> Located:
    """One node, with each quantized weight laid out as the plain model has it."""
    at, node = one(root, text, raw)
    turned = [] if raw else conv1d_weights(root, quantized.groups_under(root, at))
    if turned:
        progress.notice("Conv1D weights are stored transposed, and are compared as decoded")
        targets = tuple((path, "float32") for path in turned)
        node = one(Dequantize(targets, tuple(turned)).apply(root), paths.spell(at))[1]
    return at, node


def stored(root: Node, text: str) -> list[Located]:
    """Select stored nodes. A weight that is stored under another name stands for its codes."""
    groups, found = quantized.groups(root), dict[Path, Node]()
    if groups:
        with suppress(NotFoundError):
            for at, _ in select.select(quantized.logical(root), text):
                path = (*at[:-1], groups[at].names[0]) if at in groups else at
                found[path] = tree.get(root, path)
    try:
        return list((dict(select.select(root, text)) | found).items())
    except NotFoundError:
        if not found:
            raise
    return list(found.items())


def stored_destination(root: Node, source: str, destination: str) -> str:
    """Where the codes go if `a/weight` goes to `b/weight`: loaders know them by name."""
    at = paths.parse(source)
    group = None if tree.find(root, at) else quantized.group_at(root, at)
    target = select.destination(root, destination)
    if group is None or target[-1:] != group.path[-1:]:
        return destination
    return paths.spell((*target[:-1], group.names[0]))


def tensors(root: Node, text: str, raw: bool = False) -> list[tuple[Path, AnyTensor]]:
    """Every tensor at or below what a pattern names."""
    matches = select.outermost(located(root, text, raw))
    return [found for at, node in matches for found in tree.tensors(node, at)]
