"""The checkpoints of a run, each with its version on disk and its step."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import open_checkpoint
from graftd_daemon.runs import disk_cache, listing, metrics, steps
from graftd_daemon.sessions import versions
from graftd_daemon.storage import descriptors
from graftd_daemon.storage.sources import refs_of
from graftd_protocol import paths, urls
from graftd_protocol.errors import CancelledError, Error, SourceChangedError

_NOT_ITS_OWN = ("runs", "logs", "wandb")
_SETTLING_SECONDS = 2


class _Counters(NamedTuple):
    step: int | None
    epoch: int | None


def _files_under(path: str) -> Iterator[str]:
    if os.path.isdir(path):
        for folder, inner, names in os.walk(path):
            progress.current().advance()
            inner[:] = [
                name
                for name in inner
                if not name.startswith((".", "checkpoint-")) and name not in _NOT_ITS_OWN
            ]
            yield from (os.path.join(folder, name) for name in names)
    elif os.path.lexists(path):
        yield path
    else:  # the prefix of a TensorFlow checkpoint
        folder, stem = os.path.split(path)
        with suppress(OSError):
            names = [name for name in os.listdir(folder) if name.startswith(stem + ".")]
            yield from (os.path.join(folder, name) for name in names)


def _stamps(files: Iterator[str]) -> dict[str, tuple[int, int, int, int]]:
    found = {}
    for file in sorted(files):
        with suppress(OSError):
            status = os.stat(file)
            found[file] = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return found


@dataclass
class Member:
    """One checkpoint of a run. `problem` says why it cannot be read."""

    file: str
    name: str
    step: int | None = None
    problem: str | None = None

    def __post_init__(self) -> None:
        self._stamps = self._stamps_now()
        self.size = sum(stamp[0] for stamp in self._stamps.values())
        # A server's files have no version until they are opened, so no result of them is reused.
        self.version = disk_cache.digest(self.file, self._stamps or os.urandom(16))

    def _stamps_now(self) -> dict[str, tuple[int, int, int, int]]:
        return {} if urls.is_url(self.file) else _stamps(_files_under(self.file))

    @property
    def is_settled(self) -> bool:
        """Whether none of its files was written in the last moments."""
        ages = (time.time() - stamp[1] / 1e9 for stamp in self._stamps.values())
        return all(abs(age) > _SETTLING_SECONDS for age in ages)

    def require_unchanged(self) -> None:
        if self._stamps_now() != self._stamps:
            raise SourceChangedError("it was being written or removed while it was read")

    @contextmanager
    def opened(self) -> Iterator[Checkpoint]:
        """Read the headers. The files are closed afterwards, so a deleted one takes no space."""
        checkpoint = open_checkpoint(self.file)
        try:
            yield checkpoint
        finally:
            descriptors.retire(refs_of(checkpoint.sources))

    def fail(self, error: Exception) -> None:
        """Record why it cannot be read, unless the error is the request's own end."""
        if isinstance(error, CancelledError):
            raise error
        self.problem = paths.printable(str(error).removeprefix(f"{self.file}: "))

    def counters(self, context: ReadContext) -> _Counters:
        """Read the stored step and epoch, and add any file that it refers to to its version."""
        key = "counters", self.version
        if known := disk_cache.get(key, _Counters):
            return known
        try:
            with self.opened() as checkpoint:
                found = _Counters(
                    metrics.counter(checkpoint, metrics.STEPS, context),
                    metrics.counter(checkpoint, ("epoch",), context),
                )
                part = checkpoint.rank_part()
            self.require_unchanged()
        except (Error, OSError) as error:
            self.fail(error)
            return _Counters(None, None)
        mix = versions.mix_in(checkpoint)
        oddities = list(filter(None, [*checkpoint.problems, mix and mix.warning()]))
        if part and part.is_partial:
            oddities.append(part.note.replace(os.path.basename(self.file), "it", 1))
        for text in oddities:
            progress.warn(f"{self.name}: {text}")
        if others := [file for file in checkpoint.sources if file.path not in self._stamps]:
            self.size += sum(file.size for file in others)
            self.version = disk_cache.digest(self.version, _stamps(file.path for file in others))
        elif not oddities:
            disk_cache.put(key, found)
        return found


def listed(run: Sequence[str], may_be_empty: bool = False) -> list[Member]:
    """Find a run's checkpoints and their versions, without opening any."""
    files = listing.files_of(run, may_be_empty)
    return list(map(Member, files, steps.short_names(files)))


def in_step_order(members: list[Member], context: ReadContext) -> list[Member]:
    """Give each checkpoint its step, and sort them. Only new versions are opened."""
    progress.current().begin("reading steps")
    counters = [member.counters(context) for member in members]
    named = steps.in_names([member.name for member in members])
    numbers = steps.settled([step for step, _ in counters], named, [epoch for _, epoch in counters])
    for member, step in zip(members, numbers, strict=True):
        member.step = step
    disk_cache.trim()
    return [members[number] for number in steps.order(numbers, named)]
