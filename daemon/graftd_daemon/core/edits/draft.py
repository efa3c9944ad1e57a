"""A tree under edit. Only the nodes that are touched are copied, each of them once."""

import re

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import key_name
from graftd_daemon.core.tree.children import updated
from graftd_daemon.core.tree.node import ITEM, NO_CHILDREN, Node, Slot
from graftd_daemon.core.values import Container, Scalar, Value, new_dict
from graftd_protocol import paths
from graftd_protocol.errors import Error, ExistsError, NotFoundError, UsageError
from graftd_protocol.paths import Path

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_VIRTUAL = Node(None)


class _Branch:
    """A node and the pending changes to its children."""

    __slots__ = ("changed", "node")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.changed: dict[str, _Branch | None] = {}

    def child(self, name: str) -> "_Branch | None":
        if name in self.changed:
            return self.changed[name]
        node = self.node.children.get(name)
        if node is None:
            return None
        branch = self.changed[name] = _Branch(node)
        return branch

    def freeze(self, path: Path) -> Node | None:
        node = self.node
        if self.changed:
            changes: dict[str, Node | None] = {}
            for name, branch in self.changed.items():
                changes[name] = branch.freeze((*path, name)) if branch else None
            node = Node(node.value, updated(node.children, changes), node.rank, node.slot)
            if type(node.value) is Container:
                node = _settled(path, self.node, node, node.value)
        return node if node.value is not None or node.children else None


class Draft:
    """A tree being edited. Paths keep their meaning, since only `finish` renumbers lists."""

    def __init__(self, root: Node) -> None:
        self._root = _Branch(root)

    def finish(self) -> Node:
        root = self._root.freeze(())
        assert root is not None
        return root

    def _branch(self, path: Path) -> _Branch:
        branch = self._root
        for name in path:
            child = branch.changed.get(name) or branch.child(name)
            if child is None:
                raise NotFoundError(f"{paths.spell(path)} does not exist")
            branch = child
        return branch

    def detach(self, path: Path) -> Node:
        """Take a node out, with all that is below it."""
        if not path:
            raise UsageError("the root cannot be moved or removed; name its entries, as in /*")
        node = self._branch(path).freeze(path)
        self._branch(path[:-1]).changed[path[-1]] = None
        return node or _VIRTUAL

    def detach_value(self, path: Path) -> Node:
        """Take one entry out, and leave the longer keys that start with its key."""
        parent = self._branch(path[:-1])
        if path and path[-1] not in parent.changed:
            untouched = parent.node.children.get(path[-1])
            if untouched and not untouched.children:
                parent.changed[path[-1]] = None
                return untouched
        branch = self._branch(path)
        node = branch.node
        if isinstance(node.value, Container) or not node.children:
            return self.detach(path)
        branch.node = Node(None, node.children)
        return replace(node, children=NO_CHILDREN)

    def assign(self, path: Path, new: Node) -> None:
        """Give an entry another value. It keeps its key and its place."""
        branch = self._branch(path)
        old = branch.node
        if isinstance(old.value, Container | None) or isinstance(new.value, Container):
            if path and old.value is None:
                self.attach(path, new, overwrite=True)
                return
            if old.children and not isinstance(old.value, Container):
                raise UsageError(f"{paths.spell(path)} has keys below it, so it must stay a leaf")
            branch.node, branch.changed = replace(old, value=new.value, children=new.children), {}
        else:
            branch.node = replace(old, value=new.value)

    def attach(
        self,
        path: Path,
        node: Node,
        overwrite: bool = False,
        came_from: Path | None = None,
        joins: bool = False,
    ) -> None:
        """Put a node at `path`, making its parents.

        `came_from` is the container that held it: an entry that stays there keeps its place.
        With `joins`, a leaf may arrive where there are only longer keys: `w` beside `w/Adam`.
        """
        if not path:
            raise UsageError("the root cannot be replaced")
        parent, holder, depth = self._parents(path)
        container = holder.node.value
        assert isinstance(container, Container)
        name, direct = path[-1], parent is holder
        existing = parent.child(name)
        old = existing.freeze(path) if existing else None
        if container.separator is None and not isinstance(node.value, Container) and node.children:
            node = _as_dict(path, node)
        if came_from != path[:depth]:
            node = _reranked(node)
        slot = _slot(path, node, holder.node, direct)
        if slot is not node.slot:
            node = replace(node, slot=slot)
        if _has_joined_name(name, node, container.separator) or (slot.key and "~" in name):
            holder.node = replace(holder.node, value=replace(container, irregular=True))
        if joins and old and old.value is None and not isinstance(node.value, Container | None):
            node = replace(node, children=old.children)
        elif old is not None:
            node = _replacing(path, old, node, overwrite, came_from == path[:depth])
        parent.changed[name] = _Branch(node)

    def _parents(self, path: Path) -> tuple[_Branch, _Branch, int]:
        """The parent of `path`, the container that will hold its key, and that one's depth."""
        parent = holder = self._root
        depth = 0
        for level, name in enumerate(path, 1):
            if parent is holder:
                value = holder.node.value
                if not isinstance(value, Container) or (
                    not value.is_directory and name not in parent.node.children
                ):
                    raise UsageError(f"{paths.spell(path[:depth])} is not a directory")
                container = value
            elif container.separator is None:
                raise UsageError(f"{paths.spell(path[: level - 1])} is not a directory")
            if level == len(path):
                break
            child = parent.changed.get(name) or parent.child(name)
            if child is None:
                made = _VIRTUAL
                if container.separator is None:
                    made = Node(new_dict(None if container.kind == "dict" else "."), {}, fresh())
                    made = replace(made, slot=_slot(path[:level], made, holder.node, True))
                child = parent.changed[name] = _Branch(made)
            parent = child
            if type(child.node.value) is Container:
                holder, depth = parent, level
        return parent, holder, depth


