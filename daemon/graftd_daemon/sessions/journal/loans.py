"""Tensors that an unsaved edit takes from another checkpoint, which may not stay where it is.

    held      the other file is open, so it may be deleted, renamed or replaced
    copied    its bytes are beside the journal, so it may also be overwritten, and the daemon killed

The edit answers as soon as the file is held. The copy is made in the background, within a budget.
"""

import contextlib
import glob
import os
import shutil
import threading
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, Literal

from msgspec.structs import replace

from graftd_daemon.core import progress
from graftd_daemon.core.edits.change import tensor_at
from graftd_daemon.core.edits.edit import Remark
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Checksum, Data
from graftd_daemon.core.tensor.encoding import stand_in
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.sessions import cache
from graftd_daemon.sessions.versions import earlier_sources
from graftd_daemon.storage.descriptors import Pin
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import SourceFile, refs_of
from graftd_protocol.errors import Error, SourceChangedError
from graftd_protocol.paths import Path
from graftd_protocol.units import format_size, parse_size

_BUDGET_VARIABLE = "GRAFTD_SPOOL_BUDGET"
_DEFAULT_BUDGET = "32GB"

Place = tuple[Path, int, int]  # a tensor of the other checkpoint, which part of it, and its size
Versions = tuple[tuple[str, int, int], ...]
LoanState = Literal["held", "copying", "copied", "lost"]


def _versions(checkpoint: Checkpoint) -> Versions:
    files = earlier_sources(checkpoint)  # the others hold no tensors, so they may change
    return tuple(sorted((s.name, s.stamp.size, s.stamp.modified) for s in files))


