"""What an edit did to a stack of numbered layers."""

from functools import cached_property

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Rewrite
from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.edits.reshape import Slice
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy, routers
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
    """Map each layer that came whole from this stack to the number that it had."""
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
    """Map each layer to its tensors' identities, which they keep wherever they are moved."""
    nodes = {n: tree.find(root, (*stack, str(n))) or Node(None) for n in layers(root, stack)}
    return {n: frozenset(t.identity for _, t in tree.tensors(node)) for n, node in nodes.items()}


class Restack:
    """A stack whose layers an edit has removed, added or reordered."""

    def __init__(self, trail: Trail, root: Node, stack: Path) -> None:
        self._trail, self._root, self.stack = trail, root, stack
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
        """The old number of the layer in each place. A new layer counts as the nearest old one."""
        return [self._origins.get(n, min(n, self.old_count - 1)) for n in range(self.count)]

    @property
    def gaps(self) -> list[int]:
        return sorted(set(range(self.count)) - set(self._new))

    def notice_gaps(self) -> None:
        if gaps := list(map(str, self.gaps)):
            progress.warn(
                f"{paths.spell(self.stack)} now lacks {listed(gaps)}, so the model will not load "
                "as it is; `rm --renumber` closes the gaps that it makes"
            )

    @property
    def strangers(self) -> list[int]:
        """The layers that did not come from this stack in this edit."""
        return [number for number in self._new if number not in self._origins]

    @cached_property
    def saved_numbers(self) -> dict[int, int]:
        """The number in the saved file of each layer that is there, such as one moved aside."""
        was = {held: n for n, held in _by_contents(self._trail.saved, self.stack).items()}
        before = _by_contents(self._trail.before, self.stack)
        now = _by_contents(self._root, self.stack)
        now |= {number: before[origin] for number, origin in self._origins.items()}
        return {number: was[held] for number, held in now.items() if held in was}

    def places_of(self, old: int) -> list[int]:
        """List where a layer and its copies are now. A number that had no layer stays."""
        if old not in self._old:
            return [] if old in self._origins else [old]
        return sorted(now for now, was in self._origins.items() if was == old)

    def rearranged(self, name: str, items: list[object], saved: object) -> list[object]:
        """Rearrange a list that has an item for each layer. `saved` is that list in the file."""
        result = [items[source] for source in self.sources]
        known, new = dict(enumerate(saved)) if isinstance(saved, list) else {}, []
        for number in self.strangers:
            if (was := self.saved_numbers.get(number, -1)) in known:
                result[number] = known[was]
            else:
                new.append(str(number))
        if new and any(item != items[0] for item in items):
            progress.warn(f"check {name}: layer {listed(new)} is new to it")
        return result


def restacked(trail: Trail, root: Node) -> list[Restack]:
    """Find the outermost numbered directories whose entries an edit removed, added or reordered."""
    moved = (
        p for change in trail.changes if not isinstance(change, Rewrite) for p in change.touched()
    )
    stacks = {path[:n] for path in moved for n in range(1, len(path)) if is_number(path[n])}
    found: list[Restack] = []
    is_routed = any(isinstance(change, Slice) for change in trail.changes)
    for stack in sorted(stacks):
        top = trail.before.children.get(stack[0])
        is_inner = any(stack[: len(outer.stack)] == outer.stack for outer in found)
        if top is None or top.slot.hidden or is_inner:
            continue
        if is_routed and routers.count_of(root, stack):
            continue  # experts, which have no settings of their own
        saved = layers(trail.saved, stack)
        if stack[-1] not in anatomy.STACKS and saved != list(range(len(saved))):
            continue  # a Sequential, some of whose steps have no weights
        if (change := Restack(trail, root, stack)).has_changed:
            found.append(change)
    return found


def stacks_named(root: Node, name: str) -> list[Path]:
    """Find the stacks that have this last name, such as a text and a vision tower's `layers`."""
    found = {
        path[: n + 1]
        for path, _ in tree.tensors(root)
        for n in range(len(path) - 1)
        if path[n] == name and is_number(path[n + 1])
    }
    return sorted(found)
