"""Where a save puts its files: list what is there, create files out of sight, and commit them."""

import contextlib
import errno
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.storage import commit, descriptors, lock, output, space, system
from graftd_daemon.storage.access import Access
from graftd_daemon.storage.commit import Commit, Record
from graftd_daemon.storage.lock import Claim
from graftd_daemon.storage.output import Output, Pieces, Portable
from graftd_daemon.storage.sources import Stamp, stamp_at
from graftd_protocol.errors import DiskError, SourceChangedError
from graftd_protocol.units import listed

if TYPE_CHECKING:
    from graftd_daemon.storage.remote.files import Remote

Writer = Callable[[Output], object]

_WRITERS = 4  # each has buffers of its own, and a disk gains little from more


class Receipt(NamedTuple):
    """A file that is written whole, and waits for the commit."""

    name: str
    path: str  # where it waits
    stamp: Stamp
    parts: tuple[str, ...] = ()  # in a bucket, the tags of those that were uploaded
    result: object = None  # of its writer


class Staged(Protocol):
    """A file to be written out of sight. It is plain data, so another process can write it."""

    def write(self, content: Writer, context: ReadContext, threads: int = ...) -> Receipt: ...


class StagedFile(NamedTuple):
    """A file to be written by any process that sees the disk. Each attempt has its own name."""

    name: str
    folder: str
    access: Access

    def write(self, content: Writer, context: ReadContext, threads: int = _WRITERS) -> Receipt:
        with contextlib.closing(Output(self.folder, context=context, threads=threads)) as file:
            result = content(file)
            file.finish()
            file.name(path := output.temporary_path(self.folder))
        self.access.apply(path)
        return Receipt(self.name, path, Stamp.of(os.stat(path)), result=result)


