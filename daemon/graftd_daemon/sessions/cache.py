"""The checkpoints whose headers have been read, so that one version is read only once.

A checkpoint stays for as long as a session has it, or for a minute after a command used it. The
cache pins no file, so it never keeps the space of a deleted one.
"""

import os
import threading
import time
from weakref import WeakValueDictionary

from graftd_daemon.core import progress
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import open_checkpoint
from graftd_protocol import urls

_MOST_RECENT = 4
_RECENT_SECONDS = 60


def _change_times(checkpoint: Checkpoint) -> list[int]:
    """These also show a folder's new files, and a rewrite that kept a file's size and time."""
    paths = (checkpoint.path, *(source.path for source in checkpoint.sources))
    return [os.stat(path).st_ctime_ns for path in paths if os.path.exists(path)]


class Cached:
    """Puts a checkpoint that was just read in the cache, for as long as this object exists."""

    def __init__(self, checkpoint: Checkpoint, notices: tuple[str, ...] = ()) -> None:
        self.checkpoint = checkpoint
        self.notices = notices  # what its reader said
        self.last_used = time.monotonic()
        self._change_times = _change_times(checkpoint)
        with _lock:
            _by_path[checkpoint.path] = self

    @property
    def is_current(self) -> bool:
        checkpoint = self.checkpoint
        if checkpoint.problems:  # such as a missing file, which may be there by now
            return False
        checkpoint.recheck()
        return checkpoint.is_current and _change_times(checkpoint) == self._change_times


_lock = threading.Lock()
_by_path: WeakValueDictionary[str, Cached] = WeakValueDictionary()
_recent: dict[str, Cached] = {}  # least recently used first


def read(path: str) -> Cached:
    """Read the checkpoint at a canonical path, whether or not it is in the cache."""
    job = progress.current()
    start = len(job.notices)
    return Cached(open_checkpoint(path), tuple(job.notices[start:]))


def get(path: str) -> Cached:
    """Return the checkpoint that is at a canonical path now, and read it only if it has changed."""
    with _lock:
        cached = _by_path.get(path)
    if cached is None or not cached.is_current:
        return read(path)
    for text in cached.notices:
        progress.notice(text)
    return cached


def checkpoint_at(path: str) -> Checkpoint:
    """Like `get`, for a command, after which the checkpoint is kept for a while."""
    cached = get(path)
    cached.last_used = time.monotonic()
    if not urls.is_url(path):  # a server may give no version to check a kept one by
        with _lock:
            _recent.pop(path, None)
            _recent[path] = cached
    return cached.checkpoint


def forget(path: str) -> None:
    with _lock:
        _by_path.pop(path, None)
        _recent.pop(path, None)


def expire() -> None:
    with _lock:
        for age, (path, cached) in enumerate(reversed(list(_recent.items()))):
            if age >= _MOST_RECENT or cached.last_used < time.monotonic() - _RECENT_SECONDS:
                del _recent[path]
