"""Tell the whole tensors of a damaged checkpoint from the lost ones, and leave those out."""

from typing import NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Put
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import checksummed
from graftd_daemon.core.tensor.elements import stream_tensor
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.build import sequence
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Scalar
from graftd_daemon.health import attachments
from graftd_daemon.health.values import conditions_of, damage_in, stored_data, undecodable
from graftd_protocol.errors import FormatError
from graftd_protocol.paths import Path


class Triage(NamedTuple):
    lost: dict[Path, str]
    kept: int
    unverified: int  # kept without a checksum to vouch for them


def _survives(tensor: object, context: ReadContext) -> bool:
    """Whether a view's own bytes can be read, though the end of its flat buffer is lost."""
    if not isinstance(tensor, Tensor) or checksummed(tensor.storage.data):
        return False
    try:
        for _ in stream_tensor(tensor, "it", context):
            pass
    except FormatError:
        return False
    return True


def triage(root: Node, context: ReadContext) -> Triage:
    nodes = list(tree.walk(root, hidden=True))
    attached = [inner for located in nodes for inner in attachments.below(*located)]
    conditions, lost = conditions_of(nodes + attached, context), {}
    kept = unverified = 0

    def damage_of(node: Node) -> str | None:
        damage = damage_in(node, conditions)
        return damage if damage and not _survives(node.value, context) else None

    for path, node in nodes:
        if damage := damage_of(node) or undecodable(node, context):
            lost[path] = damage
        elif isinstance(node.value, Tensor | Encoded):
            kept += 1
            is_vouched = all(conditions[data].checksums for data in stored_data(node))
            unverified += bool(node.value.nbytes) and not is_vouched
            for _, inner in attachments.below(path, node):
                if damage := damage_of(inner):
                    lost[*path, attachments.NAME] = damage
    return Triage(lost, kept, unverified)


def has_whole_tensor(root: Node, context: ReadContext) -> bool:
    """Whether a salvage would keep anything. It reads the smallest first, and stops at one."""
    waiting = sorted((t for _, t in tree.tensors(root, hidden=True)), key=lambda t: t.nbytes)
    count = 1
    while waiting:
        batch, waiting, count = waiting[:count], waiting[count:], 2 * count
        if triage(sequence(Container("list", 0), map(Node, batch)), context).kept:
            return True
    return False


def without(root: Node, lost: list[Path]) -> Node:
    """Remove the lost tensors. Outside a dict, None takes their place so that nothing shifts."""

    def is_in_dict(path: Path) -> bool:
        holder = tree.owner(root, path)[1].value
        return isinstance(holder, Container) and holder.kind == "dict"

    gone = {path for path in lost if is_in_dict(path) or tree.find(root, path) is None}
    if blanks := tuple((path, Node(Scalar(None))) for path in lost if path not in gone):
        progress.warn("in lists and objects, None stands in the place of what was lost")
        root = Put(blanks).apply(root)
    return (
        _pruned(root, (), gone, {path[:n] for path in gone for n in range(len(path) + 1)}) or root
    )


def _pruned(node: Node, path: Path, gone: set[Path], affected: set[Path]) -> Node | None:
    """Drop a lost tensor from its dict, and keep any longer keys that start with its own."""
    if path not in affected:
        return node
    pruned = ((n, _pruned(child, (*path, n), gone, affected)) for n, child in node.children.items())
    children = {name: child for name, child in pruned if child is not None}
    value = None if path in gone else node.value
    if isinstance(value, Tensor | Encoded) and (*path, attachments.NAME) in gone:
        value = replace(value, traits=replace(value.traits, subclass=None, attributes=None))
    return replace(node, value=value, children=children) if value or children else None