class Loan:
    """The storages that one edit needs of one other checkpoint."""

    def __init__(self, name: str, file: str, versions: Versions, places: list[Place]) -> None:
        self.name = name
        self.file = file
        self.versions = versions
        self.places = places
        self.storages: list[Data] = []
        self.state: LoanState = "held"
        self.reason = ""  # why it is not copied
        self._lent: dict[Data, Borrowed] = {}
        self._pin: Pin | None = None

    def _hold(self, files: Iterable[SourceFile]) -> None:
        self._pin = Pin(refs_of(files), "borrowed").open()

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Loan":
        loan = Loan(f"loan-{os.urandom(8).hex()}", checkpoint.path, _versions(checkpoint), [])
        loan._hold(checkpoint.sources)
        return loan

    @property
    def nbytes(self) -> int:
        return sum(nbytes for _, _, nbytes in self.places)

    def borrow(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        """Return the other checkpoint's tensor at `path`, or a view of it, read through here."""
        parts = []
        for number, part in enumerate(tensor.parts):
            data = part.storage.data
            if data not in self._lent:
                self._lent[data] = Borrowed(data.nbytes, self, len(self.places))
                self.places.append((path, number, data.nbytes))
                self.storages.append(data)
            parts.append(replace(part, storage=replace(part.storage, data=self._lent[data])))
        return parts[0] if isinstance(tensor, Tensor) else replace(tensor, parts=tuple(parts))

    def read_from(self, copy: SourceFile) -> None:
        sizes = [nbytes for _, _, nbytes in self.places]
        self.storages = list(map(copy.extent, accumulate(sizes, initial=0), sizes))
        self.state, self.reason, self._lent = "copied", "", {}
        self._hold([copy])

    def reopen(self) -> None:
        """Find the storages in the other checkpoint again, after a crash cut the copy short."""
        try:
            checkpoint = cache.checkpoint_at(self.file)
            if _versions(checkpoint) != self.versions:
                raise self.loss()
            self.storages = [self._storage_at(checkpoint, place) for place in self.places]
            self._hold(checkpoint.sources)
        except Error:
            self.state = "lost"
            progress.warn(str(self.loss()))

    def _storage_at(self, checkpoint: Checkpoint, place: Place) -> Data:
        """Return a place's storage. Only its size tells stored blocks from decoded values."""
        path, number, nbytes = place
        stored = tensor_at(checkpoint.root, path)
        data = stored.parts[number].storage.data
        if data.nbytes != nbytes and isinstance(dense := stand_in(stored), Tensor):
            data = dense.storage.data
        if data.nbytes != nbytes:
            raise self.loss()
        return data

    def loss(self) -> SourceChangedError:
        return SourceChangedError(
            f"an unsaved edit takes tensors from {self.file}, which changed or went away before "
            "they were copied; `undo` that edit, or replace those tensors"
        )


class Borrowed(Data, frozen=True, tag="Borrowed"):
    loan: Loan
    number: int

    def read_into(self, offset: int, out: memoryview, context: ReadContext) -> None:
        loan = self.loan
        if not loan.storages:
            raise loan.loss()
        storage = loan.storages[self.number]
        try:
            storage.read_into(offset, out, context)
        except SourceChangedError:
            if loan.storages[self.number] is storage:
                loan.state = "lost"
                raise loan.loss() from None
            self.read_into(offset, out, context)  # the copy took over during the read

    def checksum(self) -> Checksum | None:
        storages = self.loan.storages
        return storages[self.number].checksum() if storages else None


class Borrowing(Remark, frozen=True, tag="Borrowing"):
    """Says which loan its edit depends on."""

    loan: Loan


_one_at_a_time = threading.Lock()
_accounts = threading.Lock()
_promised: dict[str, int] = {}  # the size of each copy that is under way


class Copies:
    """The copies of one session's loans, in its journal's folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._recovered: dict[str, Loan] = {}
        self._jobs: dict[Loan, progress.Task] = {}

    def recovered(self, name: str, file: str, versions: Versions, places: Any) -> Loan:
        if name not in self._recovered:
            loan = self._recovered[name] = Loan(name, file, versions, list(places))
            path = os.path.join(self._folder, name)
            if os.path.exists(path):
                loan.read_from(SourceFile(path))
            else:
                loan.reopen()
                self.start(loan)
        return self._recovered[name]

    def start(self, loan: Loan) -> None:
        path = os.path.join(self._folder, loan.name)
        if loan in self._jobs or loan.state == "lost" or os.path.exists(path):
            return
        job = self._jobs[loan] = progress.Task()
        with _accounts:
            loan.reason = self._obstacle(loan.nbytes)
            loan.state = "held" if loan.reason else "copying"
            if not loan.reason:
                _promised[path] = loan.nbytes
        if loan.reason:
            progress.warn(f"keep {loan.file} as it is until you save: {loan.reason}")
        else:
            threading.Thread(target=self._run, args=(loan, path, job), daemon=True).start()

    def _obstacle(self, nbytes: int) -> str:
        try:
            budget = parse_size(os.environ.get(_BUDGET_VARIABLE) or _DEFAULT_BUDGET)
            free = shutil.disk_usage(self._folder).free - sum(_promised.values())
        except (Error, OSError) as error:
            return f"there is no budget for a copy ({error})"
        sizes = dict(_promised)
        sessions = glob.escape(os.path.dirname(self._folder))
        for path in glob.glob(os.path.join(sessions, "*", "loan-*")):
            with contextlib.suppress(OSError):
                sizes[path] = os.path.getsize(path)
        if sum(sizes.values()) + nbytes > budget:
            limit = f"{format_size(budget)} ({_BUDGET_VARIABLE})"
            return f"a copy of {format_size(nbytes)} would pass the budget of {limit}"
        if nbytes > free // 2:
            return f"a copy of {format_size(nbytes)} would take over half of the free disk space"
        return ""

    def _run(self, loan: Loan, path: str, job: progress.Task) -> None:
        try:
            with _one_at_a_time, job.running():
                job.advance()
                self._copy(loan, path, job)
        except (Error, OSError) as error:
            if not job.cancelled:
                loan.state = "lost" if isinstance(error, SourceChangedError) else "held"
                loan.reason = f"the copy failed ({error})"
        finally:
            with _accounts:
                _promised.pop(path, None)

    def _copy(self, loan: Loan, path: str, job: progress.Task) -> None:
        with contextlib.closing(Output(self._folder, 0o600)) as output:
            for (at, _, _), storage in zip(loan.places, loan.storages, strict=True):
                output.copy(storage, ".".join(at))
            output.finish()
            with _accounts:
                job.advance()
                output.replace(path)
                loan.read_from(SourceFile(path))

    def stop(self) -> None:
        """Cancel the copies before their folder is removed. Finished ones stay open for `undo`."""
        with _accounts:
            for loan, job in self._jobs.items():
                job.cancelled = True
                loan.state = "held" if loan.state == "copying" else loan.state
        self._jobs, self._recovered = {}, {}
