"""The folders that journals are kept in, and which file each journal's edits belong to.

Machines may share the state folder, and one path may name a different file on each. So a path can
have several journals: the first in `sessions/ID`, and others in `sessions/ID@RANDOM`.
"""

import contextlib
import errno
import glob
import hashlib
import os
import shutil
from collections import Counter
from typing import Any, NamedTuple

from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.sessions.journal import frame_file
from graftd_daemon.sessions.versions import earlier_sources
from graftd_daemon.storage.sources import SourceFile, Stamp
from graftd_protocol import locations, locks, urls
from graftd_protocol.errors import Error
from graftd_protocol.units import format_size

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_ANY_SESSION = "?" * 16

Versions = list[list[Any]]


def folder_for(name: str) -> str:
    return os.path.join(locations.state_folder(), "sessions", name)


def versions(stamps: dict[str, Stamp]) -> Versions:
    """List each file's name, size and time. A restart may change inode and device numbers."""
    return sorted([os.fsencode(name), stamp.size, stamp.modified] for name, stamp in stamps.items())


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


class Base(NamedTuple):
    """The files that a session's edits start from, as this machine sees them."""

    file: str
    versions: Versions
    inodes: str  # NFS shows every machine the same numbers, and a copy has others
    earlier: "Base | None" = None  # the same files, as version 0.1.0 listed them

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Base":
        def over(sources: tuple[SourceFile, ...]) -> Base:
            stamps = {checkpoint.file_name(source.path): source.stamp for source in sources}
            inodes = _digest(sorted(stamp.inode for stamp in stamps.values()))
            return Base(checkpoint.path, versions(stamps), inodes)

        return over(checkpoint.sources)._replace(earlier=over(earlier_sources(checkpoint)))

    def listed_as(self, listed: Versions) -> "Base":
        """This base in the form that a journal's header has it, for comparing the two."""
        return self.earlier if self.earlier and self.earlier.versions == listed else self

    @property
    def label(self) -> dict[str, str]:
        """What a frame says about where it was written."""
        return {"host": locations.host(), "inodes": self.inodes}


def save_mark(saved: Versions) -> str:
    """A file name that notes a save of these files, for when there is no room for a frame."""
    times = [modified for _, _, modified in saved] or [0]
    return f"saving_{min(times)}_{max(times)}_{_digest(saved)}"


def _save_marks(folder: str) -> list[str]:
    return glob.glob("saving_*_*_*", root_dir=folder)


def remove_save_marks(folder: str) -> None:
    for mark in _save_marks(folder):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, mark))


class Summary(NamedTuple):
    """What a journal says about itself. One that cannot be read counts as holding an edit."""

    folder: str
    file: str | None = None
    unsaved: int = 1
    versions: Versions = []  # noqa: RUF012
    saves: tuple[Versions, ...] = ()
    host: str | None = None  # the machine of its last edit, unless that is this one
    inodes: str = ""

    @staticmethod
    def of(folder: str) -> "Summary":
        try:
            header, *frames = frame_file.read(os.path.join(folder, "journal"))[0]
            last = {key: value for frame in frames for key, value in frame.items()}
            return Summary(
                folder,
                os.fsdecode(header["file"]),
                last.get("unsaved", 1),
                header["sources"],
                tuple(frame["saving"] for frame in frames if frame.get("saving")),
                None if last.get("host") == locations.host() else last.get("host"),
                last.get("inodes", ""),
            )
        except FileNotFoundError:
            return Summary(folder, unsaved=0)
        except (Error, OSError, AttributeError, LookupError, TypeError, ValueError):
            return Summary(folder)

    @property
    def holder(self) -> locks.Holder | None:
        return locks.holder(self.folder)

    @property
    def has_begun_save(self) -> bool:
        """Whether a save of the edits got as far as its commit, which may or may not have ended."""
        return bool(self.saves or _save_marks(self.folder))

    def is_saved_in(self, base: Base) -> bool:
        """Whether these files are what a save of the edits wrote."""
        if self.versions == base.versions:
            return False
        for mark in _save_marks(self.folder):
            first, last = map(int, mark.split("_")[1:3])
            written = [version for version in base.versions if first <= version[2] <= last]
            if written and mark == save_mark(written):
                return True
        return any(all(version in base.versions for version in files) for files in self.saves)

    def is_for(self, base: Base) -> bool:
        """Whether the edits are of these files. Another machine must have seen the same inodes."""
        if self.host is None or urls.is_url(base.file) or self.is_saved_in(base):
            return True
        base = base.listed_as(self.versions)
        return (self.versions, self.inodes) == (base.versions, base.inodes)


def folders(session_id: str = _ANY_SESSION) -> list[str]:
    """List the folders that hold a journal."""
    start = os.path.join(glob.escape(folder_for("")), session_id)
    found = glob.glob(f"{start}/journal") + glob.glob(f"{start}@*/journal")
    return sorted(map(os.path.dirname, found))


def with_edits(session_id: str = _ANY_SESSION) -> list[Summary]:
    """The journals with unsaved edits, but for those that this daemon's sessions have open."""
    others = (folder for folder in folders(session_id) if not locks.is_ours(folder))
    return [summary for summary in map(Summary.of, others) if summary.unsaved]


def remove(folder: str) -> None:
    """Remove a journal's folder, and the copies elsewhere that it links to."""
    for link in glob.glob(os.path.join(glob.escape(folder), "spool-*")):
        with contextlib.suppress(OSError):
            if os.readlink(link).endswith(os.path.basename(link)):
                os.unlink(os.readlink(link))
    shutil.rmtree(folder, ignore_errors=True)


def space_report() -> str:
    """How full the state folder's disk is, and how much of that is graftd's doing."""
    state, sizes = locations.state_folder(), Counter[str]()
    for path in glob.glob(os.path.join(glob.escape(folder_for("")), "*", "*")):
        with contextlib.suppress(OSError):
            sizes[os.path.dirname(path)] += os.lstat(path).st_size
    report = f"The disk of {state} has {format_size(shutil.disk_usage(state).free)} free"
    report += f", and graftd's journals take {format_size(sizes.total())} of it"
    for folder, size in sizes.most_common(1):
        is_set_aside = folder.endswith(".unreadable")
        file = None if is_set_aside else Summary.of(folder).file
        if size and (file or is_set_aside):
            what = f"the edits of {file}" if file else f"{folder}, which was set aside"
            report += f" ({format_size(size)} for {what})"
    return f"{report}. Make room there, or `save` and then set GRAFTD_HOME to a larger disk"
