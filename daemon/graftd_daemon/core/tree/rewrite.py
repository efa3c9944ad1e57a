"""Rebuild a tree with other tensors, or with new identities throughout."""

from collections.abc import Callable

from msgspec.structs import replace

from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.children import updated
from graftd_daemon.core.tree.node import NO_CHILDREN, Node
from graftd_daemon.core.values import Container, Reference
from graftd_protocol.paths import Path

TensorMap = Callable[[AnyTensor, Path | None], AnyTensor]


def map_tensors(node: Node, function: TensorMap, path: Path | None = ()) -> Node:
    """Apply a function to every tensor. Hidden ones, and those used as keys, have no path.

    Nodes with nothing new below them are returned as they are.
    """
    value, slot = node.value, node.slot
    if value is not None and isinstance(value, AnyTensor):
        value = function(value, path)
    if slot.key is not None and (key := map_tensors(slot.key, function, None)) is not slot.key:
        slot = replace(slot, key=key)
    changes: dict[str, Node | None] = {}
    for name, child in node.children.items():
        below = None if path is None or child.slot.hidden else (*path, name)
        if (new := map_tensors(child, function, below)) is not child:
            changes[name] = new
    if not changes and value is node.value and slot is node.slot:
        return node
    return Node(
        value, updated(node.children, changes) if changes else node.children, node.rank, slot
    )


class Renewer:
    """Makes copies that share among themselves as the originals do, and nothing with them."""

    def __init__(self) -> None:
        self._identities: dict[int, int] = {}

    def _new(self, identity: int) -> int:
        return self._identities.setdefault(identity, fresh())

    def _tensor(self, tensor: Tensor) -> Tensor:
        storage = replace(tensor.storage, identity=self._new(tensor.storage.identity))
        return replace(tensor, identity=self._new(tensor.identity), storage=storage)

    def copy(self, node: Node) -> Node:
        value, slot = node.value, node.slot
        if isinstance(value, Tensor):
            value = self._tensor(value)
        elif isinstance(value, Encoded):
            parts = tuple(map(self._tensor, value.parts))
            value = replace(value, identity=self._new(value.identity), parts=parts)
        elif isinstance(value, Container):
            value = replace(value, identity=self._new(value.identity))
        elif isinstance(value, Reference):
            value = Reference(self._identities.get(value.identity, value.identity))
        if slot.key is not None:
            slot = replace(slot, key=self.copy(slot.key))
        children = {name: self.copy(child) for name, child in node.children.items()}
        return Node(value, children or NO_CHILDREN, node.rank, slot)
