"""Write a tree: choose a format, adapt, plan, write out of sight, read back, and then commit."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import verify
from graftd_daemon.core.tree.node import Node, find
from graftd_daemon.formats import inventory, refusals, registry
from graftd_daemon.formats.api import (
    Candidate,
    Checkpoint,
    FolderPlan,
    Format,
    Harm,
    Histogram,
    Job,
    Options,
    Plan,
    PlannedFile,
)
from graftd_daemon.formats.open import canonical, folder_of, read_candidate
from graftd_daemon.formats.remote import RemoteCandidate
from graftd_daemon.formats.staged import Overlay, StagedCandidate
from graftd_daemon.graph.view import Graph
from graftd_daemon.storage import commit, places, space
from graftd_daemon.storage.access import Access
from graftd_daemon.storage.destination import Contents, Destination, LocalFolder, Receipt, write_all
from graftd_daemon.storage.sources import Stamp
from graftd_protocol import urls
from graftd_protocol.errors import (
    DiskError,
    FormatError,
    InternalError,
    LossyError,
    SourceChangedError,
    UsageError,
    from_os_error,
)
from graftd_protocol.units import counted, format_size

BeforeCommit = Callable[[dict[str, Stamp]], None]
_COMPANIONS = (".json", ".txt", ".md", ".jinja", ".py", ".model")  # never weights


class Written(NamedTuple):
    file: str
    format: str
    nbytes: int
    checkpoint: Checkpoint | None  # as it was read back; None after a dry run
    files: inventory.Inventory
    is_lossy: bool


def require_absolute(path: str) -> None:
    if "\0" in path or not os.path.isabs(path):
        raise UsageError(f"{path!r} is not an absolute path on the daemon's disk")


def write_tree(
    root: Node,
    destination: str,
    options: Options,
    source: Checkpoint | None = None,
    *,
    harms: Iterable[Harm] = (),
    guard: Callable[[list[str]], None] = lambda _: None,
    before_commit: BeforeCommit = lambda _: None,
) -> Written:
    """Write a tree to an absolute path or a bucket, atomically. `source` is what it came from.

    `harms` are the caller's own reasons to ask for `force`. `guard` gets the paths that would be
    replaced, and may refuse: before anything is written, and again before the commit.
    """
    source = source or Checkpoint(root, registry.TORCH.name, "", ())
    job = Job(root, source, canonical(destination), **vars(options))
    job = _in_member(job)
    target, shard_format = registry.for_destination(job, destination.endswith("/"))
    if (packed := job.source.members.get(())) and target is not registry.named(source.format):
        job = replace(job, source=packed)
        target, shard_format = registry.for_destination(job, destination.endswith("/"))
    for file in source.sources:
        file.check()
    harms = [*refusals.harms_of(job, target), *harms]
    plan, is_lossy = _plan(replace(job, shard_format=shard_format), target)

    def check() -> None:
        guard(replaced := plan.replaced_paths())
        refusals.check(job, replaced, harms)

    def check_again(stamps: dict[str, Stamp]) -> None:
        check()  # writing may have taken minutes
        before_commit(stamps)

    check()
    for harm in harms:
        progress.warn(harm.text)
    files = inventory.of(job, plan)
    with _parents(job.destination) if destination.endswith("/") else nullcontext():
        if job.dry_run:
            rehearse(plan, job.destination)
            return Written(job.destination, target.name, 0, None, files, is_lossy)
        _verify_members(job)
        nbytes, saved = execute(
            plan, job.destination, check_again, read_back=True, context=job.context
        )
    if urls.is_bucket(job.destination):
        from graftd_daemon.storage.remote.files import note_saved_over

        note_saved_over(source.sources, {*files.written, *files.removed})
    if not job.origin:
        inventory.mention_left_behind(files)
    return Written(job.destination, target.name, nbytes, saved, files, is_lossy)


@contextmanager
def _parents(folder: str) -> Iterator[None]:
    """Make the missing folders above a new one. They go again if nothing is saved in them."""
    missing, made = [], []
    while os.path.isabs(folder) and not os.path.lexists(folder := os.path.dirname(folder)):
        missing.append(folder)
    try:
        for path in reversed(missing):
            try:
                os.mkdir(path)
                made.append(path)
                Access(progress.current().umask).apply(path)
            except FileExistsError:  # another save made it meanwhile
                pass
            except OSError as error:
                raise DiskError(f"cannot make the folder {path}: {error.strerror}") from None
        yield
    finally:
        for path in reversed(made):
            with suppress(OSError):
                os.rmdir(path)


def _in_member(job: Job) -> Job:
    """If the tree lies in one member of a container, write it as if that member were open."""
    for home, member in job.source.innermost.items() if job.origin else ():
        if job.origin[: len(home)] == home:
            own = set(member.sources)  # the container's other files are spared too
            others = (file for file in job.source.sources if file not in own)
            source = member._replace(sources=(*member.sources, *others))
            return replace(job, source=source, origin=job.origin[len(home) :])
    return job


def _verify_members(job: Job) -> None:
    """Check an archive's checksums of the members being written, lest damage get fresh ones."""
    for home, member in (job.source.innermost or {(): job.source}).items():
        for name, data in member.checksummed.items() if find(job.root, home) else ():
            verify(data, name, job.context)


def write_bytes(file: str, content: bytes, guard: Callable[[], None] = lambda: None) -> None:
    """Write a file that is not a checkpoint, atomically. `guard` may refuse, before the commit."""
    plan = _alone(PlannedFile(0, lambda output: output.write(content)), file)
    execute(plan, file, lambda _: guard(), read_back=False, context=ReadContext())


