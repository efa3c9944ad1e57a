"""A session's unsaved edits on disk, so that killing the daemon loses none that it acknowledged.

The first frame says which files the edits start from. Each later one is a commit, or a note that a
save was about to replace those files.
"""

import contextlib
import fcntl
import glob
import os
import shutil
from collections.abc import Iterable
from typing import Any, NamedTuple

from graftd_daemon.core.history import Record
from graftd_daemon.core.tree import Node
from graftd_daemon.formats.checkpoint import Checkpoint
from graftd_daemon.sessions.loans import Copies
from graftd_daemon.sessions.spool import Spool
from graftd_daemon.storage import codec, journal, system
from graftd_daemon.storage.sources import Stamp
from graftd_protocol import locations
from graftd_protocol.errors import CancelledError, ConflictError, DiskError, Error, FormatError


class Found(NamedTuple):
    revision: int
    records: list[Record]
    same_files: bool
    warning: str | None


def folder_for(session_id: str) -> str:
    return os.path.join(locations.state_folder(), "sessions", session_id)


def files_with_edits(open_sessions: Iterable[str]) -> list[tuple[str, int]]:
    """The other checkpoints whose journals hold unsaved edits, and how many."""
    found = glob.glob(os.path.join(glob.escape(folder_for("")), "?" * 16, "journal"))
    files, own = [], {os.path.join(folder_for(name), "journal") for name in open_sessions}
    for path in sorted(set(found) - own):
        with contextlib.suppress(Error, OSError, LookupError, TypeError, ValueError):
            header, *frames = journal.read(path)[0]
            if count := next((f["unsaved"] for f in reversed(frames) if "unsaved" in f), 1):
                files.append((os.fsdecode(header["file"]), count))
    return files


def _versions(stamps: dict[str, Stamp]) -> list[list[Any]]:
    """Inode and device numbers are left out, since a restart may change them."""
    return sorted([os.fsencode(name), stamp.size, stamp.modified] for name, stamp in stamps.items())


class Journal:
    """Nothing is written until the first edit."""

    def __init__(self, session_id: str, checkpoint: Checkpoint, revision: int) -> None:
        self._folder = folder_for(session_id)
        self._path = os.path.join(self._folder, "journal")
        self._lock: int | None = None
        self._saves: list[tuple[Node, Node]] = []
        self._copies = Copies(self._folder)
        self._base_on(checkpoint, revision)

    def _base_on(self, checkpoint: Checkpoint, revision: int) -> None:
        stamps = {source.name: source.stamp for source in checkpoint.sources}
        file = os.fsencode(checkpoint.path)
        self._header: dict[str, Any] = {
            "file": file,
            "sources": _versions(stamps),
            "revision": revision,
        }
        self._spool = Spool(self._folder, checkpoint.root, self._saves, self._copies)
        self._begun = False

    def _claim(self) -> None:
        """Machines that share a home folder also share this one."""
        if self._lock is not None:
            return
        locations.make_private(os.path.dirname(self._folder))
        locations.make_private(self._folder)
        lock = os.open(os.path.join(self._folder, "lock"), os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise ConflictError(
                "another graftd daemon, perhaps on another machine, is editing this checkpoint; "
                "`close` it there, or use --private"
            ) from None
        except OSError:
            pass  # a file system without locks
        self._lock = lock
        system.sync_folder(os.path.dirname(self._folder))

    def append(self, records: list[Record], unsaved: int) -> None:
        try:
            self._claim()
            frame = {"records": codec.encode(tuple(records), self._spool), "unsaved": unsaved}
            self._spool.finish()
            if self._begun:
                journal.append(self._path, frame)
            else:
                journal.create(self._path, self._header, frame)
                self._begun = True
            for loan in self._spool.loans:
                self._copies.start(loan)
        except OSError as error:
            raise DiskError(
                f"the edit was not made, since the journal in {self._folder} cannot be written: "
                f"{error.strerror}"
            ) from None
        finally:
            self._spool.reset()

    def note_save(self, stamps: dict[str, Stamp]) -> None:
        """If the daemon dies after the save's commit, this stops the edits being made twice."""
        if self._begun and os.path.exists(self._path):
            journal.append(self._path, {"saving": _versions(stamps)})

    def restart(
        self,
        checkpoint: Checkpoint,
        revision: int,
        written: Node | None = None,
        carried: "Journal | None" = None,
    ) -> None:
        """Start again from a new version of the file, which a save of `written` may have made."""
        self.discard()
        self._saves = [*(carried or self)._saves, (written, checkpoint.root)] if written else []
        self._base_on(checkpoint, revision)

    def rebase(self, checkpoint: Checkpoint, revision: int, records: list[Record]) -> None:
        """Replace the journal, in one step, by these records over a new version of the file."""
        before = self._header, self._spool, self._begun, self._saves
        self._saves = []
        self._base_on(checkpoint, revision)
        try:
            self.append(records, len(records))
        except BaseException:
            self._header, self._spool, self._begun, self._saves = before
            raise

    def discard(self) -> None:
        self._copies.stop()
        if self._lock is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
                system.sync_folder(self._folder)
            shutil.rmtree(self._folder, ignore_errors=True)
        self.release()

    def release(self) -> None:
        """Leave the journal on disk for a later session."""
        if self._lock is not None:
            os.close(self._lock)
        self._lock, self._begun = None, False

    def recover(self) -> Found | None:
        """What an earlier daemon left, if it holds edits that were not saved."""
        if not os.path.exists(self._path):
            return None
        self._claim()
        try:
            (header, *frames), end, torn = journal.read(self._path)
        except (FormatError, ValueError):
            return Found(0, [], True, self.set_aside("it is damaged"))
        now = self._header["sources"]
        same_files = header["sources"] == now
        saved = [frame["saving"] for frame in frames if "saving" in frame]
        if not same_files and any(all(version in now for version in files) for files in saved):
            self.discard()
            return None
        records: list[Record] = []
        try:
            for frame in frames:
                records += codec.decode(frame["records"], self._spool) if "records" in frame else ()
        except CancelledError:
            raise
        except (Error, LookupError, TypeError) as error:
            return Found(0, [], True, self.set_aside(f"its edits no longer fit the file ({error})"))
        warning = None
        if torn:
            shutil.copyfile(self._path, self._folder + ".torn")
            os.truncate(self._path, end)
            warning = "the journal's last entry was incomplete, and was left out"
        self._header, self._begun = header, True
        return Found(header["revision"], records, same_files, warning)

    def set_aside(self, reason: str) -> str:
        kept = f"{self._folder}.{os.urandom(3).hex()}.unreadable"
        os.rename(self._folder, kept)
        self.discard()
        return f"unsaved edits could not be recovered: the journal is kept in {kept}, as {reason}"
