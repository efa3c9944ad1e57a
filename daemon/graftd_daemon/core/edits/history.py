"""Undo, redo and the log. Immutable, so a batch is simply a history that nobody else sees yet."""

import time
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from graftd_daemon.core.edits.change import Change, Move, Restore
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tree.node import Node
from graftd_protocol.errors import ConflictError, Error
from graftd_protocol.paths import Path

Item = TypeVar("Item")


class Stack(Struct, Generic[Item], frozen=True, eq=False):
    """A stack that shares its tail with earlier versions of itself."""

    top: Item
    rest: "Stack[Item] | None"


def newest_first(stack: Stack[Item] | None, until: Stack[Item] | None = None) -> Iterator[Item]:
    while stack is not None and stack is not until:
        yield stack.top
        stack = stack.rest


class Record(Stored, frozen=True, tag="Record"):
    """One line of the log, and the unit of the journal."""

    revision: int
    action: str  # edit, undo, redo, revert, save or reload
    author: str
    command: str
    time: float
    changes: tuple[Change, ...] = ()
    returns_to: int | None = None  # for undo and redo, the revision that first had this state
    script: tuple[str, ...] = ()  # the lines that make the edit again, if `command` does not


class State(Struct, frozen=True, eq=False):
    root: Node
    revision: int
    saved_root: Node  # the tree of the file as it was then, which `unsaved` starts from
    unsaved: Stack[Record] | None = None
    unsaved_count: int = 0


class Step(NamedTuple):
    """An edit, and the state on its other side."""

    record: Record
    state: State


class History(Struct, frozen=True, eq=False):
    state: State
    saved: State
    revision: int = 0
    done: Stack[Step] | None = None
    undone: Stack[Step] | None = None
    log: Stack[Record] | None = None

    @staticmethod
    def starting_at(root: Node, revision: int = 0) -> "History":
        state = State(root, revision, root)
        return History(state, state, revision)

    @property
    def root(self) -> Node:
        return self.state.root

    @property
    def unsaved(self) -> list[Record]:
        return list(newest_first(self.state.unsaved))[::-1]

    @property
    def in_effect(self) -> list[Record]:
        """The edits that lead to this state, saved or not, without those that were taken back."""
        records: dict[Record, None] = {}
        for step in list(newest_first(self.done))[::-1]:
            if step.record.action == "revert":
                for record in newest_first(step.state.unsaved):
                    records.pop(record, None)
            elif step.record.action != "save":
                records[step.record] = None
        return list(records)

    def since(self, earlier: "History") -> list[Record]:
        return list(newest_first(self.log, earlier.log))[::-1]

    def record(self, action: str, author: str, command: str, *changes: Change) -> Record:
        return Record(self.revision + 1, action, author, command, time.time(), changes)

    def logged(self, record: Record, state: State) -> "History":
        return replace(self, state=state, revision=record.revision, log=Stack(record, self.log))

    def _after(self, record: Record, root: Node) -> State:
        unsaved = Stack(record, self.state.unsaved)
        return State(root, record.revision, self.saved.root, unsaved, self.state.unsaved_count + 1)

    def stepped(self, record: Record, state: State) -> "History":
        """Go to a state by a step that can be undone."""
        done = Stack(Step(record, self.state), self.done)
        return replace(self.logged(record, state), done=done, undone=None)

    def edited(self, record: Record, root: Node) -> "History":
        return self.stepped(record, self._after(record, root))

    def reverted(self, author: str, command: str = "revert") -> "History":
        return self.stepped(self.record("revert", author, command), self.saved)

    def saved_as(
        self, root: Node, author: str, command: str, action: str = "save", lossy: bool = False
    ) -> "History":
        """Record that the file now holds `root`. Undo still reaches the states before it.

        A save that left values out is itself a step, so that undo brings them back.
        """
        record = self.record(action, author, command)
        state = State(root, record.revision, root)
        return replace((self.stepped if lossy else self.logged)(record, state), saved=state)

    def next_step(self, action: str) -> Step | None:
        stack = self.done if action == "undo" else self.undone
        return None if stack is None else stack.top

    def travelled(self, action: str, author: str, force: bool = False) -> "History":
        """Undo or redo one step."""
        step = self.next_step(action)
        if step is None:
            raise Error(f"there is nothing to {action}")
        if step.record.author != author and not force:
            raise ConflictError(
                f"the step to {action}, `{step.record.command}`, was made by "
                f"{step.record.author}; use `{action} -f` to {action} it anyway"
            )
        record = self.record(action, author, f"{action}: {step.record.command}")
        if step.state.saved_root is self.saved.root:
            return self.crossed(replace(record, returns_to=step.state.revision), step.state)
        record = replace(record, changes=(Restore(step.state.root),))
        return self.crossed(record, self._after(record, step.state.root))

    def crossed(self, record: Record, state: State) -> "History":
        """Move the top step to the other stack."""
        source, target = self.done, self.undone
        if record.action == "redo":
            source, target = target, source
        assert source is not None
        target = Stack(Step(source.top.record, self.state), target)
        source = source.rest
        done, undone = (source, target) if record.action == "undo" else (target, source)
        return replace(self.logged(record, state), done=done, undone=undone)


def moves(records: list[Record], backwards: bool = False) -> list[list[tuple[Path, Path]]]:
    """The groups of simultaneous moves in these records, for directories to follow."""
    groups = [
        list(change.pairs)
        for record in records
        for change in record.changes
        if isinstance(change, Move)
    ]
    return [[(new, old) for old, new in group] for group in groups[::-1]] if backwards else groups
