"""`status` and `log`: what is unsaved, and what was done."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.command_line import UNREPEATABLE
from graftd_daemon.commands.framework.declare import Flag, Record, Result, query
from graftd_daemon.core import progress
from graftd_daemon.core.edits import history as histories
from graftd_daemon.core.edits.history import History
from graftd_daemon.models.torch import module_metadata
from graftd_daemon.sessions.journal.loans import Borrowing, LoanState
from graftd_protocol.units import counted, shortened

_MOST_EFFECTS = 50


class Logged(Record, kw_only=True):
    """`action` is edit, undo, redo, revert, save or reload. `time` is in Unix seconds."""

    revision: int
    action: str
    author: str
    command: str
    time: float
    effects: list[str]


def _logged(record: histories.Record) -> Logged:
    effects = [
        line
        for change in record.changes
        if not change.is_bookkeeping() and not module_metadata.is_all_that_changes(change)
        for line in change.describe()
    ]
    return Logged(
        revision=record.revision,
        action=record.action,
        author=record.author,
        command=record.command,
        time=record.time,
        effects=shortened(effects, _MOST_EFFECTS),
    )


class Dependency(Record, kw_only=True):
    """Another checkpoint that unsaved edits still read from. `reason` is why it has no copy."""

    file: str
    bytes: int
    state: LoanState
    reason: str


def _dependencies(history: History) -> list[Dependency]:
    changes = (change for record in history.unsaved for change in record.changes)
    return [
        Dependency(file=loan.file, bytes=loan.nbytes, state=loan.state, reason=loan.reason)
        for loan in (change.loan for change in changes if isinstance(change, Borrowing))
        if loan.state != "copied"
    ]


class Status(Result, kw_only=True):
    """`stale` means that the file has changed on disk since it was read."""

    file: str
    revision: int
    unsaved: int
    changes: list[Logged]
    dependencies: list[Dependency]
    stale: bool
    can_undo: bool
    can_redo: bool


@query("status", "History")
def status(call: Call) -> Status:
    """List the unsaved changes, and the other files that they still need."""
    history = call.history
    return Status(
        file=call.session.path,
        revision=history.revision,
        unsaved=history.state.unsaved_count,
        changes=[_logged(record) for record in history.unsaved],
        dependencies=_dependencies(history),
        stale=call.session.is_stale,
        can_undo=history.done is not None,
        can_redo=history.undone is not None,
    )


class Log(Result, kw_only=True):
    """`script` is filled on request."""

    entries: list[Logged]
    script: list[str]


@query("log", "History", "log", "log --script")
def log(
    call: Call,
    script: Annotated[
        bool, Flag("--script", "the edits in effect, as a script for another checkpoint")
    ] = False,
) -> Log:
    """List everything that has been done in this session, oldest first, with its author."""
    records = list(histories.newest_first(call.history.log))[::-1]
    edits = call.history.in_effect if script else []
    lines = [line for record in edits for line in record.script or (record.command,)]
    if skipped := sum(line.startswith(UNREPEATABLE) for line in lines):
        progress.warn(
            f"the script leaves out {counted(skipped, 'edit')} with values from a program"
        )
    return Log(entries=[_logged(record) for record in records], script=lines)
