"""A session's unsaved edits on disk, so that killing the daemon loses none that it acknowledged.

The first frame says which files the edits start from, and which version of the readers made a tree
of them. Each later one is a commit, or a note that a save was about to replace those files. A
journal is changed or removed only under its folder's lock, by a session that wrote it or read it.
"""

import contextlib
import os
import shutil
from typing import Any, NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.edits.change import Restore
from graftd_daemon.core.edits.history import Record
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.sessions.journal import codec, folders, frame_file
from graftd_daemon.sessions.journal.folders import NO_SPACE, Base, Summary, folder_for
from graftd_daemon.sessions.journal.loans import Copies
from graftd_daemon.sessions.journal.spool import Spool
from graftd_daemon.storage import system
from graftd_daemon.storage.sources import Stamp
from graftd_protocol import locations, locks, urls
from graftd_protocol.errors import (
    CancelledError,
    ConflictError,
    DiskError,
    Error,
    FormatError,
    NotFoundError,
    VersionError,
    from_os_error,
)
from graftd_protocol.units import counted

# Edits name nodes by path. Raise this when a reader builds another tree from the same files, and
# have `_read` migrate or refuse the earlier records. Frames without the field are of version 1.
# Version 2 only added hidden entries, so the records of version 1 apply as they are.
READER_VERSION = 2


class Found(NamedTuple):
    revision: int
    records: list[Record]
    same_files: bool
    warning: str | None
    unchanged: tuple[str, ...] = ()  # the names of the files that are as the edits found them
    has_begun_save: bool = False


def _in_use(holder: locks.Holder) -> ConflictError:
    who = f"graftd on {holder.host} (pid {holder.pid})" if holder.host else "another graftd daemon"
    if not holder.is_certain:
        return ConflictError(
            f"{who} may still be editing this checkpoint: {locations.state_folder()} has no file "
            f"locks to tell by. `recover {holder.host}` takes its edits over"
        )
    return ConflictError(
        f"{who} is editing this checkpoint; `save` or `close` it there, end that daemon with "
        "`kill` to go on with its edits here, or use --private"
    )


def _lock(folder: str, force: bool = False) -> locks.FolderLock:
    locations.make_private(os.path.dirname(folder))
    try:
        return locks.FolderLock(locations.make_private(folder), force)
    except locks.HeldError as error:
        raise _in_use(error.holder) from None


def _cut_torn_tail(folder: str) -> None:
    """Cut a journal at its first damaged frame. A copy is kept, as edits may follow that."""
    path = os.path.join(folder, "journal")
    _, end, torn = frame_file.read(path)
    if not torn:
        return
    progress.warn("the journal's last entry was incomplete, and was left out")
    kept = f"{folder}.{os.urandom(3).hex()}.torn"
    try:
        shutil.copyfile(path, kept)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(kept)
        raise
    os.truncate(path, end)


def take_over(session_id: str, checkpoint: Checkpoint, host: str) -> None:
    """Make the edits that another machine left at this path count as edits of this file."""
    base = Base.of(checkpoint)
    for summary in folders.with_edits(session_id):
        holder = summary.holder
        if host in (summary.host, holder and holder.host):
            lock, path = _lock(summary.folder, force=True), os.path.join(summary.folder, "journal")
            try:
                if not summary.is_for(base):
                    _cut_torn_tail(summary.folder)
                    frame_file.append(path, base.label)
                return
            finally:
                lock.release()
    raise NotFoundError(f"no edits from {host} wait for this file; see `graftd daemon status`")


