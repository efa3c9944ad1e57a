"""Become the one daemon. The socket is bound before the slow imports, so that clients can queue."""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import threading

from graftd_daemon.core import allowance, limits
from graftd_daemon.storage import system
from graftd_protocol import locations, locks
from graftd_protocol.errors import DaemonError, Error

ALREADY_RUNNING = 3


def listen(path: str) -> socket.socket:
    """Bind and listen. Only the lock's holder may, since this takes over even a live path."""
    listener = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    try:
        with locations.SocketAddress(path) as address:
            listener.bind(address)
    except OSError as error:
        raise DaemonError(
            f"cannot make a socket in {os.path.dirname(path)}: {error.strerror}. Unset GRAFTD_HOME "
            "and set XDG_RUNTIME_DIR to a local folder; XDG_STATE_HOME then places the journals"
        ) from None
    os.chmod(path, 0o600)
    listener.listen(1024)
    return listener


class Lock:
    """The lock that a daemon holds for life, so that a machine has one for each home."""

    def __init__(self) -> None:
        self._lock: locks.FolderLock | None = None

    def hold(self) -> bool:
        """Take the lock, again if its file was deleted. False if another daemon has it."""
        if self._lock is not None:
            if self._lock.is_held:
                return True
            self._lock.release()
            self._lock = None
        locations.prepare()
        with contextlib.suppress(locks.HeldError):
            self._lock = locks.FolderLock(locations.runtime_folder(), force=True)
        return self._lock is not None


def _prepare_process() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # a model may have hundreds of shards
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536) if most > 0 else 10240, most))
    sys.setrecursionlimit(limits.RECURSION_LIMIT)
    threading.stack_size(limits.STACK_BYTES)
    sys.setswitchinterval(0.001)  # a small request must not wait long behind a busy thread
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy is used for bytes, not algebra
    if allowance.CORE_QUOTA:  # torch counts the machine's cores, whatever the cgroup allows
        os.environ.setdefault("OMP_NUM_THREADS", str(allowance.cores()))
    # A trainer that starts the daemon may have chosen an allocator whose memory cannot be shared.
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ.pop(name, None)
    if os.environ.get("GRAFTD_HOME"):
        os.environ["GRAFTD_HOME"] = locations.state_folder()
    system.reuse_free_memory()
    os.chdir("/")


def main() -> int:
    _prepare_process()
    lock = Lock()
    try:
        if not lock.hold():
            print("graftd: a daemon is already running", file=sys.stderr)
            return ALREADY_RUNNING
        listener = listen(locations.socket_path())
        gc.disable()
        from graftd_daemon.rpc.server import Server

        server = Server(lock, listener)
    except (Error, OSError) as error:
        print(f"graftd: {error}", file=sys.stderr)
        return 2
    gc.freeze()
    gc.set_threshold(700, 10, 1000)  # a full collection visits every open tree, so do few
    gc.enable()
    for number in (signal.SIGTERM, signal.SIGINT):  # unsaved edits stay in their journals
        signal.signal(number, lambda *_: server.registry.stopping.set())
    # The event loop gets a thread of its own because only those have the larger stack.
    thread = threading.Thread(target=server.run, name="event loop")
    thread.start()
    thread.join()
    locks.sign_off()
    with contextlib.suppress(OSError):  # the log's disk may be full
        sys.stderr.flush()
    os._exit(0)