def write_all(files: Sequence[tuple[Staged, Writer]], context: ReadContext) -> list[Receipt]:
    """Write files, and return their receipts in order.

    Portable ones go to the executor. The rest are written here in turn, since an index may be made
    from what was written before it.
    """
    sent = {file: each for file, each in files if isinstance(each, Pieces | Portable)}
    shards = sum(isinstance(each, Pieces) and bool(each.tensors) for each in sent.values())
    threads = max(_WRITERS // max(shards, 1), 1)
    works = [
        partial(file.write, each.write if isinstance(each, Portable) else each, threads=threads)
        for file, each in sent.items()
    ]
    done = dict(zip(sent, context.run(works, _WRITERS), strict=True))
    for file, each in sent.items():
        if isinstance(each, Portable):
            each.then(done[file].result)
    return [done.get(file) or file.write(content, context) for file, content in files]


class Contents(NamedTuple):
    """The names that a save writes or removes, relative to its destination."""

    files: list[str]  # the last is the one that loaders start from
    superseded: list[str]
    amended: Collection[str] = ()  # of `files`, those that also speak of other checkpoints
    companions: Collection[str] = ()  # of `files`, those that are not weights


class Destination(ABC):
    """A place that takes the files of one save. Nothing shows there before the commit."""

    view: "Remote | None" = None  # of a bucket, as it will be with the files that were collected

    @abstractmethod
    def create(self, name: str, like: str | None) -> Staged:
        """Make room for a file, which is to be no more open than the local file `like`."""

    @abstractmethod
    def collect(self, receipts: list[Receipt]) -> None:
        """Make the written files ready to be read back. They stay out of sight."""

    @abstractmethod
    def commit(self, receipts: list[Receipt], guard: Callable[[], None]) -> None:
        """Shut other daemons out, call `guard`, and publish. Raises only if nothing was changed."""

    @abstractmethod
    def close(self) -> None:
        """Remove what is left out of sight."""


class LocalFolder(Destination):
    """A folder on a mounted file system. If it is not there yet, the commit creates it.

    Making one refuses a save that cannot work, and writes nothing.
    """

    def __init__(self, folder: str, contents: Contents, nbytes: int, like: str | None) -> None:
        self._folder, self._contents = folder, contents
        self._is_new = not os.path.lexists(folder)
        self._home = os.path.dirname(folder) if self._is_new else folder
        self._umask = progress.current().umask
        self._is_needed = False  # whether the next open must find the staging folder
        names = (*contents.files, *contents.superseded)
        self._before = {name: stamp_at(os.path.join(folder, name)) for name in names}
        self._in_one_step = len(contents.files) == 1 and not contents.superseded
        for name in () if self._in_one_step else names:
            if not commit.is_inside(folder, name):
                raise DiskError(f"cannot write {folder}/{name}: a link leads it out of the folder")
        if names and not os.access(self._home, os.W_OK):
            raise DiskError(f"cannot write in {self._home}: Permission denied, or a read-only disk")
        output.sweep(self._home)
        space.require(self._home, nbytes)
        self._staging = output.temporary_path(self._home)
        self._tree = os.path.join(self._staging, "new")
        self._like = like

    def _make_staging(self) -> None:
        if not os.path.isdir(self._staging):
            os.mkdir(self._staging, 0o700)
            self._make_folder(self._tree, self._like)

    def _make_folder(self, path: str, like: str | None) -> None:
        if not os.path.isdir(path):
            self._make_folder(os.path.dirname(path), like and os.path.dirname(like))
            os.mkdir(path)
            Access(self._umask & 0o077, like).apply(path)

    def create(self, name: str, like: str | None) -> StagedFile:
        self._make_staging()
        path = os.path.join(self._tree, name)
        self._make_folder(os.path.dirname(path), like and os.path.dirname(like))
        replaces: str | None = os.path.join(self._folder, name)
        if self._before[name] is None and name not in self._contents.companions:
            # New shards take the place of the old ones, whatever their names.
            shards = (n for n in self._contents.superseded if not n.endswith(".json"))
            old = [(stamp.size, n) for n in shards if (stamp := self._before[n])]
            replaces = os.path.join(self._folder, max(old)[1]) if old else None
        return StagedFile(name, self._staging, Access(self._umask, like, replaces))

    def collect(self, receipts: list[Receipt]) -> None:
        """Put the attempts that counted in their places. Any others go with the staging folder."""
        for number, receipt in enumerate(receipts):
            os.rename(receipt.path, path := os.path.join(self._tree, receipt.name))
            stamp = Stamp.of(os.stat(path))  # as this machine numbers the disk
            if stamp.size != receipt.stamp.size:
                raise OSError(errno.EIO, f"{receipt.name} has another size than its writer saw")
            receipts[number] = receipt._replace(path=path, stamp=stamp)

    def commit(self, receipts: list[Receipt], guard: Callable[[], None]) -> None:
        if not self._before:
            guard()
            return
        self._make_staging()
        with contextlib.ExitStack() as stack:
            claim = stack.enter_context(lock.held(self._home, self._staging))
            self._finish_interrupted(claim)
            guard()
            self._require_unchanged()
            claim.renew()
            progress.current().uninterruptible()
            stack.enter_context(descriptors.replacing(self._folder, self._before))
            if self._is_new:
                if self._rename_folder():
                    return
                self._move_staging_inside(receipts)
                claim = stack.enter_context(lock.held(self._folder, self._staging))
                self._require_unchanged()
            if self._in_one_step:
                self._rename_file(receipts[0])
                return
            try:
                Commit(claim, self._record(receipts)).run()
            finally:
                self._is_needed = os.path.lexists(os.path.join(self._folder, output.PENDING))

    def _finish_interrupted(self, claim: Claim) -> None:
        try:
            commit.finish_interrupted(self._home, claim)
        except DiskError:
            # A folder has room for one record, and these two kinds of commit need none.
            if not (self._is_new or self._in_one_step):
                raise

    def _require_unchanged(self) -> None:
        changed = [
            name
            for name, stamp in self._before.items()
            if stamp_at(os.path.join(self._folder, name)) not in (stamp, None)
        ]
        if changed:
            raise SourceChangedError(
                f"another program wrote {listed(changed)} in {self._folder} during this save, so "
                "nothing was changed; your edits are kept"
            )

    def _record(self, receipts: list[Receipt]) -> Record:
        contents = self._contents
        new = {receipt.name: commit.version_at(receipt.path) for receipt in receipts}
        return Record(
            os.path.basename(self._staging),
            [name for name in contents.files if name not in contents.amended],
            contents.superseded,
            [name for name in contents.files if name in contents.amended],
            list(contents.companions),
            {
                name: [commit.version_at(os.path.join(self._folder, name)), new.get(name)]
                for name in self._before
            },
        )

    def _rename_file(self, receipt: Receipt) -> None:
        path = os.path.join(self._folder, receipt.name)
        os.rename(receipt.path, path)
        _sync_after_commit(os.path.dirname(path))

    def _rename_folder(self) -> bool:
        """Give the staged folder its name. False where folders cannot be renamed, as on gcsfuse."""
        for parent, _, _ in os.walk(self._tree):
            system.sync_folder(parent)
        if os.path.lexists(self._folder):
            raise FileExistsError(errno.EEXIST, "another program created it during this save")
        try:
            os.rename(self._tree, self._folder)
        except OSError:
            return False
        _sync_after_commit(self._home)
        return True

    def _move_staging_inside(self, receipts: list[Receipt]) -> None:
        """Create the folder, and carry on as if it had been there, by renaming only files."""
        os.mkdir(self._folder, 0o700)
        outside, tree = self._staging, self._tree
        self._home, self._staging = self._folder, output.temporary_path(self._folder)
        self._tree = os.path.join(self._staging, "new")
        try:
            with contextlib.suppress(OSError):
                shutil.copymode(tree, self._folder)
            os.mkdir(self._staging, 0o700)
            for parent, _, _ in os.walk(tree):
                os.mkdir(twin := self._tree + parent.removeprefix(tree))
                with contextlib.suppress(OSError):
                    shutil.copymode(parent, twin)
            for number, receipt in enumerate(receipts):
                receipts[number] = receipt._replace(path=os.path.join(self._tree, receipt.name))
                os.rename(receipt.path, receipts[number].path)
        finally:
            output.remove(outside)

    def close(self) -> None:
        if not self._is_needed:
            output.remove(self._staging)
            if self._is_new and self._home == self._folder:
                with contextlib.suppress(OSError):  # it is empty only if the commit failed
                    os.rmdir(self._folder)


def _sync_after_commit(folder: str) -> None:
    try:
        system.sync_folder(folder)
    except OSError as error:
        progress.warn(f"the save is committed, but a power cut could still undo it ({error})")
