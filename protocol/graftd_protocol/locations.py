"""Where the daemon keeps its socket, journals and log."""

import contextlib
import os
import stat

from graftd_protocol.errors import DaemonError

# sun_path holds 104 bytes on macOS and 108 on Linux.
_MAX_SOCKET_PATH = 100


def _home() -> str | None:
    home = os.environ.get("GRAFTD_HOME")
    return os.path.abspath(os.path.expanduser(home)) if home else None


def state_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return _home() or os.path.join(state, "graftd")


def host() -> str:
    return os.uname().nodename.replace("/", "_")


def _part_of(folder: str) -> str:
    """This machine's part of a folder that others may share: the first to come has its top."""
    apart = os.path.join(folder, "hosts", host())
    if os.path.isdir(apart):
        return apart
    try:
        with open(os.path.join(folder, "host"), "rb") as file:
            return folder if file.read() == os.fsencode(host()) else apart
    except OSError:
        return folder


def _settle_in(folder: str) -> None:
    first = os.path.join(make_private(folder), "host")
    if not os.path.exists(first) and _part_of(folder) == folder:
        # A link appears whole, and fails if another machine came first.
        draft = f"{first}.{os.urandom(4).hex()}"
        with contextlib.suppress(OSError):
            try:
                with open(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as file:
                    file.write(os.fsencode(host()))
                os.link(draft, first)
            finally:
                os.unlink(draft)
    if (part := _part_of(folder)) != folder:
        make_private(os.path.dirname(part))
        make_private(part)


def prepare() -> None:
    """Make the folders for this machine's sockets and log."""
    _settle_in(_runtime_root())
    _settle_in(state_folder())


def runtime_folder() -> str:
    return _part_of(_runtime_root())


def _runtime_root() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    if not runtime or not os.path.isdir(runtime):
        # cron and some ssh logins lack the variable, and must still find the same daemon.
        runtime = f"/run/user/{os.getuid()}"
        if not os.access(runtime, os.W_OK):
            return _home() or f"/tmp/graftd-{os.getuid()}"
    return _home() or os.path.join(runtime, "graftd")


def socket_path() -> str:
    return os.path.join(runtime_folder(), "socket")


def memory_socket_path() -> str:
    """The second socket, which passes descriptors of shared memory."""
    return os.path.join(runtime_folder(), "memory")


def has_journals() -> bool:
    """Whether unsaved edits may be waiting, which only a daemon can tell for sure."""
    import glob

    return bool(glob.glob("sessions/*/journal", root_dir=state_folder()))


def log_path() -> str:
    return os.path.join(_part_of(state_folder()), "daemon.log")


def make_private(folder: str) -> str:
    """Create the folder if need be, and make sure that only this user can enter it."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.stat(folder)
    if status.st_uid != os.getuid() or status.st_mode & stat.S_ISVTX:
        raise DaemonError(f"{folder} is not yours alone; set GRAFTD_HOME to a folder of your own")
    if status.st_mode & 0o077:
        os.chmod(folder, 0o700)
    return folder


class SocketAddress:
    """A name for a socket path that fits the kernel's limit, valid inside a `with` block."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._folder: int | None = None

    def __enter__(self) -> str:
        if len(os.fsencode(self._path)) <= _MAX_SOCKET_PATH:
            return self._path
        if not os.path.isdir("/proc/self/fd"):
            raise DaemonError(f"{self._path} is too long for a socket; shorten GRAFTD_HOME")
        folder, name = os.path.split(self._path)
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        return f"/proc/self/fd/{self._folder}/{name}"

    def __exit__(self, *_: object) -> None:
        if self._folder is not None:
            os.close(self._folder)
