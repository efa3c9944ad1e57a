"""Carry out a plan: write every file out of sight, read them back, and only then commit."""

import errno
import os
from collections.abc import Callable
from contextlib import closing, suppress

from graftd_daemon.core import progress
from graftd_daemon.core.edits import conventions
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats.api import Checkpoint, FolderPlan, Format, Job, Plan, PlannedFile
from graftd_daemon.formats.open import folder_of, read_candidate
from graftd_daemon.formats.protobuf.graph_save import keep_weights
from graftd_daemon.formats.protobuf.rows import ROWS as GRAPHS
from graftd_daemon.formats.staged import Overlay, StagedCandidate
from graftd_daemon.storage import commit, space
from graftd_daemon.storage.destination import Contents, Destination, LocalFolder, Receipt, write_all
from graftd_daemon.storage.sources import Stamp
from graftd_protocol.errors import (
    DiskError,
    FormatError,
    InternalError,
    LossyError,
    SourceChangedError,
    UsageError,
)
from graftd_protocol.units import counted, format_size

BeforeCommit = Callable[[dict[str, Stamp]], None]
_COMPANIONS = (".json", ".txt", ".md", ".jinja", ".py", ".model")  # never weights
_HEADER_BYTES = 4096  # a guess at what `nbytes` leaves out of each file


def require_absolute(path: str) -> None:
    if "\0" in path or not os.path.isabs(path):
        raise UsageError(f"{path!r} is not an absolute path on the daemon's disk")


def make_plan(job: Job, target: Format, lossy: bool) -> Plan:
    with suppress(DiskError):  # the commit reports this, if it stands in the way
        commit.finish_interrupted(folder_of(job.destination))
    job.root = conventions.of(job.root).written_as(job.root, target.name)
    if target not in GRAPHS:
        keep_weights(job)
    plan = target.plan(job)
    if job.lost:
        lines = [f"  {line}" for line in job.lost[:20]]
        lines += [f"  and {len(job.lost) - 20:,} more"] * (len(job.lost) > 20)
        limit = f"{job.loader} cannot take" if job.loader else f"{target.title} cannot hold"
        heading = f"{limit} {counted(len(job.lost), 'value')}"
        if not lossy:
            advice = "Add --lossy to leave them out, or `export` a directory that has only tensors"
            raise LossyError("\n".join([heading + ":", *lines, advice]))
        progress.warn("\n".join([heading + ", so these were left out:", *lines]))
    return _like_its_source(plan, job.source)


def _like_its_source(plan: Plan, source: Checkpoint) -> Plan:
    """Limit the permissions of new files to those of the weights that they come from."""
    weights = max(source.sources, key=lambda file: file.size).path if source.sources else None
    if isinstance(plan, PlannedFile):
        return plan._replace(like=plan.like or weights)
    files = {name: file._replace(like=file.like or weights) for name, file in plan.files.items()}
    return plan._replace(files=files, like=source.path if os.path.isdir(source.path) else None)


def _files(plan: Plan, destination: str) -> tuple[str, dict[str, PlannedFile], list[str]]:
    if isinstance(plan, FolderPlan):
        return plan.folder, plan.files, plan.superseded
    folder, name = os.path.split(destination)
    return folder, {name: plan}, []


def replaced_paths(plan: Plan, destination: str) -> list[str]:
    """What is on disk now that the plan would overwrite or remove."""
    folder, files, superseded = _files(plan, destination)
    amended = plan.amended if isinstance(plan, FolderPlan) else ()
    paths = (os.path.join(folder, name) for name in (*files, *superseded) if name not in amended)
    return [path for path in paths if os.path.lexists(path)]


def space_needed(plan: Plan) -> int:
    """An estimate of the free bytes that a plan needs. The old files stay until all are written."""
    return sum(file.nbytes + _HEADER_BYTES for file in _files(plan, "")[1].values())


def _destination(plan: Plan, destination: str) -> Destination:
    folder, files, superseded = _files(plan, destination)
    is_folder = isinstance(plan, FolderPlan) and plan.whole_folder
    home = os.path.dirname(folder) if is_folder and not os.path.lexists(folder) else folder
    if not os.path.isdir(home):
        raise DiskError(f"cannot write {destination}: there is no folder {home}")
    for path in replaced_paths(plan, destination):
        if os.path.exists(path) and not os.path.isfile(path):
            raise DiskError(f"cannot write {path}: it is there already, and is not a regular file")
    companions = [name for name in list(files)[:-1] if name.endswith(_COMPANIONS)]
    amended = plan.amended if isinstance(plan, FolderPlan) else ()
    contents = Contents(list(files), superseded, amended, companions)
    like = plan.like if isinstance(plan, FolderPlan) else None
    return LocalFolder(folder, contents, space_needed(plan), like)


def check(plan: Plan, destination: str) -> None:
    """Make the refusals that `execute` makes before it writes anything."""
    _destination(plan, destination).close()


def execute(
    plan: Plan, destination: str, before_commit: BeforeCommit, read_back: bool, context: ReadContext
) -> tuple[int, Checkpoint | None]:
    """Write and commit. Returns the bytes written and, if asked, the checkpoint as it now is.

    `before_commit` runs while other daemons are shut out. If this raises, nothing was changed.
    """
    folder, files, _ = _files(plan, destination)
    amended = plan.amended if isinstance(plan, FolderPlan) else ()
    job = progress.current()
    job.begin(f"writing {os.path.basename(destination)}", sum(f.nbytes for f in files.values()))
    try:
        with closing(_destination(plan, destination)) as place:
            staged = [(place.create(name, f.like), f.write) for name, f in files.items()]
            receipts = write_all(staged, context)
            stamps = {receipt.name: receipt.stamp for receipt in receipts}
            checkpoint = _read_back(plan, destination, place, receipts) if read_back else None

            def guard() -> None:
                job.advance()
                before_commit({n: stamp for n, stamp in stamps.items() if n not in amended})
                for source in checkpoint.sources if checkpoint else ():
                    if os.path.relpath(source.path, folder) not in stamps and not source.is_current:
                        raise SourceChangedError(
                            f"{source.path} changed on disk during this save; nothing was changed"
                        )

            place.commit(receipts, guard)
    except OSError as error:
        text = f"cannot write {destination}: {error.strerror or error}; nothing was changed"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            home = folder if os.path.isdir(folder) else os.path.dirname(folder)
            text += f". It needs {format_size(space_needed(plan))}. {space.advice(home)}"
        raise DiskError(text) from None
    return sum(stamp.size for stamp in stamps.values()), checkpoint


def _read_back(
    plan: Plan, destination: str, place: Destination, receipts: list[Receipt]
) -> Checkpoint:
    folder, _, superseded = _files(plan, destination)
    staged = {os.path.join(folder, receipt.name): receipt.path for receipt in receipts}
    overlay = Overlay(place, folder, staged, {os.path.join(folder, name) for name in superseded})
    if isinstance(plan, FolderPlan):
        if not plan.whole_folder and f"{destination}.index" not in staged:
            destination = destination.removesuffix(".index")  # TensorFlow goes by its prefix
        elif plan.whole_folder and destination in overlay.superseded:
            destination = list(staged)[-1]  # it was opened by an entry file that is now another
    try:
        return read_candidate(StagedCandidate(destination, overlay))
    except FormatError as error:
        raise InternalError(
            f"the save did not read back, so nothing was changed: {error}"
        ) from None
    except DiskError as error:
        raise DiskError(f"cannot read the save back, so nothing was changed: {error}") from None
