"""A folder in a bucket as the place of a save."""

import contextlib
from collections.abc import Callable
from functools import cached_property

from graftd_daemon.storage import places
from graftd_daemon.storage.destination import Contents, Destination, Receipt
from graftd_daemon.storage.remote import waits
from graftd_daemon.storage.remote.buckets import ANY, bucket_of
from graftd_daemon.storage.remote.commit import Record, Staging, remove
from graftd_daemon.storage.remote.files import Remote, RemoteFile
from graftd_daemon.storage.remote.upload import StagedObject
from graftd_protocol.errors import DiskError, Error


class BucketFolder(Destination):
    """Making one notes the versions that the save may replace, and writes nothing.

    `sizes` are estimates for the files. Once they are written, `view` is the folder as it will be.
    """

    view: Remote

    def __init__(self, folder: str, contents: Contents, sizes: dict[str, int]) -> None:
        self._folder, self._contents, self._sizes = folder, contents, sizes
        self._bucket = bucket_of(folder)
        names = [*contents.files, *contents.superseded]
        for url in (urls := [f"{folder}/{name}" for name in names]):
            places.require_plain(url)
        self._before = dict(zip(names, self._bucket.infos(urls), strict=True))
        self._staging: Staging | None = None
        self.view = Remote(folder)

    @cached_property
    def _objects(self) -> dict[str, StagedObject]:
        names = self._contents.files
        olds = {name: old for name, old in self._before.items() if old}
        largest = max(olds.values(), key=lambda old: old.size, default=None)
        likes = [(old := olds.get(name, largest)) and old.for_successor for name in names]
        staging = Staging.begin(self._folder, Record(names, self._contents.superseded, list(olds)))
        self._staging = staging
        targets = [(staging.hidden("new", name), staging.mark(name)) for name in names]
        uploads = staging.begin_uploads(
            [(*pair, like) for pair, like in zip(targets, likes, strict=True)]
        )
        return {
            name: StagedObject(name, url, upload, mark, self._sizes[name])
            for name, (url, mark), upload in zip(names, targets, uploads, strict=True)
        }

    def create(self, name: str, like: str | None) -> StagedObject:
        return self._objects[name]

    def collect(self, receipts: list[Receipt]) -> None:
        def complete(receipt: Receipt) -> RemoteFile:
            assert self._staging
            self._staging.complete(
                receipt.path, self._objects[receipt.name].upload, receipt.parts, ANY
            )
            file = RemoteFile(self._bucket, f"{self._folder}/{receipt.name}", receipt.path)
            if file.size != receipt.stamp.size:
                raise DiskError(
                    f"{receipt.stamp.size:,} bytes of {file.path} were sent, and the store has "
                    f"{file.size:,}"
                )
            return file

        self.view.staged = {f"{self._folder}/{name}": None for name in self._contents.superseded}
        self.view.staged |= {file.path: file for file in waits.each(complete, receipts)}

    def commit(self, receipts: list[Receipt], guard: Callable[[], None]) -> None:
        if self._staging is None:
            guard()
            remove(self._folder, self._before)
            return
        self._staging.commit(self._before, guard)
        files, self.view.staged = self.view.staged, {}
        for file in filter(None, files.values()):
            file.changed = True  # unless it is seen in its place; a session then opens it again

        def find(receipt: Receipt) -> None:
            file, info = files[url := f"{self._folder}/{receipt.name}"], self._bucket.info(url)
            if file and info and info.mark == self._objects[receipt.name].mark:
                file.published(info.version, info.mark)
                file.changed = False

        with contextlib.suppress(Error):
            waits.each(find, receipts)

    def close(self) -> None:
        if self._staging:
            self._staging.close()
