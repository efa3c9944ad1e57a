"""Reach the daemon: connect, or else lock, connect again, and start one."""

import contextlib
import os
import socket
import sys
import time

from graftd_protocol import locations
from graftd_protocol.errors import DaemonError

_START_SECONDS = 30
_ALREADY_RUNNING = 3
_MOST_LOG_BYTES = 4 << 20

DAEMON_COMMAND = [sys.executable, "-P", "-m", "graftd_daemon"]
WORKER_COMMAND = [sys.executable, "-P", "-m", "graftd_daemon.compute.cluster", "worker"]


def try_connect(path: str | None = None) -> socket.socket | None:
    """Connect to the daemon's socket, or return None if no daemon is listening."""
    path = path or locations.socket_path()
    peer = socket.socket(socket.AF_UNIX)
    try:
        # In a shared place such as /tmp, somebody else could have put a socket under our name.
        if os.stat(path).st_uid != os.getuid():
            raise DaemonError(
                f"{path} belongs to another user; set GRAFTD_HOME to a folder of your own"
            )
        with locations.SocketAddress(path) as address:
            peer.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        peer.close()
        return None
    except OSError as error:
        peer.close()
        raise DaemonError(f"cannot reach the daemon at {path}: {error.strerror}") from None
    return peer


def connect() -> socket.socket:
    try:
        return try_connect() or _start()
    except OSError as error:
        raise DaemonError(f"cannot start the daemon: {error}") from None


def _spawn() -> int:
    import subprocess

    log = locations.log_path()
    is_long = os.path.exists(log) and os.path.getsize(log) > _MOST_LOG_BYTES
    flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if is_long else 0)
    descriptor = os.open(log, flags | os.O_APPEND, 0o600)
    try:
        process = subprocess.Popen(
            DAEMON_COMMAND,
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
            start_new_session=True,
        )
    finally:
        os.close(descriptor)
    process.returncode = 0  # it is meant to outlive this object, which would otherwise warn
    return process.pid


def _start() -> socket.socket:
    import fcntl

    locations.prepare()
    folder = locations.runtime_folder()
    descriptor = os.open(os.path.join(folder, "start-lock"), os.O_CREAT | os.O_WRONLY, 0o600)
    with open(descriptor, "wb") as lock:
        with contextlib.suppress(OSError):  # without it, the daemons' own lock picks one
            fcntl.flock(lock, fcntl.LOCK_EX)
        deadline, pid = time.monotonic() + _START_SECONDS, None
        while (peer := try_connect()) is None:
            if time.monotonic() > deadline:
                raise DaemonError(f"the daemon does not answer; see {locations.log_path()}")
            pid = pid or _spawn()
            time.sleep(0.005)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended and os.waitstatus_to_exitcode(status) != _ALREADY_RUNNING:
                raise DaemonError(f"the daemon could not start: {last_logged()}")
            if ended:  # another is on its way out, or is about to listen again
                pid = None
                time.sleep(0.1)
        return peer


def last_logged() -> str:
    with open(locations.log_path(), errors="replace") as log:
        lines = log.read().strip().splitlines()
    return f"{lines[-1] if lines else 'it gave no reason'} (see {locations.log_path()})"
