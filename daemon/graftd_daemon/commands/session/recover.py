"""`recover`: bring back the edits that another machine left."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, control
from graftd_daemon.core import progress
from graftd_daemon.sessions.journal import folders
from graftd_protocol.errors import ConflictError, UnsavedError, UsageError
from graftd_protocol.units import counted


@control("recover", "Session", "recover", "recover node17", since="0.2.0")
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
