"""A remote object as a source file."""

import asyncio
import contextlib
import functools
import hashlib
import posixpath
import threading
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.storage.descriptors import Descriptor, SourceRef
from graftd_daemon.storage.remote import addresses, waits
from graftd_daemon.storage.remote.failures import FailureError, RefusedError, as_failure, explained
from graftd_daemon.storage.remote.store import Answer, Store
from graftd_daemon.storage.sources import SourceFile, Stamp, truncated
from graftd_protocol import urls
from graftd_protocol.errors import DiskError, Error, NotFoundError, SourceChangedError

_PAUSES = (0.1, 0.5, 1.5, 4)  # in seconds, between tries
# A request is as small as this, and doubles for as long as reading goes straight on.
_SMALLEST, _LARGEST = 16 << 10, 2 << 20
_AHEAD = 4
_CACHE_BYTES, _CACHE_SPANS = 40 << 20, 256


def _store_for(name: str) -> Store:
    if urls.is_bucket(name):
        from graftd_daemon.storage.remote.buckets import bucket_of

        return bucket_of(name)
    from graftd_daemon.storage.remote.web import Hub, Web

    kind = Hub if name.startswith("hf:") else Web
    return waits.blocking(name, kind.advice, lambda: kind(name))


def _explained(failure: FailureError, name: str, advice: str) -> Error:
    return explained(failure, name, advice, len(_PAUSES) + 1)


async def _persistently(store: Store, name: str, start: int, end: int) -> Answer:
    pauses, began = iter(_PAUSES), time.monotonic()
    while True:
        while seconds := store.limit.seconds_left:
            await asyncio.sleep(seconds)
        try:
            async with store.turns:
                return await store.get(name, start, end)
        except (Error, ImportError):
            raise
        except Exception as error:
            failure = as_failure(error)
        if store.limit.accepts(failure, began):
            continue
        if failure.pause or not failure.passing or (pause := next(pauses, None)) is None:
            raise failure from None
        await asyncio.sleep(pause)


def _request(store: Store, name: str, start: int, end: int) -> Future[Answer]:
    return waits.start(_persistently(store, name, start, end))


def stamp_of(size: int, version: str, mark: str) -> Stamp:
    """An object's stamp. Journals compare its size and time, so the time is a digest of its mark.

    A save knows the mark before it commits, and so can note it in the journal.
    """

    def digest(text: str) -> int:
        return int.from_bytes(hashlib.sha256(ascii(text).encode()).digest()[:7])

    return Stamp(size, digest(mark or version), digest(version), 0)


class _Span(NamedTuple):
    owner: object
    start: int
    end: int
    answer: Future[Answer]

    @property
    def has_failed(self) -> bool:
        """One that was read ahead may fail with nobody waiting, and is no news to a later read."""
        return self.answer.done() and self.answer.exception() is not None


