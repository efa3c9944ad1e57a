"""The process's table of open source files, with one entry for each version of a file.

An entry's descriptor is closed when it is idle or descriptors are scarce, and opened again by path
for the next read. A `Pin` keeps it open, so that the bytes outlast the file's name.
"""

import contextlib
import errno
import os
import resource
import stat
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from graftd_daemon.storage import output
from graftd_protocol.errors import Error, FormatError, SourceChangedError, from_os_error

_IDLE_ROUNDS = 6  # of `close_idle`
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
RELOAD_ADVICE = "`reload` reads the new file and replays your unsaved edits"

Reason = Literal["command", "borrowed", "undo", "edits"]  # for which a file is kept, weakest first


class Stamp(NamedTuple):
    """A file's version. ctime is left out, since chmod and rename move it too."""

    size: int
    modified: int
    inode: int
    device: int

    @staticmethod
    def of(status: os.stat_result) -> "Stamp":
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ino, status.st_dev)


class SourceRef(NamedTuple):
    """A location, and the version that is expected there. It means the same in every process."""

    path: str
    stamp: Stamp


class Descriptor:
    """An open file. It closes with its last reference, so never in the middle of a read."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, _close_number, number).atexit = False


def _close_number(number: int) -> None:
    _open.pop(number, None)
    with contextlib.suppress(OSError):
        os.close(number)


class _Link(NamedTuple):
    path: str
    remove: "weakref.finalize[[str], Entry]"


class Entry:
    """One version of one file, shared by everything in the process that reads it."""

    def __init__(self, ref: SourceRef) -> None:
        self.ref = ref
        self.descriptor: Descriptor | None = None
        self.idle_rounds = 0
        self.is_gone = False  # NFS drops a held file when another machine replaces or deletes it
        self.is_unnamed = False
        self.staged_at: str | None = None  # where it is until a commit renames it
        self.link: _Link | None = None  # a second name, which keeps it without a descriptor
        # The inode of a closed file can pass to a new one, and then only ctime tells them apart.
        self._ctime: int | None = None
        self.why_closed = "it was opened by another process"

    def matches(self, status: os.stat_result) -> bool:
        # Each machine numbers a shared disk in its own way, so the device is not compared.
        is_same = Stamp.of(status)[:3] == self.ref.stamp[:3] and not self.is_gone
        return is_same and self._ctime in (None, status.st_ctime_ns)

    @property
    def is_current(self) -> bool:
        """Whether the path still leads to this version."""
        try:
            status = os.stat(self.ref.path)
        except OSError:
            return False
        if not self.matches(status):
            return False
        if self.staged_at:
            self.staged_at = None
            self._ctime = None if self.descriptor else status.st_ctime_ns
        return True

    @property
    def location(self) -> str:
        if self.link:
            return self.link.path
        staged = self.staged_at
        return staged if staged and os.path.exists(staged) else self.ref.path

    @property
    def can_reopen(self) -> bool:
        return self.is_current or self.location != self.ref.path

    def attach(self, descriptor: Descriptor) -> None:
        self.descriptor, self._ctime, self.idle_rounds = descriptor, None, 0
        _open[descriptor.number] = weakref.ref(self)

    def open(self) -> Descriptor:
        """Return the descriptor, opening the file again if it is still this version."""
        if descriptor := self.descriptor:
            return descriptor
        fate = "changed on disk"
        try:
            descriptor, status = _open_path(self.location)
            with _lock:
                if self.matches(status):
                    self.attach(descriptor)
                    return descriptor
        except OSError as error:
            if error.errno not in _NOT_THERE:
                raise from_os_error(error, self.ref.path) from None
            fate = "was deleted or moved"
        raise SourceChangedError(
            f"{self.ref.path} {fate} after it was opened, and that version is out of reach, as "
            f"{self.why_closed}; {RELOAD_ADVICE}"
        )

    def close(self, why: str) -> None:
        if (descriptor := self.descriptor) and not self.is_unnamed:
            if not (self.staged_at or self.link):
                with contextlib.suppress(OSError):
                    self._ctime = os.fstat(descriptor.number).st_ctime_ns
            self.descriptor, self.why_closed = None, why

    def link_into(self, folder: str, name: str) -> None:
        os.makedirs(folder, 0o700, exist_ok=True)
        os.link(os.path.realpath(self.ref.path), path := os.path.join(folder, name))
        self.link, self._ctime = _Link(path, weakref.finalize(self, _unlink, path)), None


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
        os.rmdir(os.path.dirname(path))  # works once the last link has gone


class Need(NamedTuple):
    refs: frozenset[SourceRef]
    reason: Reason
    owner: str | None  # the path of the session that `close` would end it with


_lock = threading.RLock()
_entries: weakref.WeakValueDictionary[SourceRef, Entry] = weakref.WeakValueDictionary()
# Finalizers change these two, so they are only ever copied or changed in one step.
_open: dict[int, weakref.ref[Entry]] = {}
_needs: dict[int, Need] = {}
_retired: set[SourceRef] = set()
_linked: weakref.WeakSet[Entry] = weakref.WeakSet()
_crowded_out: weakref.WeakSet[Entry] = weakref.WeakSet()  # pinned, but closed for lack of room


class Pin:
    """Keeps files open for as long as both it and something that can read them exist."""

    def __init__(self, refs: Iterable[SourceRef], reason: Reason, owner: str | None = None) -> None:
        self.refs = frozenset(refs)
        _needs[id(self)] = Need(self.refs, reason, owner)
        weakref.finalize(self, _needs.pop, id(self), None).atexit = False

    def open(self) -> "Pin":
        """Open those of the files that are closed, as far as there is room."""
        _reopen([entry for ref in self.refs if (entry := _entries.get(ref))])
        return self


def _limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else 1 << 16


def _budget() -> int:
    """How many source files may be open. The rest is left for sockets, journals and outputs."""
    return _limit() // 2


def _open_entries() -> list[Entry]:
    return [entry for ref in _open.copy().values() if (entry := ref()) and entry.descriptor]


def _pinned() -> set[SourceRef]:
    return set().union(*(need.refs for need in _needs.copy().values()))


def _make_room(keep: int) -> None:
    """Close all but `keep` files: first the unpinned, then those of the largest pins."""
    needs = sorted(_needs.copy().values(), key=lambda need: len(need.refs))
    entries, rank = {entry.ref: entry for entry in _open_entries()}, dict[SourceRef, int]()
    for need in reversed(needs):
        rank |= dict.fromkeys(need.refs.intersection(entries), len(need.refs))
    why = f"the limit of {_limit():,} open files (`ulimit -n`) made graftd close it"
    for ref in sorted(entries, key=lambda ref: (ref in rank, -rank.get(ref, 0))):
        if len(_open) <= keep:
            return
        if ref not in rank:
            entries[ref].close(why)
        elif entries[ref].can_reopen:
            entries[ref].close(why)
            _crowded_out.add(entries[ref])


def _open_path(path: str) -> tuple[Descriptor, os.stat_result]:
    flags = os.O_RDONLY | os.O_NONBLOCK  # or else a named pipe would wait for a writer
    with _lock:
        if len(_open) >= (budget := _budget()):
            _make_room(budget * 3 // 4)
    try:
        descriptor = Descriptor(os.open(path, flags))
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        with _lock:
            _make_room(len(_open) // 2)
        descriptor = Descriptor(os.open(path, flags))
    return descriptor, os.fstat(descriptor.number)


def _reopen(entries: Iterable[Entry]) -> None:
    room, left = _budget() * 3 // 4, []
    for entry in entries:
        if entry.descriptor:
            continue
        if len(_open) >= room:
            left.append(entry)
            continue
        with contextlib.suppress(Error):  # a read reports it
            entry.open()
    with _lock:
        _crowded_out.update(left)


def entry_for(ref: SourceRef) -> Entry:
    """Return the entry of a version that another process has named. It opens at the first read."""
    with _lock:
        return _entries.setdefault(ref, Entry(ref))


def open_entry(path: str, number: int | None = None, staged_at: str | None = None) -> Entry:
    """Open the file at a path, or else take a copy of the descriptor of an unnamed one."""
    try:
        if number is None:
            descriptor, status = _open_path(staged_at or path)
        else:
            descriptor, status = Descriptor(os.dup(number)), os.fstat(number)
    except OSError as error:
        raise from_os_error(error, path) from None
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(f"{path} is not a regular file")
    ref = SourceRef(path, Stamp.of(status))
    with _lock:
        entry = _entries.get(ref)
        if entry is None or not entry.matches(status):
            entry = _entries[ref] = Entry(ref)
            entry.staged_at, entry.is_unnamed = staged_at, number is not None
        entry.attach(descriptor)
    return entry


def _close_unpinned(entries: Iterable[Entry], pinned: set[SourceRef]) -> None:
    for entry in entries:
        if entry.ref not in pinned:
            entry.close("graftd holds a file only while an edit or undo needs it")
    for entry in list(_linked):
        if entry.link and entry.ref not in pinned:
            entry.link.remove()
            entry.link = None
            _linked.discard(entry)


def retire(refs: Iterable[SourceRef] = ()) -> None:
    """Close files that a session is done with, and retry those that were pinned last time."""
    with _lock:
        _retired.update(refs)
        if _retired:
            _close_unpinned([e for e in _open_entries() if e.ref in _retired], _pinned())


def close_idle() -> None:
    """Close the unpinned files that have not been read since the last few calls of this."""
    with _lock:
        entries, pinned = _open_entries(), _pinned()
        for entry in entries:
            entry.idle_rounds += 1
        _close_unpinned((entry for entry in entries if entry.idle_rounds > _IDLE_ROUNDS), pinned)
        _retired.clear()
        if len(_open) >= _budget() * 3 // 4:
            return
        waiting = [entry for entry in _crowded_out if entry.ref in pinned]
        _crowded_out.clear()
    _reopen(waiting)


@contextlib.contextmanager
def replacing(folder: str, names: Iterable[str]) -> Iterator[None]:
    """Keep the pinned versions of files that a commit is about to replace or remove.

    Those for which there are no descriptors get hard links, in a hidden folder beside them.
    """
    paths = {os.path.join(folder, name) for name in names}
    with _lock:
        found = [_entries.get(ref) for ref in _pinned() if ref.path in paths]
        others = _open_entries()
    entries = [entry for entry in found if entry and not entry.link and entry.is_current]
    room = _budget() // 2
    if len(entries) + len(others) > room:
        room = max(room - sum(not entry.can_reopen for entry in others), 0)
    pins = [Pin([entry.ref], "undo") for entry in entries[:room]]  # small pins are closed last
    for entry in entries[:room]:
        with contextlib.suppress(Error):
            entry.open()
    hidden = output.temporary_path(folder)
    for number, entry in enumerate(entries[room:]):
        with contextlib.suppress(OSError), _lock:  # without links, an undo says what it lacks
            entry.link_into(hidden, str(number))
            _linked.add(entry)
    with contextlib.suppress(OSError):
        os.rmdir(hidden)  # only if no link could be made
    yield
    pins.clear()


def is_folder_of_links(name: str) -> bool:
    with _lock:
        return any(f"/{name}/" in entry.location for entry in _linked)


class Held(NamedTuple):
    """A deleted or replaced file whose disk space is still taken."""

    ref: SourceRef
    reason: Reason
    owner: str | None
    free: int  # bytes, on its disk


def _free_bytes(entry: Entry) -> int | None:
    """Return the free space on a file's disk, if only this process keeps the file."""
    descriptor, link = entry.descriptor, entry.link
    with contextlib.suppress(OSError):
        if link and os.stat(link.path).st_nlink == 1:
            disk = os.statvfs(link.path)
        elif descriptor and not entry.is_unnamed and not os.fstat(descriptor.number).st_nlink:
            disk = os.fstatvfs(descriptor.number)
        else:
            return None
        return disk.f_bavail * disk.f_frsize
    return None


def held() -> list[Held]:
    """List the files that only this process keeps, once for each session that needs them."""
    with _lock:
        entries = {*_open_entries(), *_linked}
    needs = sorted(_needs.copy().values(), key=lambda need: get_args(Reason).index(need.reason))
    needs, found = [need for need in needs if need.reason != "command"], []
    for entry in entries:
        if (free := _free_bytes(entry)) is not None:
            reasons = {need.owner: need.reason for need in needs if entry.ref in need.refs}
            found += [Held(entry.ref, reason, owner, free) for owner, reason in reasons.items()]
            if not reasons:
                found.append(Held(entry.ref, "command", None, free))
    return sorted(found, key=lambda file: file.ref)
