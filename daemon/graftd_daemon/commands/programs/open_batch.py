"""Methods that open and leave sessions, and batch edits."""

import os
from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import (
    Edited,
    Param,
    Result,
    control,
    query,
    service,
)
from graftd_daemon.core import progress
from graftd_daemon.formats.open import whole_path
from graftd_protocol import paths
from graftd_protocol.errors import UsageError

Whole = Annotated[bool, Param("if `file` is one shard or one rank's, take all that it is part of")]


class Opened(Result, kw_only=True):
    session: str
    revision: int
    file: str
    format: str
    unsaved: int


@service("open", None, ordered=True)
def open_session(
    call: Call,
    file: Annotated[str, Param("the absolute path of a file, a model folder or a shard index")],
    private: Annotated[bool, Param("a throwaway session of the file as it is on disk")] = False,
    author: Annotated[str | None, Param("the name that this connection's edits carry")] = None,
    allow_stale: Annotated[bool, Param("join its session even if the file is gone")] = False,
    whole: Whole = False,
) -> Opened:
    """Open a checkpoint, or join the session that already has it, and hear of its changes."""
    if author:
        call.client.author = paths.printable(author)
    file = whole_path(file) if whole else file
    session = call.registry.open(call.client, file, private, allow_stale=allow_stale)
    name = os.path.basename(session.path)
    for problem in session.checkpoint.problems:
        progress.warn(f"{name}: {problem}")
    if session.part_of:
        progress.notice(f"{name} is part of a model; open {session.part_of} for all of it")
    if part := session.checkpoint.rank_part():
        progress.notice(part.note)
    session.mention_mix()
    history = session.view(call.client)
    return Opened(
        session=session.id,
        revision=history.revision,
        file=session.path,
        format=session.checkpoint.format,
        unsaved=history.state.unsaved_count,
    )


@query("detach", None, ordered=True)
def detach(call: Call) -> Result:
    """Stop hearing of a session. It stays open, with its unsaved edits."""
    call.registry.leave(call.client, call.session)
    return Result()


@control("begin", None)
def begin(
    call: Call,
    one_step: Annotated[bool, Param("make all of its edits one undo step")] = True,
) -> Edited:
    """Start a batch. Until it ends, other clients see none of its edits, and their own wait.

    If the connection closes first, the batch leaves nothing behind. A save commits the edits
    before it.
    """
    call.session.begin(call.client, one_step)
    return call.describe(Edited(), call.session.history)


def _end(call: Call, keep: bool) -> Edited:
    session = call.session
    if session.batch_of(call.client) is None:
        raise UsageError("no batch is open; `begin` starts one")
    session.end(call.client, keep)
    return Edited(revision=session.history.revision, unsaved=session.unsaved_count)


@control("commit", None)
def commit(call: Call) -> Edited:
    """End a batch, and make all of its edits at once."""
    return _end(call, keep=True)


@control("rollback", None)
def rollback(call: Call) -> Edited:
    """End a batch, and take back its edits since its last save."""
    return _end(call, keep=False)
