"""A remote object as a source file."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import posixpath
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from fsspec.asyn import get_loop

from graftd_daemon.core import progress
from graftd_daemon.storage.descriptors import SourceRef
from graftd_daemon.storage.remote import stores
from graftd_daemon.storage.remote.stores import Answer, FailureError, Store
from graftd_daemon.storage.sources import SourceFile, Stamp, truncated
from graftd_protocol.errors import DiskError, Error, NotFoundError, SourceChangedError

Outcome = TypeVar("Outcome")

_PAUSES = (0.1, 0.5, 1.5, 4)  # in seconds, between tries
# A request is as small as this, and doubles for as long as reading goes straight on.
_SMALLEST, _LARGEST = 16 << 10, 2 << 20
_AHEAD = 4
_CACHE_BYTES, _CACHE_SPANS = 40 << 20, 256


class RefusedError(DiskError):
    pass


def _wait(future: Future[Outcome]) -> Outcome:
    while not concurrent.futures.wait([future], 0.1).done:
        progress.current().advance()
    return future.result()


def _explained(failure: FailureError, name: str, advice: str) -> Error:
    if failure.status in (404, 410):
        hint = f"; if it is private, {advice}" if name.startswith("hf:") else ""
        return NotFoundError(f"{name}: no such file or folder{hint}")
    if failure.status in (401, 403):
        return RefusedError(
            f"{name}: access was refused, as {failure}; {advice}. The daemon has the environment "
            "that it was started in, so `graftd daemon stop` after changing a variable"
        )
    tries = f", after {len(_PAUSES) + 1} tries; check the network and try again"
    return DiskError(f"{name}: {failure}{tries if failure.passing else ''}")


async def _persistently(store: Store, name: str, start: int, end: int) -> Answer:
    pauses = iter(_PAUSES)
    while True:
        try:
            return await store.get(name, start, end)
        except Error:
            raise
        except Exception as error:
            failure = stores.as_failure(error)
        if not failure.passing or (pause := next(pauses, None)) is None:
            raise failure from None
        await asyncio.sleep(pause)


def _request(store: Store, name: str, start: int, end: int) -> Future[Answer]:
    return asyncio.run_coroutine_threadsafe(_persistently(store, name, start, end), get_loop())


def _blocking(name: str, work: Callable[[], Outcome]) -> Outcome:
    """Run a library's network call in a thread, so that the wait can be cancelled."""
    threads = concurrent.futures.ThreadPoolExecutor(1)
    try:
        return _wait(threads.submit(work))
    except (Error, ImportError):
        raise
    except Exception as error:
        failure = stores.as_failure(error)
        failure.passing = False  # the library has made its own tries
        raise _explained(failure, name, stores.kind_of(name).advice) from None
    finally:
        threads.shutdown(wait=False)


class _Span(NamedTuple):
    owner: object
    start: int
    end: int
    answer: Future[Answer]


