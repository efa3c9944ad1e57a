"""Save and export: where to, in which format, and whether it may replace what is there."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from graftd_daemon.core import task
from graftd_daemon.core.tree import Node
from graftd_daemon.formats import opening, table, writing
from graftd_daemon.formats.checkpoint import Candidate, Checkpoint
from graftd_daemon.formats.format import Format
from graftd_daemon.formats.planning import Job
from graftd_daemon.sessions.clients import Client
from graftd_daemon.sessions.registry import Registry
from graftd_daemon.sessions.session import Session
from graftd_daemon.storage.sources import Stamp, stamp_at
from graftd_protocol.errors import (
    ConflictError,
    ExistsError,
    SourceChangedError,
    UnsavedError,
    UsageError,
)
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

# Two batches that save over each other's files would otherwise wait for each other for ever.
_PATIENCE_SECONDS = 5


class Request(NamedTuple):
    destination: str | None
    format: str | None = None
    shard_bytes: int | None = None
    force: bool = False
    lossy: bool = False


class Written(NamedTuple):
    file: str
    format: str
    nbytes: int
    checkpoint: Checkpoint | None


def _target(session: Session, request: Request, root: Node, origin: Path) -> tuple[Format, Job]:
    given = request.destination or session.path
    destination, source = opening.canonical(given), session.checkpoint
    job = Job(root, source, destination, origin, shard_bytes=request.shard_bytes)
    target = table.for_destination(destination, source, request.format)
    is_own = destination == session.path
    is_folder = (
        given.endswith("/")
        or (os.path.isdir(destination) and not target.writes_folders)
        or (is_own and source.format == "hf")
    )
    if request.shard_bytes is not None and not os.path.splitext(destination)[1] and not is_own:
        is_folder = True
    if is_own and request.format is None:
        target = table.named(source.format)
    elif is_folder and not (request.format and target.writes_folders):
        own = table.named(source.format) if source.format in ("saved-model", "dcp") else None
        if own and not (request.format or origin):
            task.notice(
                "a DEST that ends in / is a Hugging Face folder, which gets only the weights; "
                f"`--format {own.name}` writes {own.title}"
            )
        job.shard_format, target = request.format, table.named("hf")
    if target.writes_folders and not is_own and os.path.isdir(destination):
        for other in table.FORMATS:
            if (
                other.writes_folders
                and other is not target
                and other.claims(Candidate(destination))
            ):
                raise UsageError(
                    f"{destination} holds {other.title}, and this would write {target.title} "
                    f"beside it; choose another folder, or add `--format {other.name} -f`"
                )
    if request.shard_bytes is not None and target.name != "hf":
        raise UsageError("--shard needs a folder: give a destination that ends in /")
    if request.shard_bytes == 0:
        raise UsageError("--shard needs a size above zero")
    if target.name == "hf" and not is_own and os.path.isfile(destination):
        raise UsageError(f"{destination} is a file, so it cannot become a folder")
    return target, job


def _refuse_if_others_have_edits(
    registry: Registry, session: Session, destination: str, replaced: list[str]
) -> None:
    registry.at(destination)
    stamps = set(map(stamp_at, replaced))
    for other in registry.sessions:
        if other is session or other.private or not other.unsaved_count:
            continue
        sources = other.checkpoint.sources
        if other.path == destination or any(
            s.stamp in stamps or s.path in replaced for s in sources
        ):
            raise UnsavedError(
                f"{other.path} has {counted(other.unsaved_count, 'unsaved edit')} in another "
                "session; `save` or `revert` them there first"
            )


def _check_own_file(session: Session, force: bool) -> None:
    for source in session.checkpoint.sources:
        source.check()
        if not force and stamp_at(source.path) not in (None, source.stamp):
            raise SourceChangedError(
                f"{source.path} changed on disk after it was opened; `reload` replays your edits "
                "on the new file, `save DEST` keeps both, and `save -f` replaces it"
            )


def _write(
    registry: Registry, session: Session, request: Request, target: Format, job: Job
) -> Written:
    destination, is_own = job.destination, job.destination == session.path
    if session.conflict:
        raise ConflictError(session.conflict)
    for source in session.checkpoint.sources:
        source.check()
    plan = writing.make_plan(job, target, request.lossy)

    def guard() -> None:
        replaced = writing.replaced_paths(plan, destination)
        _refuse_if_others_have_edits(registry, session, destination, replaced)
        own_files = {source.path for source in session.checkpoint.sources}
        if is_own and not job.exporting:
            _check_own_file(session, request.force)
        elif is_own or not own_files.isdisjoint(replaced):
            raise UsageError(f"{destination} is this session's own file; `save` writes that")
        elif replaced and not request.force:
            names = listed([os.path.basename(path) for path in replaced])
            what = (
                f"{destination} already holds {names}"
                if os.path.isdir(destination)
                else f"{destination} already exists"
            )
            raise ExistsError(f"{what}; add -f to overwrite")
        for path in () if request.force else replaced:
            if os.path.exists(path) and not os.access(path, os.W_OK):
                raise ExistsError(f"{path} is read-only; add -f to overwrite")

    def before_commit(stamps: dict[str, Stamp]) -> None:
        guard()  # again, since writing may have taken minutes
        if is_own:
            session.note_save({os.path.basename(name): stamp for name, stamp in stamps.items()})

    guard()
    nbytes, checkpoint = writing.execute(plan, destination, before_commit, not job.exporting)
    return Written(destination, target.name, nbytes, checkpoint)


def export(
    registry: Registry,
    session: Session,
    request: Request,
    origin: Path,
    root: Node,
    prepare: Callable[[Job], None],
) -> Written:
    target, job = _target(session, request, root, origin)
    job.exporting = True
    prepare(job)
    return _write(registry, session, request, target, job)


def _mention_edits_nearby(registry: Registry, session: Session, had_edits: bool) -> None:
    """A trainer may have pointed `last.pt` at another file since the edits were made."""
    folder = os.path.dirname(session.path)
    waiting = [
        other.path
        for other in registry.sessions
        if other.unsaved_count and not other.private and os.path.dirname(other.path) == folder
    ]
    if waiting and not had_edits:
        task.notice(f"there were no edits to save here; there are some in {listed(waiting)}")


def save(
    registry: Registry, client: Client, session: Session, request: Request, command: str
) -> tuple[Written, Session]:
    """Write the client's view. Returns the session that it is in afterwards. Needs the turn."""
    history = session.settled_view(client)
    target, job = _target(session, request, history.root, ())
    others = sorted({record.author for record in history.unsaved} - {client.author})
    with ExitStack() as stack:
        neighbour = None if session.private else registry.at(job.destination)
        if neighbour is not None and neighbour is not session:
            stack.enter_context(neighbour.changing(client, _PATIENCE_SECONDS))
        written = _write(registry, session, request, target, job)
        assert written.checkpoint is not None
        if others:
            task.notice(f"this save includes edits by {listed(others)}")
        if written.checkpoint.path == session.path:
            _mention_edits_nearby(registry, session, bool(history.state.unsaved))
            session.adopt_save(client, written.checkpoint, session, command, bool(job.lost))
            return written, session
        new = registry.open(client, written.checkpoint.path, session.private, written.checkpoint)
        with new.changing(client):
            if not new.unsaved_count:
                new.adopt_save(client, written.checkpoint, session, command, bool(job.lost))
    if history.state.unsaved and not others:
        reverted = history.reverted(client.author, f"revert: saved as {written.file}")
        if batch := session.batch_of(client):
            batch.one_step = False
        session.commit(client, reverted)
    session.end(client, keep=True)
    registry.leave(client, session)
    return written, new
