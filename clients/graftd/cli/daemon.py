"""`graftd daemon ...`. Status and stop work on a daemon of any version."""

import contextlib
import json
import os
import shlex
import signal
import socket
import struct
import sys
import threading
import time
from typing import Any

from graftd.cli import cluster
from graftd.render.console import Console
from graftd.transport import launch
from graftd.transport.connection import Connection
from graftd_protocol import locations, locks
from graftd_protocol.errors import DaemonError, UsageError
from graftd_protocol.units import counted, format_size, listed

_ANSWER_SECONDS = 30
_FORCED_ANSWER_SECONDS = 5
_STOP_SECONDS = 70  # the daemon waits up to a minute for a commit
_REASONS = {
    "edits": "for unsaved edits",
    "undo": "for undo",
    "borrowed": "for an edit that took tensors from it, until that session closes",
    "command": "for a running command",
}


class _NoAnswerError(DaemonError):
    def __init__(self, pid: int) -> None:
        super().__init__(f"the daemon (pid {pid}) does not answer; `graftd daemon stop -f` ends it")
        self.pid = pid


def _bridge() -> None:
    """Copy bytes both ways until the daemon ends the connection."""
    peer = launch.connect()

    def forward() -> None:
        with contextlib.suppress(OSError):
            while chunk := os.read(0, 1 << 16):
                peer.sendall(chunk)
            peer.shutdown(socket.SHUT_WR)

    threading.Thread(target=forward, daemon=True).start()
    with contextlib.suppress(ConnectionError), open(1, "wb", closefd=False) as out:
        while chunk := peer.recv(1 << 16):
            out.write(chunk)
            out.flush()


def _wait_until_gone(pid: int | None = None) -> bool:
    """Wait for the daemon to let go of its lock. False if it has not in time.

    With `pid`, a daemon that another client has started meanwhile is not waited for.
    """
    deadline = time.monotonic() + _STOP_SECONDS
    while holder := locks.holder(locations.runtime_folder()):
        if pid and holder.pid not in (None, pid):
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _pid_of(peer: socket.socket) -> int:
    """The listener's process id, from the kernel. It is 0 if that is in another container."""
    if sys.platform == "linux":
        return int(
            struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        )
    return peer.getsockopt(0, 2)  # LOCAL_PEERPID


def _ask(method: str, patience: float = _ANSWER_SECONDS, **params: Any) -> dict[str, Any] | None:
    """None if there is no daemon. One that is dying accepts the call, and then hangs up."""
    if (peer := launch.try_connect()) is None:
        return None
    peer.settimeout(patience)
    pid, deadline = _pid_of(peer), time.monotonic() + patience
    with contextlib.closing(Connection(peer)) as connection:
        try:
            answer: dict[str, Any] = connection.call(f"graftd/{method}", params)
        except DaemonError:
            if connection.is_open:
                raise
            if time.monotonic() >= deadline:
                raise _NoAnswerError(pid) from None
            _wait_until_gone(pid)
            return None
        return answer


def _end(pid: int) -> None:
    """End a daemon that does not answer. SIGTERM comes first, so that a commit can finish."""
    if pid <= 0:
        raise DaemonError(
            "the daemon does not answer, and runs in another container; kill it there"
        )
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)  # it may have been suspended by Ctrl-Z
        if not _wait_until_gone(pid):
            os.kill(pid, signal.SIGKILL)
    print(
        "graftd: the daemon did not answer, so it was ended by a signal; "
        "`graftd daemon start` lists any unsaved edits that it kept",
        file=sys.stderr,
    )


def _stop(force: bool) -> bool:
    """Stop the daemon and wait until it has gone. False if none was running."""
    holder = locks.holder(locations.runtime_folder())
    try:
        patience = _FORCED_ANSWER_SECONDS if force else _ANSWER_SECONDS
        if _ask("daemonStop", patience, force=force) is None:
            return False
    except _NoAnswerError as silence:
        if not force:
            raise
        _end(silence.pid)
    if not _wait_until_gone(holder.pid if holder else None):
        raise DaemonError(
            "the daemon was told to stop and has not gone; a disk or a mount may be hanging"
        )
    return True


