"""`who`, `reload` and `close`."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Edited, Flag, Record, Result, control, query
from graftd_daemon.sessions.session import Session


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
    """End the session for every client, and free its memory and files.

    It also works on a file that has been deleted.
    """
    call.registry.close(call.client, call.session, force)
    return Result()
