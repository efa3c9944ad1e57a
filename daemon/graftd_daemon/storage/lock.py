"""A lock on a folder that only graftd daemons heed, so that it never blocks a trainer.

A daemon creates an empty file with a name of its own, and then lists the folder. If it finds no
other live claim there, it holds the lock. This needs no `flock`, works between users and hosts,
and lets anyone remove a dead daemon's claim without a race, since no name is used twice.
"""

import contextlib
import os
import random
import time
from collections.abc import Iterator

from graftd_daemon.core import progress
from graftd_daemon.storage import output
from graftd_protocol.errors import ConflictError

_SUFFIX = ".lock"
_PATIENCE_SECONDS = 10
# Whether a process on another host is alive cannot be asked, so a claim lapses unless renewed.
_LEASE_SECONDS = 60


class Claim:
    def __init__(self, folder: str, staging: str | None) -> None:
        self.folder = folder
        self.path = f"{staging or output.temporary_path(folder)}.{os.urandom(4).hex()}{_SUFFIX}"

    def renew(self) -> None:
        """Extend the lease, or raise if this daemon stalled until another took the lock."""
        try:
            os.utime(self.path)
        except FileNotFoundError:
            raise ConflictError(f"another graftd took over the lock on {self.folder}") from None
        except OSError:
            pass  # some file systems cannot set times

    def rival(self) -> str | None:
        """The path of another live claim. Dead ones are removed on the way."""
        now = os.stat(self.path).st_mtime  # the file server's clock, which all hosts share
        for name in os.listdir(self.folder):
            staging = name.rsplit(".", 2)[0]
            if not name.endswith(_SUFFIX) or not output.is_temporary(staging):
                continue
            if (path := os.path.join(self.folder, name)) == self.path:
                continue
            with contextlib.suppress(FileNotFoundError, PermissionError):
                is_fresh = now - os.lstat(path).st_mtime < _LEASE_SECONDS
                if is_fresh and not output.is_orphan(staging):
                    return path
                os.unlink(path)
                self._disarm(os.path.join(self.folder, staging))
        return None

    def _disarm(self, staging: str) -> None:
        """Take a lapsed save's files away, or a daemon that only stalled could commit them."""
        marks = os.path.join(self.folder, output.PENDING), os.path.join(staging, output.GIVEN_UP)
        if not any(map(os.path.lexists, marks)):
            with contextlib.suppress(OSError):  # another user's can be renamed, but not emptied
                os.rename(staging, moved := output.temporary_path(self.folder))
                staging = moved
            output.remove(staging)


@contextlib.contextmanager
def held(folder: str, staging: str | None = None) -> Iterator[Claim]:
    """Hold the lock, to commit the files in `staging` or to finish another daemon's commit."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        claim = Claim(folder, staging)
        os.close(os.open(claim.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        try:
            if (rival := claim.rival()) is None:
                yield claim
                return
        except OSError:
            claim.renew()  # losing the lock is the better explanation
            raise
        finally:
            with contextlib.suppress(OSError):
                os.unlink(claim.path)
        if time.monotonic() > deadline:
            raise ConflictError(
                f"another graftd is saving in {folder}, so nothing was changed; try again. If it "
                f"died, its lock {os.path.basename(rival)} lapses in {_LEASE_SECONDS} seconds"
            )
        progress.current().advance()
        time.sleep(random.uniform(0.002, 0.05))  # at random, since both may have backed off