def _whereabouts(edits: dict[str, Any]) -> str:
    """Describe edits that no session has open. An older daemon gives only their file."""
    count = counted(edits["unsaved"], "unsaved edit") if "unsaved" in edits else "unsaved edits"
    if not edits.get("host"):
        return f"{count}, which opening it brings back"
    if edits["editing"]:
        return f"{count}, open on {edits['host']}"
    return f"{count} from {edits['host']}, waiting"


def _show_held(console: Console, held: list[dict[str, Any]]) -> None:
    """Write a line for the files that each session holds for each reason."""
    groups: dict[tuple[str, str | None], list[dict[str, Any]]] = {}
    for file in held:
        groups.setdefault((file["why"], file["heldBy"]), []).append(file)
    if groups:
        console.write("deleted or replaced files that still take space:")
    for (why, owner), files in groups.items():
        names = listed(list(dict.fromkeys(console.disk_path(file["file"]) for file in files)), 3)
        remark = f"{format_size(sum(file['bytes'] for file in files))}, {_REASONS.get(why, why)}"
        if owner:
            remark += f"; `graftd {shlex.quote(console.disk_path(owner))} close` frees it"
        console.write(f"  {names}  {console.paint(remark, 'dim')}")


def _show(console: Console, state: dict[str, Any]) -> None:
    if state["pid"] is None:
        console.write("the daemon is not running")
        if locations.has_journals():
            console.write("unsaved edits may be waiting; `graftd daemon start` lists them")
        return
    worker = f", torch worker {state['worker']}" if state["worker"] else ""
    console.write(f"graftd {state['version']}: pid {state['pid']}{worker}, on {state['socket']}")
    for session in state["sessions"]:
        facts = ["private"] if session["private"] else []
        facts.append(counted(len(session["clients"]), "client"))
        if session["unsaved"]:
            facts.append(counted(session["unsaved"], "unsaved edit"))
        facts += [
            f"{format_size(held['bytes'])} on {held['device']}" for held in session["resident"]
        ]
        console.write(
            f"  {console.disk_path(session['file'])}  {console.paint(', '.join(facts), 'dim')}"
        )
    waiting = state.get("waiting") or [{"file": file} for file in state["recoverable"]]
    for edits in waiting:
        remark = console.paint(_whereabouts(edits), "dim")
        console.write(f"  {console.disk_path(edits['file'])}  {remark}")
    _show_held(console, state.get("held", []))
    if state.get("cluster"):
        cluster.show(console, state["cluster"])
    for budget in state["budgets"]:
        used, limit = format_size(budget["used"]), format_size(budget["limit"])
        console.write(f"resident on {budget['device']}: {used} of a budget of {limit}")


def run(words: list[str], as_json: bool) -> int:
    as_json = as_json or "--json" in words
    action, *flags = [word for word in words if word != "--json"] or [""]
    if action in ("cluster", "worker"):
        return cluster.run([action, *flags], as_json)
    allowed = ("-f", "--force") if action == "stop" else ()
    if action not in ("start", "stop", "status", "run", "stdio") or set(flags) - set(allowed):
        raise UsageError("usage: graftd daemon start|stop [-f]|status|run|stdio|cluster|worker")
    if action == "stop":
        was_running = _stop(force=bool(flags))
        state = None
    else:
        state = _ask("daemonStatus")
    if action == "run":
        if state:
            raise DaemonError(f"a daemon is already running, with pid {state['pid']}")
        _wait_until_gone()  # its socket goes before its lock
        os.execv(launch.DAEMON_COMMAND[0], launch.DAEMON_COMMAND)
    if action == "stdio":
        _bridge()
        return 0
    if action == "start":
        state = state or Connection(launch.connect()).call("graftd/daemonStatus")
    state = state or {"pid": None, "sessions": []}
    if as_json:
        print(json.dumps(state))
    elif action == "stop" and was_running:
        print("the daemon has stopped")
    else:
        _show(Console(), state)
    return 0
