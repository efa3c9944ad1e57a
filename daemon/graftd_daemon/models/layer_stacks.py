"""What an edit did to a stack of numbered layers."""

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


def layers(root: Node, stack: Path) -> list[int]:
    node = tree.find(root, stack)
    return sorted(int(name) for name in node.children if is_number(name)) if node else []


def touched(trail: Trail) -> list[Path]:
    stacks: dict[Path, None] = {}
    for path in trail.touched:
        depths = (n for n in range(1, len(path)) if path[n - 1] in anatomy.STACKS)
        if (depth := next((n for n in depths if is_number(path[n])), None)) is not None:
            stacks[path[:depth]] = None
    return list(stacks)


def _origins(trail: Trail, stack: Path) -> dict[int, int]:
    """The old number of each layer that has come from one of this stack, as a whole."""
    origins = {}
    for number in layers(trail.before, stack):
        layer = (*stack, str(number))
        found = tree.tensors(tree.find(trail.before, layer) or Node(None), layer)
        places = [{h.path[: len(layer)] for h in trail.heirs(path)} for path, _ in found]
        for place in set.intersection(*filter(None, places)) if any(places) else ():
            if place[:-1] == stack and is_number(place[-1]):
                origins[int(place[-1])] = number
    return origins


def _by_contents(root: Node, stack: Path) -> dict[int, frozenset[int]]:
    """Each layer's tensors, which keep their identities wherever they are moved."""
    nodes = {n: tree.find(root, (*stack, str(n))) or Node(None) for n in layers(root, stack)}
    return {n: frozenset(t.identity for _, t in tree.tensors(node)) for n, node in nodes.items()}


class Restack:
    """A stack whose layers an edit has removed, added or reordered."""

    def __init__(self, trail: Trail, root: Node, stack: Path) -> None:
        self._trail, self._root, self._stack = trail, root, stack
        self._old, self._new = layers(trail.before, stack), layers(root, stack)
        self._origins = _origins(trail, stack)

    @property
    def has_changed(self) -> bool:
        is_reordered = any(was != now for now, was in self._origins.items())
        return bool(self._old and self._new) and (self._old != self._new or is_reordered)

    @property
    def old_count(self) -> int:
        return self._old[-1] + 1

    @property
    def count(self) -> int:
        return self._new[-1] + 1

    @property
    def sources(self) -> list[int]:
        """For each place, the old layer that it is, or else the nearest."""
        return [self._origins.get(n, min(n, self.old_count - 1)) for n in range(self.count)]

    def notice_gaps(self) -> None:
        if gaps := [str(number) for number in range(self.count) if number not in self._new]:
            progress.warn(
                f"{paths.spell(self._stack)} now lacks {listed(gaps)}, so the model will not load "
                "as it is; `rm --renumber` closes the gaps that it makes"
            )

    def rearranged(self, name: str, items: list[object], saved: object) -> list[object]:
        """A list with an item for each layer. `saved` is that list in the file.

        A layer that was moved aside, as in a swap, comes back with the item that it had there.
        """
        result = [items[source] for source in self.sources]
        if unknown := [number for number in self._new if number not in self._origins]:
            now = _by_contents(self._root, self._stack)
            was = {held: n for n, held in _by_contents(self._trail.saved, self._stack).items()}
            known = dict(enumerate(saved)) if isinstance(saved, list) else {}
            found = {n: known[was[now[n]]] for n in unknown if was.get(now[n]) in known}
            result = [found.get(number, item) for number, item in enumerate(result)]
            new = [str(number) for number in unknown if number not in found]
            if new and any(item != items[0] for item in items):
                progress.warn(f"check {name}: layer {listed(new)} is new to it")
        return result
