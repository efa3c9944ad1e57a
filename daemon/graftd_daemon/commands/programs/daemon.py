"""Methods about the daemon itself."""

import os
from typing import Annotated

import graftd_protocol
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Param, Record, Result, service
from graftd_daemon.commands.programs.cluster import ClusterState, cluster_state
from graftd_daemon.commands.session.who_reload_close import Attached, attached
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.sessions.journal import folders
from graftd_daemon.storage import descriptors
from graftd_protocol import locations


class Held(Record, kw_only=True):
    device: str
    bytes: int


class SessionState(Record, kw_only=True):
    session: str
    file: str
    format: str
    revision: int
    unsaved: int
    private: bool
    clients: list[Attached]
    resident: list[Held]


class DeviceBudget(Record, kw_only=True):
    device: str
    used: int
    limit: int


class WaitingEdits(Record, kw_only=True):
    """Unsaved edits in a journal that no session of this daemon has open.

    `host` is the machine that made them, if that is another. `editing` means that a daemon there
    may still have them open.
    """

    file: str
    unsaved: int
    host: str | None = None
    editing: bool = False


class HeldFile(Record, kw_only=True):
    """A deleted or replaced file whose disk space the daemon still holds.

    `why` is `edits` (unsaved ones), `undo`, `borrowed` (an edit or its undo takes tensors from it)
    or `command` (one is running, or just was). `heldBy` is the file to `close`, where it is known.
    A file that several sessions need is listed for each.
    """

    file: str
    bytes: int
    why: str
    held_by: str | None


class DaemonState(Result, kw_only=True):
    """`worker` is the pid of the torch worker, if it is running.

    `recoverable` are files with edits from an earlier daemon, which opening brings back.
    `waiting` has the details of those, and of edits that other machines have open.
    """

    pid: int
    version: str
    socket: str
    started: float
    worker: int | None
    sessions: list[SessionState]
    budgets: list[DeviceBudget]
    recoverable: list[str]
    waiting: list[WaitingEdits]
    held: list[HeldFile]
    cluster: ClusterState | None


@service("daemonStatus", None)
def daemon_status(call: Call) -> DaemonState:
    """List the sessions, their clients, what is resident where, and which files are held."""
    registry, budget = call.registry, call.registry.budget
    sessions = [
        SessionState(
            session=session.id,
            file=session.path,
            format=session.checkpoint.format,
            revision=session.history.revision,
            unsaved=session.unsaved_count,
            private=session.private,
            clients=attached(call, session),
            resident=[
                Held(device=d, bytes=n) for d, n in session.residency.bytes_by_device().items()
            ],
        )
        for session in registry.sessions
    ]
    waiting = [
        WaitingEdits(
            file=left.file, unsaved=left.unsaved, host=left.host, editing=bool(left.holder)
        )
        for left in folders.with_edits()
        if left.file
    ]
    return DaemonState(
        pid=os.getpid(),
        version=graftd_protocol.__version__,
        socket=locations.socket_path(),
        started=registry.started,
        worker=WORKER.pid,
        sessions=sessions,
        recoverable=[edits.file for edits in waiting if not edits.editing],
        waiting=waiting,
        held=[
            HeldFile(file=f.ref.path, bytes=f.ref.stamp.size, why=f.reason, held_by=f.owner)
            for f in descriptors.held()
        ],
        cluster=cluster_state(),
        budgets=[
            DeviceBudget(device=d, used=budget.used(d), limit=n) for d, n in budget.limits.items()
        ],
    )


@service("daemonStop", None, ordered=True)
def daemon_stop(call: Call, force: Annotated[bool, Param("drop unsaved edits")] = False) -> Result:
    """Close every session and exit."""
    call.registry.stop(call.client, force)
    return Result()


@service("subscribe", None, ordered=True)
def subscribe(call: Call) -> Result:
    """Hear of every shared session's changes without joining it, and of `didChangeSessions`."""
    call.registry.subscribers.add(call.client)
    return Result()
