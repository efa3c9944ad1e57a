"""A batch: pieces of work packed into one Dask task, and what a worker does with it."""

import io
import os
import pickle
import sys
import time
import traceback
from collections.abc import Sequence
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple

import cloudpickle
from distributed import get_worker
from distributed.core import Status

import graftd_protocol
from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext, Work
from graftd_daemon.core.tensor.data import Inline
from graftd_daemon.storage import descriptors
from graftd_daemon.storage.sources import Extent, SourceFile
from graftd_protocol import errors, locations
from graftd_protocol.errors import ClusterError, Error, InternalError

# Pickled functions are bytecode, so Python's version counts too.
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
VERSION = f"graftd {graftd_protocol.__version__} on Python {_PYTHON}"
_MOST_ENCLOSED_BYTES = 32 << 20
_REPORT_SECONDS = 0.3


class Report(NamedTuple):
    """What came of a batch: its outcomes or its error, and what it told the request's task."""

    outcomes: list[Any]
    error: Exception | None
    done: int
    notices: list[str]
    warnings: list[str]


def _read_only(children: dict[str, object]) -> MappingProxyType[str, object]:
    return MappingProxyType(children)


def _is_private(file: SourceFile) -> bool:
    """Whether only the daemon can read a file: an upload, or one that no name leads to."""
    return file.path.startswith(locations.state_folder() + os.sep) or not file.can_be_shared


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.room, self._is_private = _MOST_ENCLOSED_BYTES, cache(_is_private)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, MappingProxyType):
            return _read_only, (dict(value),)
        if isinstance(value, Extent) and self._is_private(value.file) and value.nbytes <= self.room:
            self.room -= value.nbytes
            return Inline, (value.nbytes, value.read(0, value.nbytes))
        if isinstance(value, SourceFile) and self._is_private(value):
            raise pickle.PicklingError(value.path)
        return super().reducer_override(value)


def pack(works: Sequence[Work[Any]], context: ReadContext) -> bytes | None:
    """Return the batch as bytes, or None if it reads what only the daemon can."""
    stream = io.BytesIO()
    try:
        _Packer(stream).dump((works, context))
    except (pickle.PicklingError, TypeError):  # the second is for a lock or a socket
        return None
    return stream.getvalue()


class _WorkerTask(progress.Task):
    """Sends its progress to the daemon, and stops once the scheduler no longer wants it."""

    def __init__(self, topic: str) -> None:
        super().__init__()
        self._worker, self._topic = get_worker(), topic
        self._key, self._reported = self._worker.get_current_task(), time.monotonic()

    def advance(self, nbytes: int = 0) -> None:
        if time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            state = self._worker.state.tasks.get(self._key)
            is_dropped = self._worker.status in (Status.closing, Status.closed)
            self.cancelled = is_dropped or state is None or state.state == "cancelled"
            if not self.cancelled:
                self._worker.log_event(self._topic, [self._key, self.done])
        super().advance(nbytes)


def _blamed(error: Exception, name: str) -> Exception:
    """Name the worker in an error that another worker might not have met."""
    if isinstance(error, OSError):
        return OSError(error.errno, f"{error.strerror or error}, on {name}")
    if isinstance(error, errors.SourceChangedError):
        text = str(error).partition(" after it was opened")[0]
        return errors.SourceChangedError(
            f"{name} does not see the version that the daemon has open: {text}. Workers need the "
            f"same files at the same paths; if the file did change, {descriptors.RELOAD_ADVICE}"
        )
    if isinstance(error, errors.NotFoundError | errors.DiskError | errors.DeviceError):
        return type(error)(f"{error}, on {name}")
    if isinstance(error, Error):
        return error
    traceback.print_exception(error)
    return InternalError(f"graftd has a bug: {type(error).__name__} on {name}, which logged it")


def run(version: str, topic: str, packed: bytes) -> tuple[str, str, str, bytes]:
    """Run a batch on a worker. Returns its address, name and version, and a pickled `Report`.

    Every version must keep this name and signature, or a mismatch cannot be explained.
    """
    address, name = get_worker().address, worker_name(locations.host(), os.getpid())
    if version != VERSION:
        return address, name, VERSION, b""
    task, outcomes, failure = _WorkerTask(topic), [], None
    try:
        with task.running():
            works, context = pickle.loads(packed)
            for work in works:
                task.advance()
                outcomes.append(work(context))
    except Exception as error:
        failure = _blamed(error, name)
    report = Report(outcomes, failure, task.done, task.notices, task.warnings)
    return address, name, VERSION, cloudpickle.dumps(report)


def worker_name(host: str, pid: int) -> str:
    return f"the worker on {host} (pid {pid})"


def unpack(name: str, version: str, packed: bytes) -> Report:
    if version != VERSION:
        raise ClusterError(f"{name} runs {version}, and the daemon {VERSION}")
    report: Report = pickle.loads(packed)
    return report
