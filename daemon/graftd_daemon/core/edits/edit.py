"""One edit in the making: a command's changes, and those that follow from them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change, Copy, Move, Put, Remove
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


class Remark(Change, frozen=True, tag="Remark"):
    """A change that does nothing but keep a fact about its edit in the history and journal."""

    def apply(self, root: Node) -> Node:
        return root

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return []


def _refuse_arguments(root: Node, change: Change) -> None:
    """Refuse a change inside a value such as a torch.Size or an enum, which is set whole."""
    for path in change.touched():
        home, holder = tree.owner(root, path)
        if path and type(holder.value) is Container and holder.value.kind == "call":
            raise UsageError(
                f"{paths.spell(home)} is a {holder.value.type_label()}, which is one value; "
                "`set` it as a whole"
            )


class Rules(NamedTuple):
    """What follows an edit. Their changes become part of the same undo step."""

    # Each sees every change, with the trees before and after it, and keeps the file valid.
    per_change: Sequence[Callable[[Node, Node, Change], Iterable[Change]]]
    # Each runs once, on all that the command did, and keeps the model usable.
    per_command: Sequence[Callable[[Trail, Node, Callable[[Change], Node]], None]]
    # These run before those, and their changes count as the command's own.
    extensions: Sequence[Callable[[Trail, Node, Callable[[Change], Node]], None]] = ()


class Edit:
    def __init__(self, root: Node, saved: Node, rules: Rules) -> None:
        self._rules = rules
        self.root = root
        self.changes: list[Change] = []
        self.trail = Trail(root, saved)  # the command's own changes

    def apply(self, change: Change) -> None:
        before = self.root
        if isinstance(change, Put | Move | Remove | Copy):
            _refuse_arguments(before, change)
        self._add(change)
        self.trail.applied.append((before, change))
        for rule in self._rules.per_change:
            for follower in list(rule(before, self.root, change)):
                self._add(follower)

    def follow(self) -> None:
        """Once the command is done, bring along what refers to the tensors that it changed."""
        for rule in self._rules.extensions if self.trail.applied else ():
            rule(self.trail, self.root, self._extend)
        for rule in self._rules.per_command if self.trail.applied else ():
            rule(self.trail, self.root, self._add)

    def remark(self, remark: Remark) -> None:
        self.changes.append(remark)

    def _extend(self, change: Change) -> Node:
        self.apply(change)
        return self.root

    def _add(self, change: Change) -> Node:
        self.root = change.apply(self.root)
        self.changes.append(change)
        return self.root
