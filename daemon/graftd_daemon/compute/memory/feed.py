"""`Feed`: storages on their way to a device, through a small window of shared memory.

Threads fill one half of the window while the device copies from the other, so the host's memory
does not grow with the checkpoint, and the other process has only the window to pin.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.parallel import thread_count
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data, mismatch

Placed = list[tuple[int, Data, str]]  # each data with its offset in a block, and its name in errors

_SLOT_BYTES = 4 << 20
_JOB_STEPS = 4  # as far as a transpose or a decoder reads ahead
_MOST_LANES = 8


class Copy(NamedTuple):
    at: int  # in the window
    start: int  # in the block
    nbytes: int


class _Read(NamedTuple):
    start: int  # in the block
    nbytes: int
    data: Data
    offset: int
    label: str
    checksum: Checksum | None


_Step = list[_Read]  # neighbours that fit in one slot


def _jobs(placed: Placed, slot: int, context: ReadContext) -> Iterator[list[_Step]]:
    """Cut a layout into steps. Those of one job are taken in order, for a checksum's sake."""
    small: _Step = []
    for start, original, label in placed:
        data = context.resolve(original)  # a copy was verified as it was loaded
        checksum = data.checksum() if context.verify_checksums else None
        reads = [
            _Read(start + offset, min(slot, data.nbytes - offset), data, offset, label, checksum)
            for offset in range(0, data.nbytes, slot)
        ]
        if small and start + data.nbytes - small[0].start > slot:
            yield [small]
            small = []
        if len(reads) <= 1:
            small += reads
            continue
        length = len(reads) if checksum else _JOB_STEPS
        for first in range(0, len(reads), length):
            yield [[read] for read in reads[first : first + length]]
    if small:
        yield [small]


class _Lane:
    """One thread, which stays with a job: a decompressor's place is kept for each thread."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.steps: deque[_Step] = deque()


class Feed:
    def __init__(self, placed: Placed, size: int, context: ReadContext) -> None:
        self._context = context
        self._slot = min(size, _SLOT_BYTES)
        self._jobs = deque(sorted(_jobs(placed, self._slot, context), key=len, reverse=True))
        # Small reads hold the GIL, so more threads would only slow them.
        most = min(_MOST_LANES, thread_count()) if size > len(placed) << 16 else 1
        self._lanes = [_Lane() for _ in range(min(most, len(self._jobs) or 1))]
        self.window_bytes = 2 * len(self._lanes) * self._slot
        self._half = 0

    @property
    def is_done(self) -> bool:
        return not (self._jobs or any(lane.steps for lane in self._lanes))

    def fill(self, window: memoryview) -> list[Copy]:
        """Read into the next half. Its copies must be over before the call after next."""
        task, started = progress.current(), []
        for number, lane in enumerate(self._lanes):
            if self._jobs and not lane.steps:
                lane.steps += self._jobs.popleft()
            if lane.steps:
                at = self._half * self.window_bytes // 2 + number * self._slot
                step = lane.steps.popleft()
                started.append(lane.thread.submit(self._take, task, window, at, step))
        self._half = 1 - self._half
        wait(started)
        return [each.result() for each in started]

    def _take(self, task: progress.Task, window: memoryview, at: int, step: _Step) -> Copy:
        start = step[0].start
        with task.running():
            for place, nbytes, data, offset, label, checksum in step:
                chunk = window[at + place - start :][:nbytes]
                data.read_into(offset, chunk, self._context)
                task.advance(nbytes)
                if checksum:
                    checksum.update(chunk)
                    if offset + nbytes == data.nbytes and not checksum.matches(self._context):
                        raise mismatch(checksum, label)
        return Copy(at, start, step[-1].start + step[-1].nbytes - start)
