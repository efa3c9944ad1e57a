"""One edit in the making: a command's changes, and those that follow from them."""

from graftd_daemon.core.changes import Change
from graftd_daemon.core.follow import DEPENDANTS, RULES
from graftd_daemon.core.follow.trail import Trail
from graftd_daemon.core.tree import Node
from graftd_protocol.paths import Path


class Remark(Change, frozen=True):
    """Changes nothing. It keeps a fact about its edit in the history and the journal."""

    def apply(self, root: Node) -> Node:
        return root

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return []


class Edit:
    def __init__(self, root: Node) -> None:
        self.root = root
        self.changes: list[Change] = []
        self.trail = Trail(root)  # the command's own changes

    def apply(self, change: Change) -> None:
        before = self.root
        self._add(change)
        self.trail.applied.append((before, change))
        for rule in RULES:
            for follower in list(rule(before, self.root, change)):
                self._add(follower)

    def follow(self) -> None:
        """Once the command is done, bring along what refers to the tensors that it changed."""
        for rule in DEPENDANTS if self.trail.applied else ():
            rule(self.trail, self.root, self._add)

    def remark(self, remark: Remark) -> None:
        self.changes.append(remark)

    def _add(self, change: Change) -> Node:
        self.root = change.apply(self.root)
        self.changes.append(change)
        return self.root
