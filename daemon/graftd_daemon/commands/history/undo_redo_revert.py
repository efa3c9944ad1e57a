"""Commands that move through a session's history."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import (
    Edited,
    Flag,
    control,
)
from graftd_daemon.core import tree
from graftd_daemon.core.edits.history import History
from graftd_daemon.storage.sources import files_under
from graftd_protocol.errors import ConflictError, SourceChangedError, UsageError
from graftd_protocol.units import listed

Anyone = Annotated[bool, Flag("-f --force", "even if another author made it")]
Preview = Annotated[bool, Flag("-n --dry-run", "show the effect without making it")]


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
    """Refuse to go past a save if a file from before it can no longer be read."""
    parts = (part for _, tensor in tree.tensors(history.root) for part in tensor.parts)
    for file in files_under(part.storage.data for part in parts):
        try:
            file.extent().read(0, 1)  # NFS may answer `fstat` from its cache
        except SourceChangedError:
            why = file.why_closed
            cause = f"is out of reach, as {why}" if why else "the file system no longer holds"
            raise SourceChangedError(
                f"cannot {action} past the save: it needs an earlier version of {file.path}, which "
                f"{cause}. Nothing was changed; `log` shows the edits to reverse by hand"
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