def _replacing(path: Path, old: Node, new: Node, overwrite: bool, keeps_rank: bool) -> Node:
    plain = not isinstance(old.value, Container) and not isinstance(new.value, Container)
    if not overwrite:
        raise ExistsError(f"{paths.spell(path)} already exists; add -f to replace it")
    if plain and old.value is not None and not new.children:
        new = replace(new, children=old.children)  # replacing `kernel` spares `kernel/Adam`
    if old.value is None or new.value is None:
        return new
    return replace(new, rank=new.rank if keeps_rank else old.rank, slot=old.slot)


def _as_dict(path: Path, node: Node) -> Node:
    """Turn a virtual directory into a dict, for a container whose keys cannot be dotted."""
    if node.value is not None:
        raise UsageError(f"{paths.spell(path)} cannot be both a value and a directory there")
    return Node(replace(new_dict(), irregular=True), node.children, fresh())


def _reranked(node: Node) -> Node:
    """Rank a node's entries after all others, keeping their order among themselves."""
    if isinstance(node.value, Container) or not node.children:
        return replace(node, rank=fresh())
    own = [((), node)] if node.value is not None else []
    ordered = sorted([*own, *tree.entries(node)], key=lambda entry: entry[1].rank)
    return with_ranks(node, {relative: fresh() for relative, _ in ordered})


def with_ranks(node: Node, ranks: dict[Path, int], relative: Path = ()) -> Node:
    """Copy a node and the longer keys below it, with these ranks by relative path."""
    if not isinstance(node.value, Container):
        below = {n: with_ranks(child, ranks, (*relative, n)) for n, child in node.children.items()}
        node = replace(node, children=below or NO_CHILDREN)
    return replace(node, rank=ranks.get(relative, 0))


def _has_joined_name(name: str, node: Node, separator: str | None) -> bool:
    if separator is None:
        return False
    if separator in name:
        return True
    if not node.children or isinstance(node.value, Container):
        return False
    return any(separator in below for below in node.children)


def _slot(path: Path, node: Node, holder: Node, direct: bool) -> Slot:
    container, name, old = holder.value, path[-1], node.slot
    assert isinstance(container, Container)
    if container.is_sequence:
        if not name.isascii() or not name.isdecimal():
            raise UsageError(
                f"{paths.spell(path[:-1])} is a {container.kind}, "
                f"so its entries are numbered and cannot be called {paths.escape(name)}"
            )
        return ITEM
    if container.kind == "module":
        return _module_slot(path, node.value, old)
    if container.kind == "object":
        return old if old.role in ("attribute", "slot") and not old.key else Slot("attribute")
    if not direct or node.value is None:
        return Slot(python2=True) if old.python2 else ITEM
    if old.key is not None and key_name(old.key) in (name, name.rpartition("~")[0]):
        return Slot(key=old.key)
    if _INTEGER.fullmatch(name) and (_has_integer_key(node) or _keyed_by_integers(holder)):
        return Slot(key=Node(Scalar(int(name))))
    if old.hidden and old.role in ("attribute", "annotation") and name.startswith("_"):
        return old
    return Slot(python2=True) if old.python2 else ITEM


def _module_slot(path: Path, value: Value | None, old: Slot) -> Slot:
    if "." in path[-1]:
        raise UsageError(f"{paths.spell(path)}: a name in a pickled module cannot contain a dot")
    if old.role in ("_parameters", "_buffers", "_modules", "attribute"):
        return old
    if isinstance(value, Tensor | Encoded):
        return Slot("_parameters" if value.traits.parameter else "_buffers")
    if isinstance(value, Container) and value.kind == "module":
        return Slot("_modules")
    if isinstance(value, Container) and value.kind == "dict":
        raise UsageError(
            f"{paths.spell(path)} would be a new submodule, which needs its class; "
            "`export` the module as a state dict, and edit that"
        )
    return Slot("attribute", hidden=True)


def _has_integer_key(node: Node) -> bool:
    key = node.slot.key
    return key is not None and isinstance(key.value, Scalar) and type(key.value.value) is int


def _keyed_by_integers(holder: Node) -> bool:
    visible = (child for child in holder.children.values() if not child.slot.hidden)
    first = next(visible, None)
    return first is not None and _has_integer_key(first) and all(map(_has_integer_key, visible))


def _settled(path: Path, before: Node, node: Node, container: Container) -> Node:
    """Renumber a sequence, and refuse what the container could not hold."""
    if container.is_sequence:
        parts = {name: child for name, child in node.children.items() if child.slot.role}
        names = sorted((name for name in node.children if name not in parts), key=int)
        if container.fixed_length and len(node.children) != len(before.children):
            raise UsageError(
                f"{paths.spell(path)} is a {container.type_label()}, whose fields are fixed; "
                "`set` a field to None instead"
            )
        items = {str(i): replace(node.children[name], rank=i) for i, name in enumerate(names)}
        return replace(node, children=items | parts)
    if container.irregular:
        seen: dict[object, Path] = {}
        for relative, child in tree.entries(node):
            key = child.slot.role, keys.key_of(relative, child, node)
            try:
                other = seen.setdefault(key, relative)
            except TypeError:
                continue
            if other != relative:
                first, second = paths.spell(path + other), paths.spell(path + relative)
                raise Error(f"{first} and {second} would have the same key; choose another name")
    return node