class _Cache:
    """The latest ranges of all files, arrived or on their way. Least recently used first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._spans: dict[_Span, None] = {}

    def find(self, owner: object, offset: int) -> _Span | None:
        for span in reversed(self._spans):
            if span.owner is owner and span.start <= offset < span.end:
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

    def drop(self, owner: object) -> None:
        with self.lock:
            self._spans = {span: None for span in self._spans if span.owner is not owner}


_cache = _Cache()


class RemoteFile(SourceFile):
    """An object on a server. It counts as current until an answer shows another version."""

    def __init__(self, store: Store, path: str) -> None:
        self.path, self.store = path, store
        self.changed = self.superseded = False
        self._owner = object()
        self._reader: progress.Task | None = None
        try:
            first = _wait(_request(store, path, 0, _SMALLEST))
        except FailureError as failure:
            if failure.status != 416:  # an empty object has no range
                raise _explained(failure, path, store.advice) from None
            first = Answer(0, b"", 0, "")
        self.size, self._version = first.size, first.version
        self._whole = first.content if len(first.content) == self.size else None
        digest = int.from_bytes(hashlib.sha256(ascii(first.version).encode()).digest()[:7])
        self.stamp = Stamp(self.size, digest, 0, 0)
        if self._whole is None:
            arrived = Future[Answer]()
            arrived.set_result(first)
            with _cache.lock:
                _cache.add(_Span(self._owner, 0, _SMALLEST, arrived))
            self._begin_reading()

    def _begin_reading(self) -> None:
        """Forget what earlier commands fetched, if the server gives no version to check it by."""
        if not self._version:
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

    @property
    def why_closed(self) -> None:
        return None

    @property
    def is_current(self) -> bool:
        return not self.changed and not self.superseded

    def check(self) -> None:
        if self.changed:
            raise SourceChangedError(
                f"{self.path} changed on the server after it was opened; "
                "`reload` reads the new file and replays your unsaved edits"
            )

    def receive(self, future: Future[Answer]) -> Answer:
        try:
            answer = _wait(future)
        except FailureError as failure:
            _cache.drop(self._owner)
            self.changed |= failure.status in (404, 410, 416) and self.size > 0
            self.check()
            raise _explained(failure, self.path, self.store.advice) from None
        self.changed |= (answer.size, answer.version) != (self.size, self._version)
        self.check()
        return answer

    def _fetch(self, start: int, count: int) -> _Span:
        end = min(start + count, self.size)
        return _cache.add(
            _Span(self._owner, start, end, _request(self.store, self.path, start, end))
        )

    def _span_at(self, offset: int, wanted: int) -> _Span:
        with _cache.lock:
            span = _cache.find(self._owner, offset)
            if span is None:
                before = _cache.find(self._owner, offset - 1)
                least = 2 * (before.end - before.start) if before else _SMALLEST
                span = self._fetch(offset, min(max(wanted, least), _LARGEST))
            # Two large ranges in a row are a scan, which should not wait for each round trip.
            if span.end - span.start == _LARGEST and _cache.find(self._owner, span.start - 1):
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
            answer = self.receive(span.answer)
            if answer.start > span.start or answer.start + len(answer.content) < span.end:
                _cache.drop(self._owner)
                raise DiskError(
                    f"{self.path}: the server sent another range than the one asked for; "
                    "download the file, and open that"
                )
            count, skip = min(len(out), span.end - offset), offset - answer.start
            out[:count] = memoryview(answer.content)[skip : skip + count]
            out, offset = out[count:], offset + count


class _SentFile(SourceFile):
    """A remote file that another process opened. This one opens it at the first read."""

    def __init__(self, ref: SourceRef) -> None:
        self.path, self.stamp, self.size = ref.path, ref.stamp, ref.stamp.size

    def __reduce__(self) -> tuple[Any, ...]:
        return _SentFile, (self.ref,)

    @cached_property
    def _file(self) -> RemoteFile:
        file = RemoteFile(Remote(self.path).store, self.path)
        file.changed = file.stamp != self.stamp
        return file

    @property
    def is_current(self) -> bool:
        return self._file.is_current

    def check(self) -> None:
        self._file.check()

    def read_into(self, offset: int, out: memoryview) -> None:
        self._file.read_into(offset, out)


def recheck(sources: Iterable[SourceFile]) -> None:
    """Ask whether these files, all of one checkpoint, have changed. Not knowing is no error."""
    files = [file for file in sources if isinstance(file, RemoteFile)]
    store = files[0].store
    try:
        moved = _blocking(store.name, store.has_moved)
        if moved is not None:
            files[0].superseded = moved
            return
        requests = [(file, _request(store, file.path, 0, 1)) for file in files if file.size]
        with contextlib.suppress(SourceChangedError):
            for file, request in requests:
                file.receive(request)
    except (DiskError, NotFoundError) as error:
        progress.warn(f"this is the version that was opened earlier, since {error}")


class Remote:
    """The files around one URL."""

    def __init__(self, name: str) -> None:
        self.store = _blocking(name, lambda: stores.kind_of(name)(name))
        self._files: dict[str, RemoteFile | None] = {}
        self._refusal: Error | None = None

    def missing(self, path: str) -> Error:
        return self._refusal or _explained(FailureError("", 404), path, self.store.advice)

    def find(self, path: str, is_guess: bool = False) -> RemoteFile | None:
        """Return the file at a path, if there is one.

        A refused guess counts as missing: stores answer so to those who may not list.
        """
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
            listed = _blocking(folder, lambda: self.store.files(folder))
        except NotFoundError:
            return []
        if listed is None:
            return [name for name in likely if self.find(posixpath.join(folder, name), True)]
        return listed
