"""Methods for opening sessions, sharing them, and batching edits."""

import os
from typing import Annotated

from graftd_daemon.commands.calling import Call
from graftd_daemon.commands.declaring import (
    Edited,
    Flag,
    Param,
    Record,
    Result,
    control,
    query,
    service,
)
from graftd_daemon.core import progress
from graftd_daemon.sessions.session import Session
from graftd_protocol import paths
from graftd_protocol.errors import UsageError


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
) -> Opened:
    """Open a checkpoint, or join the session that already has it, and hear of its changes."""
    if author:
        call.client.author = paths.printable(author)
    session = call.registry.open(call.client, file, private)
    name = os.path.basename(session.path)
    for problem in session.checkpoint.problems:
        progress.warn(f"{name}: {problem}")
    if session.part_of:
        progress.notice(f"{name} is part of a model; open {session.part_of} for all of it")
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


class Attached(Record, kw_only=True):
    id: int
    author: str
    program: str
    pid: int | None
    you: bool
    editing: bool


def attached(call: Call, session: Session) -> list[Attached]:
    return [
        Attached(
            id=client.id,
            author=client.author,
            program=client.program,
            pid=client.pid,
            you=client is call.client,
            editing=session.turn.holder is client,
        )
        for client in sorted(session.clients.copy(), key=lambda client: client.id)
    ]


class Company(Result, kw_only=True):
    clients: list[Attached]


@query("who", "Session")
def who(call: Call) -> Company:
    """List the clients that have this checkpoint open."""
    return Company(clients=attached(call, call.session))


@control("reload", "Session")
def reload(
    call: Call,
    force: Annotated[bool, Flag("-f --force", "drop the edits that conflict")] = False,
) -> Edited:
    """Read the file again, and replay the unsaved edits on it.

    If one of them no longer fits, it is named and nothing changes. A session without unsaved
    edits follows its file by itself.
    """
    session = call.session
    session.reload(call.client, call.client.author, force)
    return Edited(revision=session.history.revision, unsaved=session.unsaved_count)


@control("close", "Session")
def close(
    call: Call, force: Annotated[bool, Flag("-f --force", "drop unsaved edits")] = False
) -> Result:
    """End the session for every client, and free its memory and files."""
    call.registry.close(call.client, call.session, force)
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
