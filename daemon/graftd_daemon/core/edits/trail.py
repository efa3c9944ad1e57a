"""What one command did to each tensor: where it went, and what was made from it."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change, Copy, Move, Remove, tensor_at
from graftd_daemon.core.edits.reshape import Shaping
from graftd_daemon.core.edits.split_concat import Batch, Regroup
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_protocol.paths import Path


class Heir(NamedTuple):
    """Where a tensor went. `by` rearranged it, and with `batch` it is that batch's `piece`."""

    path: Path
    by: Shaping | Regroup | None = None
    batch: Batch | None = None
    piece: int = 0


Step = Callable[[Heir], list[Heir]]


def _prefixes(path: Path) -> list[Path]:
    return [path[:depth] for depth in range(len(path), 0, -1)]


def _removal(change: Remove) -> Step:
    targets = set(change.targets)
    return lambda heir: [heir] if targets.isdisjoint(_prefixes(heir.path)) else []


def _transfer(root: Node, change: Move | Copy) -> Step:
    routes: dict[Path, list[Path]] = {}
    for source, target in change.pairs:
        routes.setdefault(source, []).append(target)
    covered = {target for _, target in change.pairs} if change.overwrite else set()
    is_shallow = isinstance(change, Move) and change.values_only

    def step(heir: Heir) -> list[Heir]:
        path = heir.path
        stays = [heir] if covered.isdisjoint(_prefixes(path)) else []
        for source in filter(routes.__contains__, _prefixes(path)):
            if (
                source == path
                or not is_shallow
                or isinstance(tree.get(root, source).value, Container)
            ):
                arrivals = [heir._replace(path=new + path[len(source) :]) for new in routes[source]]
                return arrivals if isinstance(change, Move) else stays + arrivals
        return stays

    return step


def _shaping(root: Node, change: Shaping) -> Step:
    ties = {tensor_at(root, path).tie for path in change.targets}

    def step(heir: Heir) -> list[Heir]:
        node = tree.find(root, heir.path)
        is_hit = node and isinstance(node.value, Tensor | Encoded) and node.value.tie in ties
        return [heir._replace(by=change) if is_hit else heir]

    return step


def _regrouping(change: Regroup) -> Step:
    batches = {source: batch for batch in change.batches for source in batch[0]}

    def step(heir: Heir) -> list[Heir]:
        batch = batches.get(heir.path)
        if batch is None:
            return [heir]
        pieces = [Heir(path, change, batch, number) for number, path in enumerate(batch[1])]
        return [heir, *pieces] if change.keep else pieces

    return step


class Trail:
    def __init__(self, before: Node, saved: Node) -> None:
        self.before = before
        self.saved = saved  # the tree of the file
        self.applied: list[tuple[Node, Change]] = []  # each with the tree that it was made on
        self.held_back: set[Path] = set()  # copies of the weights that must not follow
        self.followers: list[tuple[Path, Path]] = []  # each model with a copy that has followed

    @property
    def changes(self) -> list[Change]:
        return [change for _, change in self.applied]

    @property
    def touched(self) -> list[Path]:
        return [path for change in self.changes for path in change.touched()]

    @cached_property
    def _steps(self) -> list[Step]:
        steps = []
        for root, change in self.applied:
            if isinstance(change, Remove):
                steps.append(_removal(change))
            elif isinstance(change, Move | Copy):
                steps.append(_transfer(root, change))
            elif isinstance(change, Shaping):
                steps.append(_shaping(root, change))
            elif isinstance(change, Regroup):
                steps.append(_regrouping(change))
        return steps

    def heirs(self, path: Path) -> list[Heir]:
        """What became of a node: itself first, if it is still there, and then its copies."""
        heirs = [Heir(path)]
        for step in self._steps:
            heirs = [new for heir in heirs for new in step(heir)]
        return heirs

    def reshaped(self, root: Node) -> list[tuple[Path, AnyTensor, AnyTensor]]:
        """The old and the new tensor of each path that has another shape in `root`."""
        if all(isinstance(change, Remove | Move) for change in self.changes):
            return []
        found = []
        pending: list[tuple[Path, Node, Node]] = [((), self.before, root)]
        for path, old, new in pending:
            was, now = old.value, new.value
            if was and isinstance(was, AnyTensor) and isinstance(now, AnyTensor):
                found += [(path, was, now)] if was.shape != now.shape else []
            for name, child in new.children.items():
                if (former := old.children.get(name, child)) is not child:
                    pending.append(((*path, name), former, child))
        return found

    def new_path(self, path: Path) -> Path | None:
        return next((heir.path for heir in self.heirs(path)), None)
