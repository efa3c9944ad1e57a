"""Commands that look at, and move through, a session's history."""

import contextlib
from typing import Annotated

from graftd_daemon.commands.calling import Call
from graftd_daemon.commands.declaring import Arg, Edited, Flag, Record, Result, control, query
from graftd_daemon.commands.spelling import UNREPEATABLE
from graftd_daemon.compute.scans import lineage
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import history as histories
from graftd_daemon.core.edits.history import History
from graftd_daemon.sessions.journal import folders
from graftd_daemon.sessions.journal.loans import Borrowing, LoanState
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol.errors import ConflictError, SourceChangedError, UnsavedError, UsageError
from graftd_protocol.units import counted, listed

Anyone = Annotated[bool, Flag("-f --force", "even if another author made it")]
Preview = Annotated[bool, Flag("-n --dry-run", "show the effect without making it")]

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
        if not change.is_bookkeeping()
        for line in change.describe()
    ]
    rest = len(effects) - _MOST_EFFECTS
    return Logged(
        revision=record.revision,
        action=record.action,
        author=record.author,
        command=record.command,
        time=record.time,
        effects=effects[:_MOST_EFFECTS] + [f"and {rest:,} more"] * (rest > 0),
    )


def _step(call: Call, history: History, effects: list[str], dry_run: bool) -> Edited:
    batch = call.session.batch_of(call.client)
    if batch and batch.one_step:
        raise UsageError(f"{call.command.name} cannot be part of a batch that is one undo step")
    if not dry_run:
        call.session.commit(call.client, history)
    return call.describe(
        Edited(effects=effects, dry_run=dry_run), call.history if dry_run else history
    )


def _require_old_files(action: str, history: History) -> None:
    """The advice for a changed file, `reload`, would not bring back a version before a save."""
    files: list[SourceFile] = []
    for _, tensor in tree.tensors(history.root):
        for part in tensor.parts:
            with contextlib.suppress(lineage.UntraceableError):
                lineage.recipe(part.storage.data, files)
    for file in files:
        try:
            file.extent().read(0, 1)  # NFS may answer `fstat` from its cache
        except SourceChangedError:
            raise SourceChangedError(
                f"cannot {action} past the save: it needs an earlier version of {file.path}, which "
                "the file system no longer holds. Nothing was changed; `log` shows the edits to "
                "reverse by hand"
            ) from None


def _travel(call: Call, action: str, force: bool, dry_run: bool) -> Edited:
    history = call.history.travelled(action, call.client.author, force)
    [record] = history.since(call.history)
    if record.returns_to is None:
        _require_old_files(action, history)
    return _step(call, history, [record.command], dry_run)


@control("undo", "History")
def undo(call: Call, force: Anyone = False, dry_run: Preview = False) -> Edited:
    """Take back the last edit.

    It works past a save until the session closes, since the old file is still held open.
    """
    return _travel(call, "undo", force, dry_run)


@control("redo", "History")
def redo(call: Call, force: Anyone = False, dry_run: Preview = False) -> Edited:
    """Make the last undone edit again."""
    return _travel(call, "redo", force, dry_run)


@control("revert", "History")
def revert(
    call: Call,
    force: Annotated[bool, Flag("-f --force", "even if other authors made some")] = False,
    dry_run: Preview = False,
) -> Edited:
    """Go back to the saved file. `undo` brings the edits back."""
    unsaved = call.history.unsaved
    others = sorted({record.author for record in unsaved} - {call.client.author})
    if others and not force:
        raise ConflictError(
            f"this would take back edits by {listed(others)}; use `revert -f` to go ahead"
        )
    history = call.history.reverted(call.client.author) if unsaved else call.history
    return _step(call, history, [f"undo: {record.command}" for record in unsaved[::-1]], dry_run)


@control("recover", "Session", "recover", "recover node17")
def recover(
    call: Call,
    host: Annotated[
        str | None, Arg("HOST", "text", "take this machine's edits, even of another version")
    ] = None,
) -> Edited:
    """Bring back the unsaved edits that a daemon on another machine left.

    Opening a file does this too. HOST is for edits that were made on another file at this path, or
    whose daemon is not known to have ended.
    """
    session = call.session
    if session.private:
        raise UsageError("a private session has no edits to recover; open the shared one")
    if call.history is not session.history:
        raise UsageError("recover has to come before the edits of a batch")
    if not session.unsaved_count:
        call.registry.recover(call.client, session, host)
    elif folders.with_edits(session.id):  # if none wait, opening has brought them back
        edits = counted(session.unsaved_count, "unsaved edit")
        raise UnsavedError(f"this session has {edits} of its own; `save` or `revert` first")
    if not session.unsaved_count:
        raise ConflictError("; ".join(["no edits were recovered", *progress.current().notices]))
    effects = [record.command for record in session.history.unsaved]
    return Edited(effects=effects, revision=session.history.revision, unsaved=len(effects))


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
