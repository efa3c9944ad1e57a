"""The order in which a container stores its keys."""

import re
from itertools import pairwise

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_protocol import paths
from graftd_protocol.paths import Path

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")


def is_number(name: str) -> bool:
    return name.isascii() and name.isdecimal() and len(name) < 10


def numbered(name: str) -> tuple[str, int] | None:
    """The stem and the number of a name such as `3` or `layer_3`."""
    found = _NUMBERED.fullmatch(name)
    return (found[1], int(found[2])) if found else None


def peers(root: Node, path: Path) -> list[Path]:
    """The same module in each layer that has it, of the outermost stack around `path`."""
    depth = next((n for n, name in enumerate(path) if is_number(name)), None)
    if depth is None:
        return [path]
    names = tree.get(root, path[:depth]).children
    places = ((*path[:depth], name, *path[depth + 1 :]) for name in names)
    return [place for place in places if tree.find(root, place)]


def is_stack(directory: Node | None, stem: str) -> bool:
    """Whether the names with this stem lie together and count up, unlike conv1, bn1, conv2."""
    names = [numbered(name) for name in stored_names(directory)] if directory else []
    own = [(place, found[1]) for place, found in enumerate(names) if found and found[0] == stem]
    return len(own) > 1 and all(b[0] == a[0] + 1 and b[1] > a[1] for a, b in pairwise(own))


def reordered(root: Node, home: Path, order: list[Path]) -> Node:
    """Store the entries of the container at `home` in `order`, which lists each one's path."""
    ranks = {relative: rank for rank, relative in enumerate(order)}

    def ranked(relative: Path, node: Node) -> Node:
        children = node.children
        if children and not (relative and isinstance(node.value, Container)):
            children = {name: ranked((*relative, name), child) for name, child in children.items()}
        return replace(node, children=children, rank=ranks.get(relative, node.rank))

    draft = Draft(root)
    draft.assign(home, ranked((), tree.get(root, home)))
    return draft.finish()


class SortEntries(Change, frozen=True, tag="SortEntries"):
    """Store some of a directory's entries in this order among themselves."""

    directory: Path
    names: tuple[str, ...]

    def apply(self, root: Node) -> Node:
        home, holder = tree.owner(root, (*self.directory, ""))
        prefix = self.directory[len(home) :]
        old = [relative for relative, _ in tree.entries(holder)]
        blocks: dict[str, list[Path]] = {}
        for relative in old:
            if relative[: len(prefix)] == prefix and relative[len(prefix) :]:
                blocks.setdefault(relative[len(prefix)], []).append(relative)
        named = [name for name in self.names if name in blocks]
        wanted, members = iter(named), set(named)
        order = [next(wanted) if name in members else name for name in blocks]
        if order == list(blocks):
            return root
        moved = {relative for block in blocks.values() for relative in block}
        new = [relative for relative in old if relative not in moved]
        start = old.index(next(iter(blocks.values()))[0])
        new[start:start] = [relative for name in order for relative in blocks[name]]
        return reordered(root, home, new)

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return [f"store the entries of {paths.spell(self.directory)} in the order that they had"]


def stored_names(directory: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(relative[0] for relative, _ in tree.entries(directory)))


class SortLayers(Change, frozen=True, tag="SortLayers"):
    """Store a directory's numbered layers together, in the order of their numbers."""

    stack: Path
    stem: str = ""  # what the names have before their numbers

    def apply(self, root: Node) -> Node:
        home, holder = tree.owner(root, (*self.stack, ""))
        prefix, old = self.stack[len(home) :], [relative for relative, _ in tree.entries(holder)]
        depth = len(prefix)
        numbers = {
            relative: found[1]
            for relative in old
            if relative[:depth] == prefix and relative[depth:]
            if (found := numbered(relative[depth])) and found[0] == self.stem
        }
        new = [relative for relative in old if relative not in numbers]
        if numbers:
            start = old.index(next(iter(numbers)))
            new[start:start] = sorted(numbers, key=numbers.__getitem__)
        return root if old == new else reordered(root, home, new)

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return [f"store the layers of {paths.spell(self.stack)} in the order of their numbers"]
