"""Commands that are made on a model and again on its copy, in either order.

A copy follows the model's structure, but a script may also edit both by hand. The history keeps a
remark on each edit that one side may still repeat, so that no edit is made twice.
"""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from graftd_daemon.commands.framework.declare import Command, Result
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.change import Change, Copy, Move, Remove
from graftd_daemon.core.edits.edit import Edit, Remark
from graftd_daemon.core.edits.graft import Graft
from graftd_daemon.core.edits.history import History, Record, newest_first
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import copy_rule, weight_copies
from graftd_daemon.models.rules import RULES
from graftd_daemon.models.weight_copies import TRAINED, bare, is_below_any, is_within
from graftd_protocol import paths
from graftd_protocol.errors import CancelledError, ConflictError, Error, UsageError
from graftd_protocol.paths import Path

_STRUCTURAL = {"mv", "cp", "rm", "rename", "resize", "slice", "transpose", "reshape"}
_STRUCTURAL |= {"split", "concat"}
_PERMISSIONS = ("force", "recursive")  # arguments that do not alter an edit

Handle = Callable[[Edit], Result]


class Repeatable(Remark, frozen=True, tag="Repeatable"):
    """An edit that named `made_on` and not `other`. Of the two, only a copy has followed."""

    made_on: Path
    other: Path
    wording: str
    has_followed: bool


class MadeOnBoth(Remark, frozen=True, tag="MadeOnBoth"):
    """The oldest edit of this wording has now been made on `other` too."""

    other: Path
    wording: str


class Unfollow(Change, frozen=True, tag="Unfollow"):
    """Put a copy back as it was before it followed its model."""

    home: Path
    node: Node

    def apply(self, root: Node) -> Node:
        node = self.node
        for depth in reversed(range(len(self.home))):
            parent = tree.get(root, self.home[:depth])
            node = replace(parent, children={**parent.children, self.home[depth]: node})
        return node

    def touched(self) -> list[Path]:
        return [self.home]

    def describe(self) -> list[str]:
        return [f"take back what followed into {paths.spell(self.home)}"]

    def check_replay(self, root: Node) -> None:
        raise ConflictError(f"it holds an earlier version of {paths.spell(self.home)}")


def _open_edits(history: History) -> dict[Repeatable, Record]:
    """The edits that have not been repeated, oldest first."""
    found: dict[Repeatable, Record] = {}
    copies = map(weight_copies.copies_in, (history.root, history.saved.root))
    for record in history.in_effect if any(c.pairs or c.unmatched for c in copies) else ():
        for change in record.changes:
            if isinstance(change, Repeatable):
                found[change] = record
            elif isinstance(change, MadeOnBoth):
                alike = (e for e in found if (e.other, e.wording) == (change.other, change.wording))
                if oldest := next(alike, None):
                    del found[oldest]
            elif found and isinstance(change, Move):
                found = {_moved(each, change): made for each, made in found.items()}
            elif found and isinstance(change, Remove | Copy | Graft):  # a side may be replaced
                places = set(map(bare, change.touched()))
                found = {e: made for e, made in found.items() if not is_below_any(e.other, places)}
    return found


def _moved(edit: Repeatable, move: Move) -> Repeatable:
    def place(home: Path) -> Path:
        places = (new + home[len(old) :] for old, new in move.pairs if is_within(home, old))
        return next(places, home)

    return replace(edit, made_on=place(edit.made_on), other=place(edit.other))


