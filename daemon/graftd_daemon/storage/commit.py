"""Replace several files of a folder so that a loader gets the old checkpoint, the new, or an error.

The new files wait in `new/` of a hidden staging folder. With the folder's lock held:

    1. write the record, `.graftd-pending`; from here on, the next open would finish the commit
    2. replace the entry file, which loaders start from, by a placeholder that none can parse
    3. move the old files to `old/` in the staging folder, and the new ones into place
    4. replace the placeholder by the new entry file
    5. replace the amended files, such as TensorFlow's list of checkpoints, and remove the record

Were the entry file merely absent, a loader would fall back on another file or take whatever shards
it found. No step touches a file that the record does not name, and each is safe to repeat.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.storage import lock, output, system
from graftd_daemon.storage.lock import Claim
from graftd_daemon.storage.sources import stamp_at
from graftd_protocol.errors import ConflictError, DiskError
from graftd_protocol.units import listed

_PLACEHOLDER = (
    b"graftd was stopped while it saved this checkpoint. Nothing is lost: to finish the save, "
    b"open the checkpoint with graftd, as in `graftd PATH ls`.\n"
)
# Where earlier releases kept a commit's new files, and the list of them.
EARLIER_STAGING, _EARLIER_MANIFEST = ".graftd-commit", ".graftd-manifest"

Version = list[int] | None


def version_at(path: str) -> Version:
    """A file's size and time, which unlike its inode are the same from every host."""
    stamp = stamp_at(path)
    return [stamp.size, stamp.modified] if stamp else None