def write_events(
    folder: str, graph: Graph | None, histograms: list[Histogram], step: int, context: ReadContext
) -> str:
    """Add a TensorBoard event file to a folder, which is made if missing. Returns its path."""
    from graftd_daemon.formats.tensorflow import events

    name, content = events.event_file(graph, histograms, step, context)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise from_os_error(error, folder) from None
    write_bytes(file := os.path.join(folder, name), content)
    return file


def _plan(job: Job, target: Format) -> tuple[FolderPlan, bool]:
    """Adapt the tree and plan its files. Also returns whether any value is left out."""
    from graftd_daemon.formats.adapt import adapt

    if urls.is_bucket(job.destination):
        places.settle_saves(job.destination)
    else:
        with suppress(DiskError):  # the commit reports this, if it stands in the way
            commit.finish_interrupted(folder_of(job.destination))
    if not target.is_container:  # which adapts each of its members
        job = adapt(job, registry.named(job.source.format), target)
    is_unsafe = job.weights_only and job.lost
    holder = "a member" if target.is_container else target.title
    limit = "torch's safe loader cannot take" if is_unsafe else f"{holder} cannot hold"
    plan = target.codec.plan(job)
    if job.lost:
        lines = [f"  {line}" for line in job.lost[:20]]
        if len(job.lost) > 20:
            lines.append(f"  and {len(job.lost) - 20:,} more")
        heading = f"{limit} {counted(len(job.lost), 'value')}"
        if not job.lossy:
            advice = "Add --lossy to leave them out, or `export` a directory that has only tensors"
            raise LossyError("\n".join([heading + ":", *lines, advice]))
        progress.warn("\n".join([heading + ", so these were left out:", *lines]))
    return _like_its_source(plan, job), bool(job.lost)


def _alone(file: PlannedFile, destination: str) -> FolderPlan:
    folder, name = os.path.split(destination)
    return FolderPlan(folder, {name: file}, [], whole_folder=False)


def _like_its_source(plan: Plan, job: Job) -> FolderPlan:
    """Limit the permissions of new files to those of the weights that they come from."""
    source = job.source
    if isinstance(plan, PlannedFile):
        plan = _alone(plan, job.destination)
    else:
        plan = plan._replace(like=source.path if os.path.isdir(source.path) else None)
    weights = max(source.sources, key=lambda file: file.size).path if source.sources else None
    files = {name: file._replace(like=file.like or weights) for name, file in plan.files.items()}
    return plan._replace(files=files)


def _destination(plan: FolderPlan, destination: str) -> Destination:
    folder, files = plan.folder, plan.files
    companions = [name for name in list(files)[:-1] if name.endswith(_COMPANIONS)]
    contents = Contents(list(files), plan.superseded, plan.amended, companions)
    if urls.is_bucket(folder):
        from graftd_daemon.storage.remote.destination import BucketFolder

        return BucketFolder(folder, contents, {name: file.nbytes for name, file in files.items()})
    home = os.path.dirname(folder) if plan.whole_folder and not os.path.lexists(folder) else folder
    if not os.path.isdir(home):
        raise DiskError(f"cannot write {destination}: there is no folder {home}")
    for path in plan.replaced_paths():
        if os.path.exists(path) and not os.path.isfile(path):
            raise DiskError(f"cannot write {path}: it is there already, and is not a regular file")
    return LocalFolder(folder, contents, plan.space_needed, plan.like)


def rehearse(plan: FolderPlan, destination: str) -> None:
    """Make the refusals that `execute` makes before it writes anything."""
    _destination(plan, destination).close()


def execute(
    plan: FolderPlan,
    destination: str,
    before_commit: BeforeCommit,
    read_back: bool,
    context: ReadContext,
) -> tuple[int, Checkpoint | None]:
    """Write and commit. Returns the bytes written and, if asked, the checkpoint as it now is.

    `before_commit` runs while other daemons are shut out. If this raises, nothing was changed.
    """
    folder, files, amended = plan.folder, plan.files, plan.amended
    task = progress.current()
    task.begin(f"writing {os.path.basename(destination)}", sum(f.nbytes for f in files.values()))
    try:
        with closing(_destination(plan, destination)) as place:
            staged = [(place.create(name, f.like), f.write) for name, f in files.items()]
            receipts = write_all(staged, context)
            place.collect(receipts)
            stamps = {receipt.name: receipt.stamp for receipt in receipts}
            checkpoint = _read_back(plan, destination, place, receipts) if read_back else None

            def guard() -> None:
                task.advance()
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
            text += f". It needs {format_size(plan.space_needed)}. {space.advice(home)}"
        raise DiskError(text) from None
    return sum(stamp.size for stamp in stamps.values()), checkpoint


def _read_back(
    plan: FolderPlan, destination: str, place: Destination, receipts: list[Receipt]
) -> Checkpoint:
    folder, superseded = plan.folder, plan.superseded
    staged = {os.path.join(folder, receipt.name): receipt.path for receipt in receipts}
    overlay = Overlay(staged, {os.path.join(folder, name) for name in superseded})
    if not plan.whole_folder and len(staged) > 1 and f"{destination}.index" not in staged:
        destination = destination.removesuffix(".index")  # TensorFlow goes by its prefix
    elif plan.whole_folder and destination in overlay.superseded:
        destination = list(staged)[-1]  # it was opened by an entry file that is now another
    candidate: Candidate = StagedCandidate(destination, overlay)
    if place.view:
        candidate = RemoteCandidate(destination, place.view)
    try:
        return read_candidate(candidate)
    except FormatError as error:
        raise InternalError(
            f"the save did not read back, so nothing was changed: {error}"
        ) from None
    except DiskError as error:
        raise DiskError(f"cannot read the save back, so nothing was changed: {error}") from None
