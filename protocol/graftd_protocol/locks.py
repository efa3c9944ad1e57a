"""A lock on one of graftd's own folders, which also works between machines and without `flock`.

The holder has `flock` on the file `lock` where the file system offers that. It also leaves an empty
file whose name says who it is, so that a full disk does not stop it. Whoever takes the lock over
removes that file, which tells the old holder where `flock` does not reach across machines.
"""

import contextlib
import errno
import fcntl
import os
import re
import time
from typing import NamedTuple

from graftd_protocol import locations

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)
_SIGNATURE = re.compile(r"holder\.(flock|plain)\.([0-9]+)\.([0-9]*)\.(.*)")
_ATTEMPTS = 3

_held: dict[str, "FolderLock"] = {}  # by this process, for each folder


class Holder(NamedTuple):
    """Who holds a lock. `is_certain` is false if it may have died on another machine."""

    host: str | None = None
    pid: int | None = None
    is_certain: bool = True


class HeldError(Exception):
    def __init__(self, holder: Holder) -> None:
        self.holder = holder


def _start_time(pid: int) -> str | None:
    """A process's start time, which tells it from a later one with its pid. None if ended."""
    try:
        os.kill(pid, 0)
        with open(f"/proc/{pid}/stat", "rb") as status:
            fields = status.read().rpartition(b") ")[2].split()
    except (ProcessLookupError, PermissionError):
        return None
    except OSError:
        return ""
    return None if fields[0] == b"Z" else fields[19].decode()


def _flock(descriptor: int, kind: int) -> bool | None:
    """Whether the lock was free, or None on a file system without locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return None
    return True


def _signers(folder: str, is_free: bool | None) -> dict[str, Holder | None]:
    """Each signature's holder, or None if that has ended. `is_free` is what `flock` said."""
    found: dict[str, Holder | None] = {}
    for match in filter(None, map(_SIGNATURE.fullmatch, os.listdir(folder))):
        kind, pid, start, host = match[1], int(match[2]), match[3], match[4]
        is_here, flock_knows = host == locations.host(), kind == "flock" and is_free is not None
        has_ended = (flock_knows and is_free) or (is_here and _start_time(pid) != start)
        signer = None if has_ended else Holder(host, pid, is_here or flock_knows)
        found[os.path.join(folder, match[0])] = signer
    return found


def holder(folder: str) -> Holder | None:
    """Who has the folder's lock, if anyone."""
    with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, "lock")) as file:
        is_free = _flock(file.fileno(), fcntl.LOCK_SH)
        unsigned = Holder() if is_free is False else None
        return next(filter(None, _signers(folder, is_free).values()), unsigned)
    return None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def sign_off() -> None:
    """Tell other machines that this process is ending, since they cannot look."""
    for lock in list(_held.values()):
        if lock.signature:
            _remove(lock.signature)


def is_ours(folder: str) -> bool:
    lock = _held.get(folder)
    return lock is not None and lock.is_held


class FolderLock:
    """A held lock; HeldError if it is taken. `force` displaces a holder that may have died."""

    def __init__(self, folder: str, force: bool = False) -> None:
        self._folder = folder
        self._path = os.path.join(folder, "lock")
        self.signature: str | None = None
        for attempts_left in reversed(range(_ATTEMPTS)):
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
            try:
                self._take(force)
                _held[folder] = self
                return
            except BaseException as error:
                self.release()
                if not attempts_left or not isinstance(error, HeldError):
                    raise
            # The other may only have been looking, or may have stepped back as this one did.
            time.sleep(0.002 + os.urandom(1)[0] / 25_000)

    def _take(self, force: bool) -> None:
        is_free = _flock(self._descriptor, fcntl.LOCK_EX)
        if is_free is False or not self.is_held:
            raise HeldError(holder(self._folder) or Holder())
        kind, pid = "flock" if is_free else "plain", os.getpid()
        own = f"{self._folder}/holder.{kind}.{pid}.{_start_time(pid)}.{locations.host()}"
        try:
            os.close(os.open(own, os.O_CREAT | os.O_WRONLY, 0o600))
            self.signature = own
        except OSError:
            if not is_free:
                raise
        # Each signs before it looks, so of two that come at once at least one sees the other.
        for path, other in _signers(self._folder, is_free).items():
            if path != own:
                if other and (other.is_certain or not force):
                    raise HeldError(other)
                _remove(path)

    @property
    def is_held(self) -> bool:
        """Whether the lock is still ours: not taken over, and its files not deleted."""
        try:
            if self.signature:
                os.close(os.open(self.signature, os.O_RDONLY))  # NFS answers `stat` from a cache
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return False

    def release(self) -> None:
        if self.signature:
            _remove(self.signature)
        self.signature = None
        if _held.get(self._folder) is self:
            del _held[self._folder]
        os.close(self._descriptor)