class _Cache:
    """The latest ranges of all files, arrived or on their way. Least recently used first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._spans: dict[_Span, None] = {}

    def find(self, owner: object, offset: int) -> _Span | None:
        for span in reversed(self._spans):
            if span.owner is owner and span.start <= offset < span.end and not span.has_failed:
                self._spans[span] = self._spans.pop(span)
                return span
        return None

    def add(self, span: _Span) -> _Span:
        self._spans[span] = None
        held = sum(each.end - each.start for each in self._spans)
        while held > _CACHE_BYTES or len(self._spans) > _CACHE_SPANS:
            oldest = next(iter(self._spans))
            held -= oldest.end - oldest.start
            del self._spans[oldest]
        return span

    def forget(self, owner: object, offset: int) -> None:
        if span := self.find(owner, offset):
            del self._spans[span]

    def drop(self, owner: object) -> None:
        with self.lock:
            self._spans = {span: None for span in self._spans if span.owner is not owner}


_cache = _Cache()


class RemoteFile(SourceFile):
    """An object on a server. It counts as current until an answer shows another version.

    `staged_at` is where it waits until a commit publishes it at `path`.
    """

    def __init__(self, store: Store, path: str, staged_at: str | None = None) -> None:
        self.path, self.store, self._location = path, store, staged_at or path
        self.changed = self.superseded = self.is_saved_over = False
        self._owner = object()
        self._reader: progress.Task | None = None
        try:
            first = waits.result(self.request(0, _SMALLEST), store.limit)
        except FailureError as failure:
            if failure.status != 416:  # an empty object has no range
                raise _explained(failure, path, store.advice) from None
            first = Answer(0, b"", 0, "")
        self.size, self.version = first.size, first.version
        self._whole = first.content if len(first.content) == self.size else None
        self.stamp = stamp_of(self.size, first.version, first.mark)
        if self._whole is None:
            arrived = Future[Answer]()
            arrived.set_result(first)
            with _cache.lock:
                _cache.add(_Span(self._owner, 0, _SMALLEST, arrived))
            self._begin_reading()

    def request(self, start: int, end: int) -> Future[Answer]:
        return _request(self.store, self._location, start, end)

    def published(self, version: str, mark: str) -> None:
        """Read from the file's own path from now on, where a commit has put this version."""
        _cache.drop(self._owner)
        self._location, self.version = self.path, version
        self.stamp = stamp_of(self.size, version, mark)

    def _begin_reading(self) -> None:
        """Forget what earlier commands fetched, if the server gives no version to check it by."""
        if not self.version:
            job = progress.current()
            if self._reader not in (None, job):
                _cache.drop(self._owner)
            self._reader = job
            job.warn(
                "the server gives no ETag or date, so a change to the file is noticed only "
                "if its size changes"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _SentFile, (self.ref,)

    def open(self) -> Descriptor:
        raise DiskError(f"{self.path} can be read only from a disk; download it, and open that")

    @property
    def why_closed(self) -> None:
        return None

    @property
    def can_be_shared(self) -> bool:
        return not self.is_saved_over and not addresses.has_credentials(self.store.name)

    @property
    def is_current(self) -> bool:
        return not self.changed and not self.superseded

    def check(self) -> None:
        if self.changed and self.is_saved_over:
            raise SourceChangedError(
                f"{self.path} was replaced by a save, and graftd keeps no earlier version in a "
                "bucket; `save DEST` leaves the source as it is"
            )
        if self.changed:
            raise SourceChangedError(
                f"{self.path} changed on the server after it was opened; "
                "`reload` reads the new file and replays your unsaved edits"
            )

    def receive(self, future: Future[Answer]) -> Answer:
        try:
            answer = waits.result(future, self.store.limit)
        except FailureError as failure:
            _cache.drop(self._owner)
            self.changed |= failure.status in (404, 410, 416) and self.size > 0
            self.check()
            raise _explained(failure, self.path, self.store.advice) from None
        self.changed |= (answer.size, answer.version) != (self.size, self.version)
        self.check()
        return answer

    def _fetch(self, start: int, count: int) -> _Span:
        end = min(start + count, self.size)
        return _cache.add(_Span(self._owner, start, end, self.request(start, end)))

    def _span_at(self, offset: int, wanted: int) -> _Span:
        with _cache.lock:
            span = _cache.find(self._owner, offset)
            if span is None:
                before = _cache.find(self._owner, offset - 1)
                least = 2 * (before.end - before.start) if before else _SMALLEST
                span = self._fetch(offset, min(max(wanted, least), _LARGEST))
            # Two large ranges in a row are a scan, which should not wait for each round trip.
            if span.end - span.start == _LARGEST and _cache.find(self._owner, span.start - 1):
                _cache.forget(self._owner, span.start - _LARGEST - 1)  # it will not come back
                last = span
                for _ in range(_AHEAD):
                    if last.end < self.size:
                        last = _cache.find(self._owner, last.end) or self._fetch(last.end, _LARGEST)
            return span

    def read_into(self, offset: int, out: memoryview) -> None:
        self.check()
        if len(out) and offset + len(out) > self.size:
            raise truncated(offset + len(out), self.size, self.name)
        if self._whole is not None:
            out[:] = memoryview(self._whole)[offset : offset + len(out)]
            return
        self._begin_reading()
        while len(out):
            span = self._span_at(offset, len(out))
            count = min(len(out), span.end - offset)
            out[:count] = self._content(span)[offset - span.start :][:count]
            out, offset = out[count:], offset + count

    def read_exactly(self, start: int, end: int) -> memoryview:
        """Fetch a range, and nothing around it."""
        return self._content(_Span(self._owner, start, end, self.request(start, end)))

    def _content(self, span: _Span) -> memoryview:
        answer = self.receive(span.answer)
        if answer.start > span.start or answer.start + len(answer.content) < span.end:
            _cache.drop(self._owner)
            raise DiskError(
                f"{self.path}: the server sent another range than the one asked for; "
                "download the file, and open that"
            )
        return memoryview(answer.content)[span.start - answer.start : span.end - answer.start]


@functools.lru_cache(256)
def _opened(ref: SourceRef) -> RemoteFile:
    """Open a file once for all the pieces of work that a process is sent."""
    file = RemoteFile(_store_for(ref.path), ref.path)
    file.changed = file.stamp != ref.stamp
    return file


class _SentFile(SourceFile):
    """A remote file that another process opened. This one opens it at the first read."""

    def __init__(self, ref: SourceRef) -> None:
        self.path, self.stamp, self.size = ref.path, ref.stamp, ref.stamp.size

    def __reduce__(self) -> tuple[Any, ...]:
        return _SentFile, (self.ref,)

    @property
    def _file(self) -> RemoteFile:
        return _opened(self.ref)

    @property
    def can_be_shared(self) -> bool:
        return True

    @property
    def is_current(self) -> bool:
        return self._file.is_current

    def check(self) -> None:
        self._file.check()

    def read_into(self, offset: int, out: memoryview) -> None:
        self._file.read_into(offset, out)


def as_remote(file: SourceFile) -> RemoteFile | None:
    file = _opened(file.ref) if isinstance(file, _SentFile) else file
    return file if isinstance(file, RemoteFile) else None


def note_saved_over(sources: Iterable[SourceFile], replaced: Collection[str]) -> None:
    """Make the files that a save has replaced or removed say so, if undo comes back to them."""
    for file in sources:
        if isinstance(file, RemoteFile) and file.path in replaced:
            file.is_saved_over = True


def ask_versions(sources: Iterable[SourceFile]) -> None:
    """Ask whether these files, all of one checkpoint, have changed. `is_current` then tells."""
    files = [file for file in sources if isinstance(file, RemoteFile)]
    store = files[0].store
    moved = waits.blocking(store.name, store.advice, store.has_moved)
    if moved is not None:
        files[0].superseded = moved
        return
    requests = [(file, file.request(0, 1)) for file in files if file.size]
    with contextlib.suppress(SourceChangedError):
        for file, request in requests:
            file.receive(request)


def recheck(sources: Iterable[SourceFile]) -> None:
    """Like `ask_versions`, where not knowing is no error."""
    try:
        ask_versions(sources)
    except (DiskError, NotFoundError) as error:
        progress.warn(f"this is the version that was opened earlier, since {error}")


class Remote:
    """The files around one URL."""

    def __init__(self, name: str) -> None:
        self.store = _store_for(name)
        self._files: dict[str, RemoteFile | None] = {}
        self._refusal: Error | None = None
        self.staged: dict[str, RemoteFile | None] = {}  # what a save will put there, or remove

    def missing(self, path: str) -> Error:
        return self._refusal or _explained(FailureError("", 404), path, self.store.advice)

    def find(self, path: str, is_guess: bool = False) -> RemoteFile | None:
        """Return the file at a path, if there is one.

        A refused guess counts as missing: stores answer so to those who may not list.
        """
        if path in self.staged:
            return self.staged[path]
        if path not in self._files:
            try:
                self._files[path] = RemoteFile(self.store, path)
            except (NotFoundError, RefusedError) as error:
                if isinstance(error, RefusedError) and not is_guess:
                    raise
                self._files[path] = None
                self._refusal = error if isinstance(error, RefusedError) else self._refusal
        return self._files[path]

    def names(self, folder: str, likely: Iterable[str]) -> list[str]:
        """List a folder. A web server has no listing, so it is asked for the `likely` names."""
        try:
            listed = waits.blocking(folder, self.store.advice, lambda: self.store.files(folder))
        except NotFoundError:
            listed = []
        if listed is None:
            return [name for name in likely if self.find(posixpath.join(folder, name), True)]
        names = dict.fromkeys(listed, True)
        for path, file in self.staged.items():
            if path.startswith(f"{folder}/"):
                first, slash, _ = path.removeprefix(f"{folder}/").partition("/")
                names[first + slash] = bool(file or slash)
        return [name for name, is_there in names.items() if is_there]
