"""Replace objects of a folder so that a loader gets the old checkpoint, the new, or an error.

The new objects wait in `new/` of a hidden staging folder. A single one is published by one
conditional copy. For several:

    1. copy those that will be replaced or removed to `old/`
    2. replace the entry file, which loaders start from, by a placeholder that none can parse
    3. remove the superseded objects, and publish the new ones
    4. replace the placeholder by the new entry file, which commits

Each write names the version that it replaces, so the placeholder is also the lock. While it is
there the save can be rolled back, by its daemon or by the next one to open the folder.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from graftd_daemon.core import progress
from graftd_daemon.storage import output, places
from graftd_daemon.storage.remote import waits
from graftd_daemon.storage.remote.buckets import ANY, ChangedError, Info, bucket_of, changed
from graftd_daemon.storage.remote.failures import RefusedError
from graftd_daemon.storage.remote.upload import copied_spans
from graftd_protocol.errors import ConflictError, DiskError, Error, NotFoundError

_PLACEHOLDER = (
    b"graftd is saving this checkpoint, or was stopped while it did. Nothing is lost: to get "
    b"the earlier one back, open it with graftd, as in `graftd URL ls`.\n"
)
_PATIENCE_SECONDS = 10
_DEAD_SECONDS = 600  # a placeholder this old has no daemon behind it
_ABANDONED_SECONDS = 7 * 24 * 3600
_MOST_RECORD_BYTES = 64 << 20
_SMALL = 256 << 10  # bytes, of an object that is not worth copying in parts

_running: set[str] = set()  # the staging folders of this process's saves


class Record(msgspec.Struct):
    """What another daemon needs to clear a save away. Names are relative to the folder."""

    files: list[str]  # the last is the entry file
    superseded: list[str]
    replaced: list[str]  # those of both that were there before
    uploads: list[tuple[str, str]] = []  # that may be open: a name, and the upload's identifier


class Copy(NamedTuple):
    """A copy that is ready to appear in one quick step."""

    source: Info
    url: str
    mark: str
    upload: str | None
    tags: list[str]


def _spans_of(source: Info) -> list[range] | list[None]:
    """The parts to copy an object in. S3 takes no range of a small one, so one part is None."""
    spans = copied_spans(0, source.size)
    return spans if len(spans) > 1 else [None]


def _unchanged(folder: str, before: dict[str, Info | None]) -> dict[str, Info | None]:
    """Look at the objects again. Some may be gone, and none may have been written."""
    infos = bucket_of(folder).infos([f"{folder}/{name}" for name in before])
    for now, old in zip(infos, before.values(), strict=True):
        if now and now.version != (old.version if old else None):
            raise changed(now.url)
    return dict(zip(before, infos, strict=True))


def remove(folder: str, before: dict[str, Info | None]) -> None:
    """Commit a save that writes nothing. What it removes is no part of the weights."""
    urls = [now.url for now in _unchanged(folder, before).values() if now]
    progress.current().uninterruptible()
    waits.each(bucket_of(folder).delete, urls)


class Staging:
    """The hidden folder of one save."""

    def __init__(self, folder: str, name: str, record: Record) -> None:
        self._folder, self._name, self._record = folder, name, record
        self._bucket = bucket_of(folder)
        self._is_needed = False  # for a rollback that is still to come

    @staticmethod
    def begin(folder: str, record: Record) -> "Staging":
        _running.add(name := output.temporary_path(""))
        return Staging(folder, name, record)

    def _at(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def hidden(self, side: str, name: str) -> str:
        return self._at(f"{self._name}/{side}/{name}")

    def mark(self, name: str) -> str:
        """What the new file of this name is marked with. The placeholder has no name."""
        return hashlib.sha256(ascii((self._name, name)).encode()).hexdigest()[:32]

    def _infos(self, names: list[str], side: str | None = None) -> dict[str, Info | None]:
        urls = [self.hidden(side, name) if side else self._at(name) for name in names]
        return dict(zip(names, self._bucket.infos(urls), strict=True))

    def begin_uploads(self, targets: list[tuple[str, str, Info | None]]) -> list[str]:
        """Begin an upload for each URL, with a mark and an object to take settings from."""

        def begin(target: tuple[str, str, Info | None]) -> str:
            upload = self._bucket.begin_upload(*target)
            self._record.uploads.append((target[0].removeprefix(self._at("")), upload))
            return upload

        uploads = waits.each(begin, targets)
        if uploads:
            content = msgspec.json.encode(self._record)
            self._bucket.put(self._at(f"{self._name}/record"), content, "record", ANY)
        return uploads

    def complete(self, url: str, upload: str, tags: Iterable[str], expected: str | None) -> None:
        self._bucket.complete(url, upload, list(tags), expected)
        self._record.uploads.remove((url.removeprefix(self._at("")), upload))

    def _prepare(self, wanted: list[tuple[Info, str, str]]) -> list[Copy]:
        """Do the slow part of copying each object to a URL, with a mark. Nothing shows yet."""
        in_parts = self._bucket.copies_ranges
        large = [(url, mark, old) for old, url, mark in wanted if in_parts and old.size > _SMALL]
        uploads = dict(zip([url for url, *_ in large], self.begin_uploads([*large]), strict=True))
        parts = [
            (url, uploads[url], number, source.url, source.version, span)
            for url, _, source in large
            for number, span in enumerate(_spans_of(source), 1)
        ]
        copies = {url: Copy(old, url, mark, uploads.get(url), []) for old, url, mark in wanted}
        task, sizes = progress.current(), {url: old.size for url, _, old in large}
        task.begin("copying on the server", sum(sizes.values()))

        def copy_part(part: tuple[str, str, int, str, str, range | None]) -> str:
            tag = self._bucket.copy_part(*part)
            task.done += len(part[-1] or range(sizes[part[0]]))
            return tag

        tags = waits.each(copy_part, parts)
        for part, tag in zip(parts, tags, strict=True):
            copies[part[0]].tags.append(tag)
        return list(copies.values())

    def _publish(self, copy: Copy, replaced: Info | None) -> None:
        expected = replaced.version if replaced else None
        try:
            if copy.upload:
                self.complete(copy.url, copy.upload, copy.tags, expected)
            else:
                self._bucket.copy(copy.source, copy.url, copy.mark, expected)
        except Error:
            # If only the answer was lost, the second try was refused for what the first did.
            if not ((now := self._bucket.info(copy.url)) and now.mark == copy.mark):
                raise

    def commit(self, before: dict[str, Info | None], guard: Callable[[], None]) -> None:
        """Publish in place of the objects `before`. An error says so if it leaves a change."""
        files, superseded = self._record.files, self._record.superseded
        is_one_step = len(files) == 1 and not superseded
        olds = [] if is_one_step else [(name, old) for name, old in before.items() if old]
        backups = self._prepare([(old, self.hidden("old", n), old.mark) for n, old in olds])
        waits.each(lambda copy: self._publish(copy, None), backups)
        staged = self._infos(files, "new")
        if not all(staged.values()):
            raise changed(self._at(self._name))
        ready = self._prepare([(new, self._at(n), new.mark) for n, new in staged.items() if new])
        copies = dict(zip(files, ready, strict=True))
        guard()
        before = _unchanged(self._folder, before)
        progress.current().uninterruptible()
        try:
            if is_one_step:
                self._publish(ready[0], before[files[0]])
            else:
                self._switch(copies, before)
        except Error:
            try:
                if not self._roll_back():
                    return
            except Error as cause:
                self._is_needed = not is_one_step
                raise DiskError(
                    f"the commit in {self._folder} failed halfway. The folder may have the old "
                    "checkpoint or the new one, or not load until graftd opens it again and puts "
                    f"the old one back; your edits are kept. The cause: {cause}"
                ) from None
            raise

    def _switch(self, copies: dict[str, Copy], before: dict[str, Info | None]) -> None:
        *others, entry = copies
        old = before[entry]
        with contextlib.suppress(ChangedError):  # the mark tells, even if an answer was lost
            text = _PLACEHOLDER + self._name.encode()
            self._bucket.put(self._at(entry), text, self.mark(""), old.version if old else None)
        if not (placeholder := self._placeholder()):
            raise changed(self._at(entry))
        removed = [self._at(name) for name in self._record.superseded if before[name]]
        waits.each(self._bucket.delete, removed)
        waits.each(lambda name: self._publish(copies[name], before[name]), others)
        for name, now in self._infos(others).items():
            if not now or now.mark != copies[name].mark:
                raise changed(self._at(name))
        self._publish(copies[entry], placeholder)

    def _placeholder(self) -> Info | None:
        entry = self._bucket.info(self._at(self._record.files[-1]))
        return entry if entry and entry.mark == self.mark("") else None

    def _roll_back(self) -> bool:
        """Take back what this save published, unless it committed. Others' objects stay."""
        *others, entry = self._record.files
        if placeholder := self._placeholder():
            # Another text has another version, so a commit that is still on its way will fail.
            text = _PLACEHOLDER + os.urandom(8).hex().encode()
            self._bucket.put(placeholder.url, text, placeholder.mark, placeholder.version)
        placeholder = self._placeholder()
        if (last := self._bucket.info(self._at(entry))) and last.mark == self.mark(entry):
            return False
        now = self._infos([*others, *self._record.superseded])
        names = [name for name in others if (new := now[name]) and new.mark == self.mark(name)]
        if placeholder:
            names += [name for name in self._record.superseded if not now[name]]
        self._restore({name: now[name] for name in names})
        if placeholder:
            self._restore({entry: placeholder})
        return True

    def _restore(self, now: dict[str, Info | None]) -> None:
        olds = self._infos(list(now), "old")
        if lost := [name for name in now if name in self._record.replaced and not olds[name]]:
            raise DiskError(
                f"the copy of the earlier {lost[0]} is gone from {self._at(self._name)}"
            )
        present = {self._at(name): info for name, info in now.items()}
        copies = self._prepare([(old, self._at(n), old.mark) for n, old in olds.items() if old])
        waits.each(lambda copy: self._publish(copy, present[copy.url]), copies)
        waits.each(self._bucket.delete, [self._at(n) for n in now if now[n] and not olds[n]])

    def _remove(self) -> None:
        bucket, top = self._bucket, self._at(self._name)
        waits.each(lambda open: bucket.abort(self._at(open[0]), open[1]), self._record.uploads)
        names = bucket.files(top, is_deep=True)
        waits.each(bucket.purge, [f"{top}/{name}" for name in names if name != "record"])
        if "record" in names:
            bucket.purge(f"{top}/record")

    def close(self) -> None:
        try:
            with progress.Task().running():  # the save's own may have been cancelled
                if not self._is_needed:
                    self._remove()
        except Error as error:
            progress.warn(f"{self._at(self._name)} stays until the next save there, since {error}")
        finally:
            _running.discard(self._name)

    def settle(self, written: float) -> bool:
        """Wait for another's commit, or undo it if its daemon is dead. True if it was under way."""
        is_dead = output.is_orphan(self._name) or (
            output.is_own(self._name) and self._name not in _running
        )
        deadline, was_blocked = time.monotonic() + _PATIENCE_SECONDS, False
        while placeholder := self._placeholder():
            was_blocked = True
            if is_dead or time.time() - placeholder.modified > _DEAD_SECONDS:
                if self._roll_back():
                    progress.warn(f"a save in {self._folder} was cut short, and is now undone")
            elif time.monotonic() > deadline:
                raise ConflictError(
                    f"another daemon is saving in {self._folder}; try again. If it has died, "
                    f"its save is rolled back after {_DEAD_SECONDS // 60} minutes"
                )
            else:
                time.sleep(0.2)
                progress.current().advance()
        if is_dead or time.time() - written > _ABANDONED_SECONDS:
            with contextlib.suppress(DiskError):  # a reader may have no right to
                self._remove()
        return was_blocked


def settle_saves(url: str) -> bool:
    """Clear away what dead daemons left by a checkpoint. True if a commit was under way there."""
    bucket, was_blocked = bucket_of(url), False
    try:
        names = places.names(folder := url if places.is_folder(url) else os.path.dirname(url))
    except RefusedError:
        return False
    for name in filter(output.is_temporary, names):
        info = bucket.info(f"{folder}/{name}/record")
        if info is None or info.size > _MOST_RECORD_BYTES:
            continue
        try:
            record = msgspec.json.decode(bucket.read(info), type=Record)
        except (msgspec.DecodeError, ChangedError, NotFoundError):
            continue
        named = (*record.files, *record.superseded, *(name for name, _ in record.uploads))
        if record.files and all(places.is_plain(f"{folder}/{each}") for each in named):
            was_blocked |= Staging(folder, name, record).settle(info.modified)
    return was_blocked