class Journal:
    """One session's journal. Nothing is written until the first edit."""

    def __init__(self, session_id: str, checkpoint: Checkpoint, revision: int) -> None:
        self._id = session_id
        self._lock: locks.FolderLock | None = None
        self._saves: list[tuple[Node, Node]] = []
        self._checkpoint = checkpoint
        self._move_to(folder_for(session_id))
        self._base_on(checkpoint, revision)

    def _base_on(self, checkpoint: Checkpoint, revision: int) -> None:
        self._checkpoint, self._base = checkpoint, Base.of(checkpoint)
        self._spool = Spool(self._folder, checkpoint.root, self._saves, self._copies)
        self._header: dict[str, Any] = {
            "file": os.fsencode(checkpoint.path),
            "sources": self._base.versions,
            "revision": revision,
            "reader": READER_VERSION,
        }
        # All that has happened since, from which the journal can be written again.
        self._records: list[Record] = []
        self._unsaved = 0
        self._appendable = False

    def _move_to(self, folder: str) -> None:
        self._folder, self._path = folder, os.path.join(folder, "journal")
        self._copies = Copies(folder)
        self._spool = Spool(folder, self._checkpoint.root, self._saves, self._copies)

    def _refuse_if_others_have_edits(self) -> None:
        for summary in folders.with_edits(self._id):
            if summary.is_for(self._base) and not summary.is_saved_in(self._base):
                if holder := summary.holder:
                    raise _in_use(holder)
                raise ConflictError(
                    f"graftd on {summary.host or locations.host()} left unsaved edits of this "
                    "checkpoint after it was opened here; `recover` brings them back"
                )

    def _claim(self) -> None:
        """Lock a folder that holds no journal."""
        folder = folder_for(self._id)
        while self._lock is None:
            if not os.path.exists(os.path.join(folder, "journal")):
                lock = _lock(folder)
                if "journal" not in os.listdir(folder):
                    self._lock = lock
                    self._move_to(folder)
                    system.sync_folder(os.path.dirname(folder))
                    return
                lock.release()
            self._refuse_if_others_have_edits()
            folder = folder_for(f"{self._id}@{os.urandom(4).hex()}")

    def _check_lock(self) -> None:
        """Refuse if another daemon has taken the edits over. Start afresh if they were deleted."""
        if self._lock is None or self._lock.is_held:
            return
        # If the file has changed as well, the other daemon may have saved them.
        if self._unsaved and (os.path.exists(self._path) or not self._checkpoint.is_current):
            raise ConflictError(
                "another graftd daemon has taken over this session's unsaved edits; go on there "
                "and `close -f` here, or `save DEST` to keep this version too"
            )
        self.discard()

    def append(self, records: list[Record], unsaved: int) -> None:
        try:
            self._write(records, unsaved)
        except (OSError, ConflictError) as error:
            if self._lock is not None and not os.path.exists(self._path):
                self.discard()
            if unsaved:
                raise self._refusal("the edit was not made", error) from None
            # With nothing unsaved, having no journal is as good, and takes no room.
            if not self.discard():
                raise self._refusal("nothing was changed", error) from None
        self._records += records
        self._unsaved = unsaved

    def _refusal(self, outcome: str, error: OSError | Error) -> Error:
        if isinstance(error, Error):
            return error
        report = f". {folders.space_report()}" if error.errno in NO_SPACE else ""
        return DiskError(
            f"{outcome}, since the journal in {self._folder} cannot be written: "
            f"{error.strerror}{report}"
        )

    def _write(self, records: list[Record], unsaved: int) -> None:
        self._check_lock()
        if unsaved and not self._unsaved:
            self._refuse_if_others_have_edits()
        self._claim()
        if not self._appendable:
            records = self._records + records
        # An undo past a save may need all of the old file, which the state folder is not sized for.
        restores = any(isinstance(c, Restore) for record in records for c in record.changes)
        if restores and not urls.is_url(self._base.file):
            with contextlib.suppress(OSError):
                return self._write_frame(records, unsaved, os.path.dirname(self._base.file))
        return self._write_frame(records, unsaved, None)

    def _write_frame(self, records: list[Record], unsaved: int, overflow: str | None) -> None:
        try:
            self._spool.overflow = overflow
            frame = {"records": codec.encode(tuple(records), self._spool), "unsaved": unsaved}
            frame["reader"] = READER_VERSION  # the header may be an earlier version's
            self._spool.finish()
            self._confirm_lock()
            if self._appendable:
                frame_file.append(self._path, frame | self._base.label)
            else:
                frame_file.create(self._path, self._header, frame | self._base.label)
                folders.remove_save_marks(self._folder)
            self._appendable = True
            self._spool.keep()
            self._confirm_lock()
            for loan in self._spool.loans:
                self._copies.start(loan)
        finally:
            self._spool.reset()

    def _confirm_lock(self) -> None:
        """Raise if another daemon took the lock. It reads all that was written before that."""
        if self._lock is None or not self._lock.is_held:
            raise ConflictError("another graftd daemon took over this session's edits just now")

    def note_save(self, stamps: dict[str, Stamp]) -> None:
        """Record the files of a coming commit, so that a crash cannot make the edits twice."""
        self._check_lock()
        if self._lock is None or not os.path.exists(self._path):
            return
        saved = folders.versions(stamps)
        if self._appendable:
            with contextlib.suppress(OSError):
                return frame_file.append(self._path, {"saving": saved})
        # A full disk still takes a name: a second one for the lock, or else an empty file.
        lock, mark = (f"{self._folder}/{n}" for n in ("lock", folders.save_mark(saved)))
        try:
            try:
                os.link(lock, mark)
            except OSError:
                os.close(os.open(mark, os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError as error:
            raise self._refusal("only `save DEST` can be done", error) from None
        system.sync_folder(self._folder)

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
        self._check_lock()
        before = dict(vars(self))
        self._saves = []
        self._base_on(checkpoint, revision)
        self._unsaved = before["_unsaved"]
        try:
            self.append(records, len(records))
        except BaseException:
            has_journal = self._lock is not None and self._lock is before["_lock"]
            if not has_journal:
                self.discard()
                before |= {"_lock": None, "_appendable": False}
            vars(self).update(before)
            raise

    def discard(self) -> bool:
        """Remove the journal, if it is this session's. False if the disk refused."""
        self._copies.stop()
        try:
            if self._lock is not None and self._lock.is_held:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path)
                system.sync_folder(self._folder)
                folders.remove(self._folder)
        except OSError as error:
            progress.notice(f"the journal could not be removed: {from_os_error(error, self._path)}")
            self._appendable = False
            return False
        self._unlock()
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)  # NFS keeps a file that is open, and so its folder
        return True

    def release(self) -> None:
        """Leave the journal that `recover` found for a later session, and go on without it."""
        self._unlock()
        (self._header, self._records), self._unsaved = self._before_recovery, 0

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock, self._appendable = None, False

    def recover(self) -> Found | None:
        """Take over the journal that another daemon left, if it has unsaved edits of this file."""
        self._before_recovery = self._header, self._records
        for folder in folders.folders(self._id):
            if locks.is_ours(folder):
                continue
            summary = Summary.of(folder)
            if not summary.unsaved or summary.is_saved_in(self._base):
                self._clear_away(folder)
            elif summary.is_for(self._base):
                lock = _lock(folder)
                if Summary.of(folder) == summary and self.discard():
                    self._lock = lock
                    self._move_to(folder)
                    return self._read()._replace(has_begun_save=summary.has_begun_save)
                lock.release()
                raise _in_use(locks.Holder())
            elif not summary.holder:
                progress.warn(
                    f"{summary.host} left {counted(summary.unsaved, 'unsaved edit')} at this path, "
                    f"of another file or version; `recover {summary.host}` makes them on this one"
                )
        return None

    def _clear_away(self, folder: str) -> None:
        """Remove a journal that has nothing to recover, unless it is in use."""
        with contextlib.suppress(ConflictError, OSError):
            lock = _lock(folder)
            try:
                summary, path = Summary.of(folder), os.path.join(folder, "journal")
                if not summary.unsaved or summary.is_saved_in(self._base):
                    _cut_torn_tail(folder)
                    os.unlink(path)
                    folders.remove(folder)
            finally:
                lock.release()

    def _read(self) -> Found:
        try:
            (header, *frames), _, torn = frame_file.read(self._path)
        except (FormatError, ValueError):
            return Found(0, [], True, self.set_aside("it is damaged"))
        if any(frame.get("reader", 1) > READER_VERSION for frame in (header, *frames)):
            raise VersionError(
                f"{self._path} holds edits of the tree that a newer graftd reads from this file; "
                "upgrade to open them"
            )
        records: list[Record] = []
        try:
            for frame in frames:
                records += codec.decode(frame["records"], self._spool) if "records" in frame else ()
        except CancelledError:
            raise
        except (Error, LookupError, TypeError) as error:
            return Found(0, [], True, self.set_aside(f"its edits no longer fit the file ({error})"))
        self._header, self._records, self._unsaved = header, list(records), 1
        with contextlib.suppress(OSError):  # on a full disk, the next edit writes it all again
            if torn:
                _cut_torn_tail(self._folder)
            self._appendable = True
        same_files = header["sources"] == self._base.listed_as(header["sources"]).versions
        unchanged = [os.fsdecode(v[0]) for v in self._base.versions if v in header["sources"]]
        return Found(header["revision"], records, same_files, None, tuple(unchanged))

    def set_aside(self, reason: str) -> str:
        """Keep the journal that `recover` found under another name, and go on without it."""
        kept = folder_for(f"{self._id}.{os.urandom(3).hex()}.unreadable")
        self._copies.stop()
        os.rename(self._folder, kept)
        self.release()
        return f"unsaved edits could not be recovered: the journal is kept in {kept}, as {reason}"
