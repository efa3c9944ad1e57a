"""One file on its way into a bucket: sent in parts, or copied on the server where it can be."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, stream
from graftd_daemon.core.tensor.elements import contents, stream_tensor
from graftd_daemon.storage.destination import Receipt, Writer
from graftd_daemon.storage.output import Labelled, Output
from graftd_daemon.storage.remote import waits
from graftd_daemon.storage.remote.buckets import bucket_of
from graftd_daemon.storage.remote.files import RemoteFile, as_remote, stamp_of
from graftd_daemon.storage.sources import Extent

_LEAST_PART = 5 << 20  # for all but the last
_COPIED_PART = 256 << 20
_PLANNED_PARTS = 8000  # of the 10,000 allowed, since a file's size is an estimate
_LINGER_SECONDS = 5
_in_flight = threading.Semaphore(4)  # parts of all this process's uploads, which bounds memory


def copied_spans(start: int, nbytes: int) -> list[range]:
    """Cut a range into even parts, for the server to copy side by side."""
    count = min(-(-nbytes // _COPIED_PART), _PLANNED_PARTS)
    return [
        range(*ends) for ends in pairwise(start + nbytes * n // count for n in range(count + 1))
    ]


class StagedObject(NamedTuple):
    """A file to be written, as plain data with no credentials.

    Only the daemon begins, completes and aborts the upload. A writer sends its parts, the same
    ones each time, so two at once do no harm and one that comes too late leaves nothing.
    """

    name: str
    path: str  # the URL where it waits
    upload: str
    mark: str
    nbytes: int  # an estimate

    def write(self, content: Writer, context: ReadContext, threads: int = 1) -> Receipt:
        """Send the parts. They are made in order, so `threads` is not used."""
        with contextlib.closing(Upload(self, context)) as output:
            result = content(output)
            output.finish()
            tags = tuple(map(waits.result, output.parts))
        stamp = stamp_of(output.position, "", self.mark)
        return Receipt(self.name, self.path, stamp, tags, result)


class _Run(NamedTuple):
    """Bytes that follow each other both in the new file and in an object of the same bucket."""

    file: RemoteFile
    start: int
    end: int


class Upload(Output):
    def __init__(self, target: StagedObject, context: ReadContext) -> None:
        self.context, self.position, self._threads = context, 0, 1
        self._pending = bytearray()
        self._target, self._bucket = target, bucket_of(target.path)
        self._run: _Run | None = None  # comes after what is pending
        self._senders = futures.ThreadPoolExecutor(8)
        self.parts: list[futures.Future[str]] = []

    @property
    def _least(self) -> int:
        """The smallest part with which the file fits. It grows if the estimate was too low."""
        planned = max(_LEAST_PART, self._target.nbytes // _PLANNED_PARTS)
        return planned << max(len(self.parts) - _PLANNED_PARTS, 0) // 200

    def write(self, chunk: bytes | bytearray | memoryview) -> None:
        self._end_run()
        self.position += len(chunk)
        self._gather(memoryview(chunk))

    def _gather(self, view: memoryview) -> None:
        while len(view):
            room = self._least - len(self._pending)
            self._pending += view[:room]
            if len(view) >= room:
                self._send()
            view = view[room:]

    def _start(self, request: Callable[..., str], *arguments: object) -> futures.Future[str]:
        part = self._target.path, self._target.upload, len(self.parts) + 1
        self.parts.append(self._senders.submit(request, *part, *arguments))
        return self.parts[-1]

    def _send(self) -> None:
        for part in self.parts[-64:]:
            if part.done():
                part.result()  # stop at a failure
        while not _in_flight.acquire(timeout=0.1):
            progress.current().advance()
        content, self._pending = self._pending, bytearray()
        sent = self._start(self._bucket.send_part, content)
        sent.add_done_callback(lambda _: _in_flight.release())

    def _joins_run(self, data: Data) -> bool:
        """Leave some data for the server to copy, if it can."""
        if not (self._bucket.copies_ranges and isinstance(data, Extent)):
            return False
        file = as_remote(data.file)
        if file is None or file.store is not self._bucket or file.size <= _LEAST_PART:
            return False
        file.check()
        start, run = data.start, self._run
        if run and run.file is file and run.end == start:
            start = run.start
        else:
            self._end_run()
        self._run = _Run(file, start, data.start + data.nbytes)
        self.position += data.nbytes
        return True

    def copy(self, data: Data, label: str) -> None:
        if not self._joins_run(data):
            super().copy(data, label)

    def write_tensors(self, tensors: Sequence[Labelled]) -> None:
        for tensor, label in tensors:
            # Resident copies are ignored, so that every process cuts the file into the same parts.
            # What has a checksum is no plain `Extent`, and is read so that it is verified.
            is_plain = isinstance(tensor.storage.data, Extent)
            if tensor.nbytes and not (is_plain and self._joins_run(contents(tensor))):
                self.write_chunks(stream_tensor(tensor, label, self.context, self.buffer))

    def _end_run(self, is_last: bool = False) -> None:
        if self._run is None:
            return
        (file, start, end), self._run = self._run, None
        # What is pending must first grow to a whole part.
        filling = max(self._least - len(self._pending), 0) if self._pending else 0
        task, rest = progress.current(), end - start - filling
        if rest < (1 if is_last else self._least):
            # Not through `buffer`, which may hold the bytes that come next.
            for chunk in stream(file.extent(start, end - start), file.name, self.context):
                self._gather(chunk)
            return
        if filling:  # in one request, since reading ahead would fetch what is to be copied
            self._pending += file.read_exactly(start, start + filling)
            task.advance(filling)
        if self._pending:
            self._send()
        for span in copied_spans(start + filling, rest):
            part = self._start(self._bucket.copy_part, file.path, file.version, span)
            part.add_done_callback(partial(_count, task, len(span)))

    def finish(self) -> None:
        self._end_run(is_last=True)
        if self._pending or not self.parts:
            self._send()

    def close(self) -> None:
        """Stop sending. On S3, a part that arrives during an abort may outlive it."""
        self._senders.shutdown(wait=False, cancel_futures=True)
        futures.wait([part for part in self.parts if not part.cancelled()], _LINGER_SECONDS)


def _count(task: progress.Task, nbytes: int, _: object) -> None:
    task.done += nbytes
