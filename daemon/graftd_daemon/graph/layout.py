"""Where a graph's operations lie in the tree."""

from collections.abc import Iterable, Mapping

from graftd_daemon.core.limits import MAX_KEY_SEGMENTS
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree.children import differing, updated
from graftd_daemon.core.tree.node import ITEM, NO_CHILDREN, Node, Slot
from graftd_daemon.core.values import Container, Scalar, Value
from graftd_daemon.graph.model import METADATA, Dialect, Operation, operation_of
from graftd_protocol.paths import Path

_NOTHING = Node(None)


def _slot(path: Path, value: Value | None, separator: str) -> Slot:
    """The slot of a value. A tensor's key is its name in the file, whatever its path spells."""
    operation = operation_of(value)
    if operation is None or operation is value or separator.join(path) == operation.label:
        return ITEM
    return Slot(key=Node(Scalar(operation.label)))


def plant(dialect: Dialect, entries: Iterable[tuple[str, Value]]) -> Node:
    """The tree of values with these labels. One whose path is taken gets a suffix."""
    separator = dialect.separator
    top: dict[str, Node] = {}
    scopes: dict[str, dict[str, Node]] = {"": top}

    def scope(prefix: str) -> dict[str, Node]:
        above, _, name = prefix.rpartition("/")
        siblings = scopes[above] if above in scopes else scope(above)
        below = scopes[prefix] = {}
        old = siblings.get(name)
        siblings[name] = Node(old.value, below, old.rank, old.slot) if old else Node(None, below)
        return below

    for rank, (label, value) in enumerate(entries):
        key = label.replace(separator, "/")
        if "//" in key or key[:1] in "/" or key[-1] == "/" or len(key) > 2 * MAX_KEY_SEGMENTS:
            pieces = [piece for piece in key.split("/") if piece] or ["(empty)"]
            rest = ["_".join(pieces[MAX_KEY_SEGMENTS:])] if pieces[MAX_KEY_SEGMENTS:] else []
            key = "/".join(pieces[:MAX_KEY_SEGMENTS] + rest)
        prefix, _, name = key.rpartition("/")
        siblings = scopes[prefix] if prefix in scopes else scope(prefix)
        while name in siblings and siblings[name].value is not None:
            name, key = f"{name}~{rank}", f"{key}~{rank}"
        slot = ITEM
        if type(value) is not Operation and key.replace("/", separator) != label:
            slot = Slot(key=Node(Scalar(label)))
        siblings[name] = Node(value, scopes.get(key, NO_CHILDREN), rank, slot)
    return Node(Container("dict", fresh(), separator, recipe=dialect), top)


def with_values(root: Node, values: Mapping[Path, Value | None]) -> Node:
    """Set, add or remove entries, and leave the longer names below them as they are."""
    assert isinstance(root.value, Container)
    separator = root.value.separator or "/"

    def rebuilt(node: Node, path: Path, below: list[Path]) -> Node | None:
        groups: dict[str, list[Path]] = {}
        for deeper in below:
            if len(deeper) > len(path):
                groups.setdefault(deeper[len(path)], []).append(deeper)
        changes = {
            name: rebuilt(node.children.get(name) or Node(None), (*path, name), group)
            for name, group in groups.items()
        }
        children = updated(node.children, changes) if changes else node.children
        if path not in values:
            new = Node(node.value, children, node.rank, node.slot)
        else:
            rank = fresh() if node.value is None else node.rank
            new = Node(values[path], children, rank, _slot(path, values[path], separator))
        return new if new.value is not None or children else None

    return rebuilt(root, (), list(values)) or root


def differences(before: Node, after: Node) -> tuple[dict[Path, Value], dict[Path, Value]]:
    """The values that left their paths and those that arrived. Shared subtrees are skipped."""
    gone: dict[Path, Value] = {}
    arrived: dict[Path, Value] = {}
    pending: list[tuple[Path, Node, Node]] = [((), before, after)]
    for path, old, new in pending:
        if path == (METADATA,) and old.slot.hidden:
            continue
        if path and old.value is not new.value:
            gone.update({} if old.value is None else {path: old.value})
            arrived.update({} if new.value is None else {path: new.value})
        for name in differing(old.children, new.children):
            pair = old.children.get(name, _NOTHING), new.children.get(name, _NOTHING)
            pending.append(((*path, name), *pair))
    return gone, arrived
