"""The tree of a checkpoint.

A container's keys are stored already split, as directories:

    {"conv1.weight": w, "conv1.bias": b}        root      value: Container
                                                `- conv1  value: None (virtual)
                                                   |- weight  value: w, rank 0
                                                   `- bias    value: b, rank 1

Ranks keep the order of the container's keys, and `entries` joins the keys again. An edit copies
only the nodes above what it touches, so old roots stay valid and cost almost nothing.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType

from graftd_daemon.core import progress
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.values import Container, Value
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError
from graftd_protocol.paths import Path


class Slot(Stored, frozen=True, tag="Slot"):
    """How an entry sits in its container."""

    role: str = ""  # empty for an item; otherwise which part of an object it is
    hidden: bool = False  # listed by `ls -a`, and skipped by wildcards
    key: "Node | None" = None  # the key, where it is not the string that the path spells
    python2: bool = False


ITEM = Slot()
ANNOTATION = Slot("annotation", hidden=True)  # a format's own extras, such as `__metadata__`
NO_CHILDREN: Mapping[str, "Node"] = MappingProxyType({})


class Node(Stored, frozen=True, tag="Node"):
    """A node. Its children are a container's entries, or else keys that extend its own."""

    value: Value | None
    children: Mapping[str, "Node"] = NO_CHILDREN
    rank: int = 0
    slot: Slot = ITEM

    @property
    def is_directory(self) -> bool:
        if isinstance(self.value, Container):
            return self.value.is_directory
        if self.value is None or not self.children:
            return self.value is None
        return not all(child.slot.hidden for child in self.children.values())

    @property
    def is_leaf(self) -> bool:
        """Whether it has a value to show. A tensor with dotted keys below it is both."""
        if isinstance(self.value, Container):
            return not self.value.is_directory
        return self.value is not None


Located = tuple[Path, Node]


def is_kind(node: Node | None, *kinds: str) -> bool:
    return node is not None and isinstance(node.value, Container) and node.value.kind in kinds


def find(root: Node, path: Path) -> Node | None:
    node = root
    for name in path:
        child = node.children.get(name)
        if child is None:
            return None
        node = child
    return node


def get(root: Node, path: Path) -> Node:
    node = find(root, path)
    if node is None:
        raise NotFoundError(f"{paths.spell(path)} does not exist")
    return node


def owner(root: Node, path: Path) -> Located:
    """The nearest container above `path`, which need not exist: the one that holds its key."""
    holder = node = root
    depth = 0
    for level, name in enumerate(path[:-1], 1):
        child = node.children.get(name)
        if child is None:
            break
        node = child
        if type(child.value) is Container:
            holder, depth = child, level
    return path[:depth], holder


def entries(node: Node) -> list[Located]:
    """The entries of a container or virtual directory in stored order, with relative paths."""
    found: list[Located] = []
    pending: list[Located] = [((), node)]
    for prefix, directory in pending:
        for name, child in directory.children.items():
            path = (*prefix, name)
            if child.value is not None:
                found.append((path, child))
            if child.children and type(child.value) is not Container:
                pending.append((path, child))
    found.sort(key=lambda entry: entry[1].rank)
    return found


def walk(node: Node, path: Path = (), hidden: bool = False) -> Iterator[Located]:
    """This node and every node below it that has a value, parents first, in stored order."""
    task = progress.current()
    if node.value is not None:
        yield path, node
    stack = [(path, iter(entries(node)))]
    while stack:
        prefix, remaining = stack[-1]
        for relative, child in remaining:
            if hidden or not child.slot.hidden:
                yield prefix + relative, child
                if child.children and type(child.value) is Container:
                    task.advance()
                    stack.append((prefix + relative, iter(entries(child))))
                    break
        else:
            stack.pop()


def tensors(node: Node, path: Path = (), hidden: bool = False) -> list[tuple[Path, AnyTensor]]:
    return [
        (found, child.value)
        for found, child in walk(node, path, hidden)
        if isinstance(child.value, AnyTensor)
    ]


_NUMBER = re.compile(r"([0-9]{1,100})")


def natural(name: str) -> list[str | int]:
    """A sort key under which layer2 comes before layer10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(_NUMBER.split(name))]


def listing(node: Node, hidden: bool = False) -> list[str]:
    """The names of a node's children in natural order. The list may be shared: do not change it."""
    return (_cached_listing if len(node.children) > 1000 else _listing)(node, hidden)


def _listing(node: Node, hidden: bool) -> list[str]:
    names = [name for name, child in node.children.items() if hidden or not child.slot.hidden]
    return sorted(names, key=natural)


# Paging through a large directory must not sort it for every page.
_cached_listing = lru_cache(maxsize=4)(_listing)
forget_listings = _cached_listing.cache_clear