class Repeats:
    """Runs one edit's handler, in the light of the edits that it may repeat."""

    def __init__(self, history: History, command: Command, arguments: dict[str, Any]) -> None:
        self._history, self._name = history, command.name
        self._is_structural = command.name in _STRUCTURAL
        self._open = _open_edits(history) if command.follows else {}
        self._unsaved = set(history.unsaved if self._open else ())
        self._places: list[Path] = []
        self._options: list[object] = []
        for parameter in command.parameters if self._is_structural else ():
            value = arguments.get(parameter.name)
            if getattr(parameter.usage, "word", None) == "path":
                self._places += map(paths.parse, value if isinstance(value, list) else [str(value)])
            elif parameter.name not in _PERMISSIONS:
                self._options.append(value)
        self._repeated: dict[Path, Repeatable] = {}  # by the side that this command names
        for each in self._open:
            if self._names(each.other) and each.wording == self._wording(each.other):
                self._repeated.setdefault(each.other, each)

    def _names(self, home: Path) -> bool:
        return any(is_within(place, home) for place in self._places)

    def _wording(self, home: Path) -> str:
        """The command without what tells one side from the other."""
        places = [
            paths.spell(bare(at[len(home) :]))[1:] if is_within(at, home) else paths.spell(at)
            for at in self._places
        ]
        return ascii((self._name, places, self._options))

    def _new_edit(self, root: Node) -> Edit:
        return Edit(root, self._history.saved.root, RULES)

    def run(self, handle: Handle, follows: bool) -> tuple[Edit, Result | None]:
        """The whole edit, and the handler's result unless there was nothing to do."""
        edit = self._new_edit(self._history.root)
        for done in (each for each in self._repeated.values() if each.has_followed):
            self._refuse_if_edited_since(done)
            progress.warn(
                f"nothing was done: {paths.spell(done.other)} has had this edit, as a copy of "
                f"{paths.spell(done.made_on)}; to make it a second time, give the command again"
            )
            edit.remark(MadeOnBoth(done.other, done.wording))
            return edit, None
        unfollowed = self._run_unfollowed(handle) if follows and self._is_structural else None
        edit, result = unfollowed or (edit, handle(edit))
        if follows and self._is_structural:
            self._refuse_possible_repeat(edit)
        self._hold_back(edit)
        self._remark_leads(edit)
        if follows:
            edit.follow()
        for source, target in edit.trail.followers if self._is_structural else ():
            edit.remark(Repeatable(source, target, self._wording(source), True))
        return edit, result

    def _root_before(self, record: Record) -> Node:
        steps = newest_first(self._history.done)
        return next(step.state.root for step in steps if step.record is record)

    def _refuse_if_edited_since(self, done: Repeatable) -> None:
        """Refuse if values that the edit reached have been set since: the order would matter."""
        record, home, records = self._open[done], done.other, self._history.in_effect
        reached = _reached(record.changes, home)
        layout = weight_copies.layout(self._history.root, home)
        floats = [name for name, (_, tensor) in layout.items() if tensor.dtype in dtypes.FLOATS]
        for later in records[records.index(record) + 1 :]:
            rewrites = (c for c in later.changes if not isinstance(c, copy_rule.STRUCTURAL))
            edited = _reached(rewrites, home)
            if _overlap(edited, reached) and not all(is_below_any(name, edited) for name in floats):
                raise UsageError(
                    f"{paths.spell(home)} followed `{record.command}` at once, so "
                    f"`{later.command}` came after it there; undo both, and give the first "
                    "--no-follow"
                )

    def _refuse_possible_repeat(self, edit: Edit) -> None:
        """Refuse to restructure, in a copy alone, what has followed and cannot be taken back."""
        taken_back = {change.home for change in edit.changes if isinstance(change, Unfollow)}
        for each, record in self._open.items():
            home, model = each.other, each.made_on
            if not each.has_followed or home in taken_back:
                continue
            own = _restructured_alone(edit, home, model)
            if own and _overlap(own, self._reached_since(record, home)):
                raise UsageError(
                    f"{paths.spell(home)} has followed `{record.command}`, and this might make "
                    f"that edit twice; make it on {paths.spell(model)}, or add --no-follow to "
                    "edit the copy alone"
                )

    def _reached_since(self, record: Record, home: Path) -> set[Path]:
        """What an edit reached in a copy, and the names that later moves gave to it."""
        records, reached = self._history.in_effect, _reached(record.changes, home)
        for later in records[records.index(record) + 1 :]:
            moved = _reached((c for c in later.changes if isinstance(c, Move)), home)
            reached |= moved if _overlap(moved, reached) else set()
        return reached

    def _has_only_followed(self, home: Path, records: list[Record]) -> bool:
        """Whether nothing but these edits has changed a copy since the first of them."""
        after = self._history.root
        for record, state in newest_first(self._history.done):
            is_changed = tree.find(state.root, home) is not tree.find(after, home)
            if is_changed and (record not in records or len(record.script) > 1):
                return False
            if record is records[0]:
                return True
            after = state.root
        return False

    def _run_unfollowed(self, handle: Handle) -> tuple[Edit, Result] | None:
        """Make an edit of what has followed, worded in its own way, on the copy as it was."""
        root, waiting = self._history.root, dict[Path, list[Repeatable]]()
        for each, record in self._open.items():
            if each.has_followed and record in self._unsaved and tree.find(root, each.other):
                waiting.setdefault(each.other, []).append(each)
        for home, edits in waiting.items():
            model, records = edits[0].made_on, [self._open[each] for each in edits]
            if model and all(is_within(at, model) for at in self._places) and not self._names(home):
                continue
            if (earlier := tree.find(self._root_before(records[0]), home)) is None:
                continue  # it had another name then
            back = Unfollow(home, earlier)
            edit = self._new_edit(start := back.apply(root))
            notices = _Notices()
            result = _attempt(handle, edit)
            own = _restructured_alone(edit, home, model)
            followed = weight_copies.differences(start, root, home, model)
            if not (result and any(own & names.keys() for names in followed)):
                notices.restore()
                continue
            if model[-1:] == (TRAINED,) or not self._has_only_followed(home, records):
                raise UsageError(
                    f"{paths.spell(home)} already has the unsaved edits of {paths.spell(model)}, "
                    "since it follows them; add --no-follow to edit it as it is now"
                )
            progress.warn(
                f"{paths.spell(home)} is edited as it was before it followed {paths.spell(model)}, "
                "so make the model's other edits there too; --no-follow would keep them"
            )
            edit.changes[:0] = [back, *(MadeOnBoth(home, each.wording) for each in edits)]
            return edit, result
        return None

    def _hold_back(self, edit: Edit) -> None:
        """Keep a copy from following if it has been edited alone."""
        for each, record in self._open.items():
            if each.has_followed or each.made_on in edit.trail.held_back:
                continue
            copy = paths.spell(each.made_on)
            if self._is_repeat_of_lead(each):
                progress.notice(f"{copy} has had this edit already")
                edit.remark(MadeOnBoth(each.other, self._wording(each.other)))
                edit.trail.held_back.add(each.made_on)
            elif record in self._unsaved and copy_rule.restructured(
                edit.trail, edit.root, each.other, each.made_on
            ):
                progress.warn(f"{copy} does not follow, since it has unsaved edits of its own")
                edit.trail.held_back.add(each.made_on)

    def _is_repeat_of_lead(self, lead: Repeatable) -> bool:
        alike = (each for each in self._open if each.made_on == lead.made_on)
        return self._names(lead.other) and any(
            not each.has_followed and each.wording == self._wording(each.other) for each in alike
        )

    def _remark_leads(self, edit: Edit) -> None:
        """Remember a change of a copy's structure that its model has not had."""
        if not self._is_structural:
            return
        pairs = weight_copies.copies_in(edit.trail.before).pairs
        sides = {(pair.model, pair.copy) for pair in pairs if pair.follows}
        sides |= {(each.other, each.made_on) for each in self._open if not each.has_followed}
        for model, copy in sorted(sides):
            if copy[-1] != TRAINED and _restructured_alone(edit, copy, model):
                edit.remark(Repeatable(copy, model, self._wording(copy), False))


