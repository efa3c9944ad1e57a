"""A model's IR version, as the hidden entry `/__metadata__/ir_version` that `set` edits."""

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import Scalar
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.graph.model import METADATA, Fields
from graftd_daemon.graph.view import graph_of
from graftd_protocol.errors import UsageError

_NAME = "ir_version"
_FIRST, _LAST = 3, 99  # earlier versions have no operator sets
# From the list of versions in onnx.proto.
_DTYPES_SINCE = {
    "bfloat16": 4,
    "float8_e4m3fn": 9,
    "float8_e4m3fnuz": 9,
    "float8_e5m2": 9,
    "float8_e5m2fnuz": 9,
    "uint4": 10,
    "int4": 10,
    "float4_e2m1fn": 11,
    "float8_e8m0fnu": 12,
    "uint2": 13,
    "int2": 13,
}
_FIELDS_SINCE = {
    wire.block(20): ("training information", 7),
    wire.block(25): ("local functions", 8),
    wire.block(26): ("device configurations", 11),
}


def attach(root: Node, version: int) -> Node:
    if METADATA in root.children:  # a node of the graph has that name
        return root
    entry = from_python({_NAME: version})
    hidden = Node(entry.value, entry.children, -1, ANNOTATION)
    return Node(root.value, {**root.children, METADATA: hidden}, root.rank, root.slot)


def of(root: Node) -> int | None:
    node = tree.find(root, (METADATA, _NAME))
    value = node.value.value if node and isinstance(node.value, Scalar) else None
    return value if type(value) is int else None


def check(before: Node, after: Node, model: Fields, opset: int) -> None:
    """Refuse an edit of the entry, unless it sets a version that can describe the model."""
    old, new = before.children.get(METADATA), after.children.get(METADATA)
    if old is new or old is None or not old.slot.hidden:
        return
    version = of(after)
    if new is None or list(new.children) != [_NAME] or not new.slot.hidden:
        raise UsageError(f"an ONNX model's /{METADATA} holds only {_NAME}, which `set` changes")
    if version == of(before):
        return
    if version is None or not _FIRST <= version <= _LAST:
        raise UsageError(f"an IR version is a whole number from {_FIRST} to {_LAST}")
    graph = graph_of(after)
    needs = [_FIELDS_SINCE[tag] for tag, _ in model if tag in _FIELDS_SINCE]
    needs += [
        (f"{signal.dtype} at {vertex}", _DTYPES_SINCE[signal.dtype])
        for vertex in graph.vertices
        for signal in graph.signals(vertex)
        if signal.dtype in _DTYPES_SINCE
    ]
    what, since = max(needs, key=lambda need: need[1], default=("", _FIRST))
    if version < since:
        raise UsageError(f"the model has {what}, which needs IR version {since} or later")
    progress.notice(f"the operations stay at opset {opset}, which the runtime must know too")
