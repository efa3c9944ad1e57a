"""The order in which a container stores its keys."""

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.changes import Change
from graftd_daemon.core.draft import Draft
from graftd_daemon.core.tree import Node
from graftd_daemon.core.values import Container
from graftd_protocol import paths
from graftd_protocol.paths import Path


def is_number(name: str) -> bool:
    return name.isascii() and name.isdecimal() and len(name) < 10


def reordered(root: Node, home: Path, order: list[Path]) -> Node:
    """`order` lists every entry of the container at `home`, by its path below that."""
    ranks = {relative: rank for rank, relative in enumerate(order)}

    def ranked(relative: Path, node: Node) -> Node:
        children = node.children
        if children and not (relative and isinstance(node.value, Container)):
            children = {name: ranked((*relative, name), child) for name, child in children.items()}
        return replace(node, children=children, rank=ranks.get(relative, node.rank))

    draft = Draft(root)
    draft.assign(home, ranked((), tree.get(root, home)))
    return draft.finish()


class SortEntries(Change, frozen=True):
    """Store some of a directory's entries in this order among themselves."""

    directory: Path
    names: tuple[str, ...]

    def apply(self, root: Node) -> Node:
        home, holder = tree.owner(root, (*self.directory, ""))
        prefix, old = (
            self.directory[len(home) :],
            [relative for relative, _ in tree.entries(holder)],
        )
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


class SortLayers(Change, frozen=True):
    """Store a directory's numbered layers together, in the order of their numbers."""

    stack: Path

    def _order(self, root: Node) -> tuple[Path, list[Path], list[Path]]:
        home, holder = tree.owner(root, (*self.stack, ""))
        prefix, old = self.stack[len(home) :], [relative for relative, _ in tree.entries(holder)]
        depth = len(prefix)
        numbers = {
            relative: int(relative[depth])
            for relative in old
            if relative[:depth] == prefix and relative[depth:] and is_number(relative[depth])
        }
        new = [relative for relative in old if relative not in numbers]
        if numbers:
            start = old.index(next(iter(numbers)))
            new[start:start] = sorted(numbers, key=numbers.__getitem__)
        return home, old, new

    def apply(self, root: Node) -> Node:
        home, old, new = self._order(root)
        return root if old == new else reordered(root, home, new)

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return [f"store the layers of {paths.spell(self.stack)} in the order of their numbers"]