def _restructured_alone(edit: Edit, copy: Path, model: Path) -> set[Path]:
    """The weights that an edit restructured in a copy, if it left the model and kept both."""
    own = copy_rule.restructured(edit.trail, edit.root, copy, model)
    if not own or copy_rule.restructured(edit.trail, edit.root, model, copy):
        return set()
    if not all(_has_weights(edit.root, side) for side in (copy, model)):
        return set()
    old = weight_copies.layout(edit.trail.before, copy)
    return {name for name in own if name not in old or old[name][1].count > 1}  # no counters


def _reached(changes: Iterable[Change], home: Path) -> set[Path]:
    """The names in a directory that these changes wrote or copied from."""
    found = list[Path]()
    for change in changes:
        found += change.touched()
        found += [source for source, _ in change.pairs] if isinstance(change, Copy) else []
    return {bare(path[len(home) :]) for path in found if is_within(path, home)}


def _overlap(first: set[Path], second: set[Path]) -> bool:
    return any(is_below_any(name, b) for a, b in ((first, second), (second, first)) for name in a)


def _has_weights(root: Node, home: Path) -> bool:
    return any(tensor.count > 1 for _, tensor in weight_copies.layout(root, home).values())


class _Notices:
    """What the command has said so far, to go back to after an attempt that is dropped."""

    def __init__(self) -> None:
        self._task = progress.current()
        self._counts = len(self._task.notices), len(self._task.warnings)

    def restore(self) -> None:
        del self._task.notices[self._counts[0] :], self._task.warnings[self._counts[1] :]


def _attempt(handle: Handle, edit: Edit) -> Result | None:
    try:
        return handle(edit)
    except CancelledError:
        raise
    except Error:
        return None
