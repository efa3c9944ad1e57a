"""For formats in which what lies below a tensor belongs to it: its slots, or its attributes."""

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change, Move, tensor_at
from graftd_daemon.core.edits.reshape import Resize, Shaping
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container


def left_behind(before: Node, after: Node, change: Change) -> Move | None:
    """The move that brings a tensor's dependants along, after a rename of only the tensor."""
    if not isinstance(change, Move) or not change.values_only:
        return None
    moved, pairs = dict(change.pairs), {}
    for source, target in sorted(change.pairs, key=lambda pair: len(pair[0])):
        node = tree.get(before, source)
        if node.value is None or isinstance(node.value, Container):
            continue
        for relative, child in tree.entries(node):
            old = source + relative
            now = tree.find(after, old)
            if old not in moved and now is not None and now.value is child.value:
                pairs[old] = target + relative
    return Move(tuple(pairs.items()), values_only=True) if pairs else None


def reshaped_alike(before: Node, change: Change) -> Shaping | None:
    """The same change of shape for the slots that had their variable's shape."""
    if not isinstance(change, Shaping):
        return None
    named = set(change.targets)
    slots = dict.fromkeys(
        at
        for path in change.targets
        for at, slot in tree.tensors(tree.get(before, path), path)
        if at not in named and slot.shape == tensor_at(before, path).shape
    )
    change = replace(change, init="zeros") if isinstance(change, Resize) else change
    return replace(change, targets=tuple(slots)) if slots else None
