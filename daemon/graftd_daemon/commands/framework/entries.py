"""A node as listings describe it."""

from typing import Literal

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Record
from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.graph.model import operation_of
from graftd_daemon.models import quantized
from graftd_protocol import paths
from graftd_protocol.paths import Path

_PREVIEW = 120


class Quantized(Record, kw_only=True):
    """The weight that an entry is, or holds the codes of. `bits` counts its scales too."""

    path: str
    scheme: str
    shape: list[int] | None
    bits: float | None


class Entry(Record, kw_only=True, omit_defaults=True):
    """A tensor may also be a directory, of the longer keys that start with its own.

    `op` is set on the nodes of a graph, which `node` describes. `value` is the name of the
    node's output by which `find` matched it. `figure` is what `--sort` ranked it by.
    """

    name: str
    path: str
    kind: Literal["directory", "tensor", "value"]
    directory: bool
    type: str | None = None
    op: str | None = None
    children: int | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    parameters: int | None = None
    bytes: int | None = None
    device: str | None = None
    requires_grad: bool = False
    resident: str | None = None
    quantized: Quantized | None = None
    preview: str | None = None
    note: str | None = None
    value: str | None = None
    figure: int | float | None = None
    hidden: bool = False
    changed: bool = False


def totals(node: Node) -> tuple[int, int]:
    """The elements and bytes of all tensors at or below a node, ties counted each time."""
    parameters = nbytes = 0
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node.value, Tensor | Encoded):
            parameters, nbytes = parameters + node.value.count, nbytes + node.value.nbytes
        if node.children:
            pending += [child for child in node.children.values() if not child.slot.hidden]
    return parameters, nbytes


def describe(call: Call, path: Path, node: Node, sizes: bool = False, raw: bool = False) -> Entry:
    value = node.value
    entry = Entry(
        name=paths.printable(path[-1]) if path else "",
        path=paths.spell(path),
        kind="value" if node.is_leaf else "directory",
        directory=node.is_directory,
        hidden=node.slot.hidden,
    )
    if isinstance(value, Tensor | Encoded):
        entry.kind, entry.dtype, entry.shape = (
            "tensor",
            paths.printable(value.dtype),
            list(value.shape),
        )
        entry.parameters, entry.bytes = value.count, value.nbytes
        entry.device = paths.printable(value.device)
        entry.requires_grad = value.traits.requires_grad
        entry.type = value.encoding if isinstance(value, Encoded) else None
        copy = call.session.residency.copy_of(value.parts[0].storage.data) if value.parts else None
        entry.resident = copy.block.device if copy else None
        group = quantized.group_at(call.root, path) if sizes else None
        if group and path in (group.path, group.stored[0]):
            entry.quantized = Quantized(
                path=paths.spell(group.path),
                scheme=paths.printable(group.scheme),
                shape=None if group.problem else list(group.tensor.shape),
                bits=group.stored_bits,
            )
    elif value is not None:
        entry.type = paths.printable(value.type_label())
        is_flat = isinstance(value, Container) and value.is_sequence and len(node.children) <= 16
        if node.is_leaf or (is_flat and all(child.is_leaf for child in node.children.values())):
            entry.preview = paths.printable(brief(node, _PREVIEW))
    if operation := operation_of(value):
        entry.op = paths.printable(operation.op)
    if note := getattr(value, "note", None):
        entry.note = paths.printable(note() or "") or None
    elif sizes and "state" in path[:-1]:
        entry.note = call.slot_notes.get(path) or call.slot_notes.get(path[:-1])
    if node.is_directory:
        few = len(node.children) <= 64  # counting the visible ones of a huge directory is not free
        entry.children = (
            sum(not c.slot.hidden for c in node.children.values()) if few else len(node.children)
        )
        if sizes and entry.kind == "directory":
            entry.parameters, entry.bytes = totals(node)
            weights = None if raw else tree.find(quantized.logical(call.root), path)
            if weights is not None and weights is not node and weights.is_directory:
                entry.parameters = totals(weights)[0]
    if call.history.state.unsaved:
        saved = tree.find(call.history.saved.root, path)
        entry.changed = (
            saved is None or saved.value is not value or saved.children is not node.children
        )
    return entry