def is_placeholder(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.getsize(path) == len(_PLACEHOLDER):
            with open(path, "rb") as file:
                return file.read() == _PLACEHOLDER
    return False


class Record(NamedTuple):
    """What a commit does. Names are relative to the folder."""

    staging: str
    files: list[str]  # the last is the entry file
    superseded: list[str]
    amended: list[str]  # files that are replaced once the checkpoint is whole
    companions: list[str]  # files that are not weights, so another program's version can stay
    versions: dict[str, list[Version]]  # of each name, the old and the new


class Commit:
    def __init__(self, claim: Claim, record: Record) -> None:
        self._claim, self._record = claim, record
        self._folder = claim.folder
        self._staging = os.path.join(claim.folder, record.staging)
        self._pending = os.path.join(claim.folder, output.PENDING)
        self._undo: list[Callable[[], object]] = []

    def _at(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _new(self, name: str) -> str:
        return os.path.join(self._staging, "new", name)

    def _old(self, name: str) -> str:
        path = os.path.join(self._staging, "old", name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return path

    def _move(self, source: str, target: str) -> None:
        self._claim.renew()
        os.rename(source, target)
        self._undo.append(lambda: os.rename(target, source))

    def _small_file(self, name: str, content: bytes, mode: int) -> str:
        path = os.path.join(self._staging, name)
        with open(path, "wb") as file:
            file.write(content)
            file.flush()
            system.sync_file(file.fileno())
        with contextlib.suppress(OSError):
            os.chmod(path, mode)
        return path

    def _make_parent(self, name: str) -> None:
        if (parent := os.path.dirname(name)) and not os.path.isdir(self._at(parent)):
            self._make_parent(parent)
            os.mkdir(self._at(parent), 0o700)
            self._undo.append(lambda: os.rmdir(self._at(parent)))
            with contextlib.suppress(OSError):
                shutil.copymode(self._new(parent), self._at(parent))

    def _sync(self) -> None:
        names = (*self._record.files, *self._record.superseded)
        for parent in {"", *map(os.path.dirname, names)}:
            if os.path.isdir(self._at(parent)):
                system.sync_folder(self._at(parent))

    def _block(self, entry: str) -> None:
        """Put the placeholder at the entry file's name, with no moment at which it is free."""
        path = self._at(entry)
        if is_placeholder(path):
            return
        self._make_parent(entry)
        # A trainer that writes over the placeholder keeps its mode.
        mode = os.stat(self._new(entry)).st_mode & 0o777
        placeholder = self._small_file("placeholder", _PLACEHOLDER, mode | 0o600)
        if not os.path.lexists(path):
            self._move(placeholder, path)
            return
        old = self._old(entry)
        with contextlib.suppress(OSError):  # without hard links, a commit can only go forward
            os.link(path, old, follow_symlinks=False)
        self._claim.renew()
        os.rename(placeholder, path)
        self._undo.append(lambda: os.rename(old, path))

    def _switch(self, spared: list[str]) -> None:
        """Steps 2 to 4. A file that has left `new/` is in place already."""
        record = self._record
        waiting = [n for n in record.files if n not in spared and os.path.lexists(self._new(n))]
        for entry in waiting[-1:]:
            self._block(entry)
            self._sync()
        for name in (*record.superseded, *waiting[:-1]):
            if name not in spared and os.path.lexists(self._at(name)):
                self._move(self._at(name), self._old(name))
        for name in waiting:
            if name == waiting[-1]:
                self._sync()
            self._make_parent(name)
            self._move(self._new(name), self._at(name))

    def _conclude(self, spared: list[str]) -> None:
        self._sync()
        for name in self._record.amended:
            if name not in spared and os.path.lexists(self._new(name)):
                self._move(self._new(name), self._at(name))
                self._sync()
        os.unlink(self._pending)

    def _roll_back(self) -> bool:
        """Retrace the steps, through states that can all be finished. Returns whether it worked."""
        entries = self._record.files[-1:]
        had_entry = any(self._record.versions[name][0] for name in entries)
        try:
            is_blocked = any(is_placeholder(self._at(name)) for name in entries)
            if is_blocked and had_entry and not os.path.lexists(self._old(entries[0])):
                return False
            for step in reversed(self._undo):
                self._claim.renew()
                step()
        except (OSError, ConflictError):
            return False
        return True

    def run(self) -> None:
        """Commit. Raises only if nothing was changed."""
        content = json.dumps(self._record._asdict()).encode()
        record = self._small_file("record", content, 0o600)
        for parent, _, _ in os.walk(self._staging):
            system.sync_folder(parent)
        self._move(record, self._pending)
        try:
            system.sync_folder(self._folder)
            self._switch([])
        except (OSError, ConflictError) as error:
            if self._roll_back():
                raise
            progress.warn(
                f"the save is committed, but its files are not all in place ({error}), so it does "
                "not load yet; once that is fixed, opening it with graftd finishes the save"
            )
            return
        try:
            self._conclude([])
        except (OSError, ConflictError) as error:
            progress.notice(f"the save is committed; the next open will tidy up after it ({error})")

    def resume(self) -> None:
        """Finish the commit of a daemon that died, around what other programs wrote since."""
        record = self._record
        theirs = [
            name
            for name, versions in record.versions.items()
            if version_at(self._at(name)) not in (None, *versions)
            and not is_placeholder(self._at(name))
        ]
        if not record.files or os.path.lexists(self._new(record.files[-1])):
            if weights := [n for n in theirs if n not in (*record.companions, *record.amended)]:
                for name in record.files[-1:]:
                    if is_placeholder(self._at(name)):
                        os.unlink(self._at(name))
                os.rename(self._pending, os.path.join(self._staging, output.GIVEN_UP))
                _notice_given_up(self._staging, weights)
                return
            self._switch(theirs)
            kept = f", except for {listed(theirs)}, which changed since" if theirs else ""
            progress.notice(f"a save in {self._folder} was cut short, and is now finished{kept}")
        self._conclude(theirs)
        output.remove(self._staging)


def _notice_given_up(staging: str, theirs: list[str]) -> None:
    progress.warn(
        f"a save was cut short, and another program has written {listed(theirs)} since, so it is "
        f"not finished; the files that it had not moved are in {staging}, which you can delete"
    )


def is_inside(folder: str, name: str) -> bool:
    """Whether a name is that of a file in the folder or below it, past any symbolic links."""
    path = os.path.join(folder, name)
    parent = os.path.realpath(os.path.dirname(path))
    top = os.path.realpath(folder)
    return os.path.commonpath([top, parent]) == top and not os.path.isdir(path)


def _trusted(path: str, folder: str) -> Any:
    """The content of a record. One that a stranger left in a shared folder is not obeyed."""
    owner = os.lstat(path).st_uid
    if owner not in (os.geteuid(), os.stat(folder).st_uid):
        raise ValueError(f"it belongs to user {owner}")
    if not os.path.isfile(path) or not is_inside(folder, path):
        raise ValueError("its record is not a file of the folder")
    with open(path, "rb") as file:
        return json.load(file)


def _require_inside(folder: str, names: list[str]) -> None:
    """A record that came with a download must not reach anything else."""
    for name in names:
        if os.path.isabs(name) or ".." in name.split("/") or not is_inside(folder, name):
            raise ValueError(f"it names {name!r}, which is not a file of the folder")


def _resume(claim: Claim) -> None:
    folder = claim.folder
    record = Record(**_trusted(os.path.join(folder, output.PENDING), folder))
    names = [*record.files, *record.superseded, *record.amended]
    if not output.is_temporary(record.staging):
        raise ValueError("its record is damaged")
    staged = [f"{record.staging}/{side}/{name}" for side in ("new", "old") for name in names]
    own = [f"{record.staging}/{name}" for name in ("placeholder", output.GIVEN_UP)]
    _require_inside(folder, names + staged + own)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, own[0]))
    Commit(claim, record).resume()


def _resume_earlier(claim: Claim) -> None:
    """Earlier releases removed the entry file first, and recorded only names."""
    folder, staging = claim.folder, os.path.join(claim.folder, EARLIER_STAGING)
    manifest = os.path.join(staging, _EARLIER_MANIFEST)
    files, superseded = _trusted(manifest, folder)
    _require_inside(folder, files + superseded + [f"{EARLIER_STAGING}/{name}" for name in files])
    began = os.stat(manifest).st_mtime_ns
    waiting = [name for name in files if os.path.lexists(os.path.join(staging, name))]
    stamps = {name: stamp_at(os.path.join(folder, name)) for name in files + superseded}
    theirs = [name for name, stamp in stamps.items() if stamp and stamp.modified > began]
    if waiting and theirs:
        os.unlink(manifest)
        _notice_given_up(staging, theirs)
        return
    for name in (waiting[-1], *superseded) if waiting else ():
        output.remove(os.path.join(folder, name))
    for name in waiting:
        system.sync_folder(folder)
        os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        os.rename(os.path.join(staging, name), os.path.join(folder, name))
    system.sync_folder(folder)
    output.remove(staging)


def finish_interrupted(folder: str, claim: Claim | None = None) -> None:
    """Finish any commit that was cut short in a folder, or wait for one that is under way."""
    records = {output.PENDING: _resume, f"{EARLIER_STAGING}/{_EARLIER_MANIFEST}": _resume_earlier}
    for name, resume in records.items():
        if not os.path.lexists(path := os.path.join(folder, name)):
            continue
        try:
            with contextlib.nullcontext(claim) if claim else lock.held(folder) as holder:
                if os.path.lexists(path):
                    resume(holder)
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise DiskError(
                f"a save in {folder} was cut short, and cannot be finished: {error}. Open it with "
                f"graftd as the user who saved it, with write access; removing {name} gives it up"
            ) from None
