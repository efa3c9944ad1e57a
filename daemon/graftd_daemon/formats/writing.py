"""Carry out a plan: write every file unnamed, check, and only then replace anything."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from graftd_daemon.core import task
from graftd_daemon.core.follow import conventions
from graftd_daemon.formats import opening
from graftd_daemon.formats.checkpoint import Checkpoint
from graftd_daemon.formats.format import Format
from graftd_daemon.formats.graphs.rows import ROWS as GRAPHS
from graftd_daemon.formats.graphs.saving import keep_weights
from graftd_daemon.formats.planning import FolderPlan, Job, Plan, PlannedFile
from graftd_daemon.storage import commit, output
from graftd_daemon.storage.output import Output
from graftd_daemon.storage.sources import SourceFile, Stamp
from graftd_protocol.errors import DiskError, FormatError, InternalError, LossyError, UsageError
from graftd_protocol.units import counted

BeforeCommit = Callable[[dict[str, Stamp]], None]
_HEADER_BYTES = 4096  # a guess at what `nbytes` leaves out of each file


def require_absolute(path: str) -> None:
    if "\0" in path or not os.path.isabs(path):
        raise UsageError(f"{path!r} is not an absolute path on the daemon's disk")


def make_plan(job: Job, target: Format, lossy: bool) -> Plan:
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
        task.notice("\n".join([heading + ", so these were left out:", *lines]))
    return plan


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


def execute(
    plan: Plan, destination: str, before_commit: BeforeCommit, read_back: bool
) -> tuple[int, Checkpoint | None]:
    """Return the bytes written and, if asked, the checkpoint as it is now on disk."""
    folder, files, superseded = _files(plan, destination)
    is_new_folder = (
        isinstance(plan, FolderPlan) and plan.whole_folder and not os.path.lexists(folder)
    )
    scratch = os.path.dirname(folder) if is_new_folder else folder
    if not os.path.isdir(scratch):
        raise DiskError(f"cannot write {destination}: there is no folder {scratch}")
    for path in replaced_paths(plan, destination):
        if os.path.exists(path) and not os.path.isfile(path):
            raise DiskError(f"cannot write {path}: it is there already, and is not a regular file")
    output.sweep(scratch)
    if isinstance(plan, FolderPlan):
        output.sweep(os.path.dirname(folder))
    job = task.current()
    job.begin(f"writing {os.path.basename(destination)}", sum(f.nbytes for f in files.values()))
    checkpoint = None
    with ExitStack() as stack:
        outputs: dict[str, Output] = {}
        try:
            for name, planned in files.items():
                outputs[name] = written = Output(scratch)
                stack.callback(written.close)
                planned.write(written)
                written.finish(like=os.path.join(folder, name))
            if read_back and isinstance(plan, PlannedFile):
                checkpoint = _read_back(destination, written)
            job.advance()
        except OSError as error:
            reason = error.strerror or error
            raise DiskError(f"cannot write {destination}: {reason}; nothing was changed") from None
        stamps = {name: Stamp.of(os.fstat(file.descriptor)) for name, file in outputs.items()}
        before_commit(stamps)
        job.uninterruptible()
        if is_new_folder:
            commit.create_folder(folder, outputs)
        elif outputs or superseded:
            whole_folder = isinstance(plan, FolderPlan) and plan.whole_folder
            commit.update_folder(folder, outputs, superseded, whole_folder)
    if read_back and checkpoint is None:
        checkpoint = opening.read(opening.canonical(destination))
    return sum(stamp.size for stamp in stamps.values()), checkpoint


def _read_back(destination: str, written: Output) -> Checkpoint:
    try:
        return opening.read(destination, SourceFile(destination, written.descriptor))
    except FormatError as error:
        raise InternalError(f"the new file did not read back, so it was dropped: {error}") from None
