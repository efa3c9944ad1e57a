"""Save and export: where to, in which format, and whether it may replace what is there."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats import inventory, versions, write
from graftd_daemon.formats import registry as formats
from graftd_daemon.formats.api import Candidate, Checkpoint, Format, Job
from graftd_daemon.formats.inventory import Inventory
from graftd_daemon.formats.open import canonical
from graftd_daemon.sessions import refusals
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.registry import Registry
from graftd_daemon.sessions.session import Session
from graftd_daemon.storage.sources import Stamp
from graftd_protocol.errors import ConflictError, Error, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

# Two batches that save over each other's files would otherwise wait for each other for ever.
_PATIENCE_SECONDS = 5


class Request(NamedTuple):
    destination: str | None
    context: ReadContext
    format: str | None = None
    shard_bytes: int | None = None
    force: bool = False
    lossy: bool = False
    dry_run: bool = False


class Written(NamedTuple):
    file: str
    format: str
    nbytes: int
    checkpoint: Checkpoint | None
    files: Inventory


def _target(session: Session, request: Request, root: Node, origin: Path) -> tuple[Format, Job]:
    given = request.destination or session.path
    destination, source = canonical(given), session.checkpoint
    job = Job(
        root, source, destination, origin, shard_bytes=request.shard_bytes, context=request.context
    )
    target = formats.for_destination(destination, source, request.format)
    is_own = destination == session.path
    is_folder = (
        given.endswith("/")
        or (os.path.isdir(destination) and not target.writes_folders)
        or (is_own and source.format == "hf")
    )
    if request.shard_bytes is not None and not os.path.splitext(destination)[1] and not is_own:
        is_folder = True
    if is_own and request.format is None:
        target = formats.named(source.format)
    elif is_folder and not (request.format and target.writes_folders):
        own = formats.named(source.format) if source.format in ("saved-model", "dcp") else None
        if own and not (request.format or origin):
            progress.notice(
                "a DEST that ends in / is a Hugging Face folder, which gets only the weights; "
                f"`--format {own.name}` writes {own.title}"
            )
        job.shard_format, target = request.format, formats.named("hf")
    if target.writes_folders and not is_own and os.path.isdir(destination):
        for other in formats.FORMATS:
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


def _write(
    registry: Registry, session: Session, request: Request, target: Format, job: Job
) -> Written:
    destination, is_own = job.destination, job.destination == session.path
    if session.conflict:
        raise ConflictError(session.conflict)
    for source in session.checkpoint.sources:
        source.check()
    harms = refusals.harms_of(session, job, target.name)
    plan = write.make_plan(job, target, request.lossy)

    def guard() -> None:
        replaced = write.replaced_paths(plan, destination)
        refusals.check(registry, session, job, replaced, harms, request.force)

    def before_commit(stamps: dict[str, Stamp]) -> None:
        guard()  # again, since writing may have taken minutes
        if is_own:
            session.note_save({os.path.basename(name): stamp for name, stamp in stamps.items()})

    guard()
    for harm in harms:
        progress.warn(harm.text)
    session.mention_mix()
    files = inventory.of(job, plan)
    if request.dry_run:
        write.check(plan, destination)
        return Written(destination, target.name, 0, None, files)
    nbytes, checkpoint = write.execute(
        plan, destination, before_commit, read_back=True, context=job.context
    )
    if not job.origin:
        inventory.mention_left_behind(files)
    return Written(destination, target.name, nbytes, checkpoint, files)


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
        progress.notice(f"there were no edits to save here; there are some in {listed(waiting)}")


@contextmanager
def _after_commit(consequence: str) -> Iterator[None]:
    """The files are in place, so whatever fails now is a warning, and the save succeeded."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Error | OSError):
            logging.getLogger(__name__).exception("a bug after a save's commit")
        progress.warn(f"the save is complete, but {consequence}: {error}")


def _mention_repair(old: Checkpoint, new: Checkpoint) -> None:
    """The note that the open gave is still on the screen."""
    if old.problems and not new.problems:
        progress.notice(f"what was noted on opening does not apply to the saved {new.path}")


def _leave_saved(client: Client, session: Session, file: str) -> None:
    """Take the client's edits out of a session, now that another file holds them."""
    history = session.view(client)
    try:
        if {record.author for record in history.unsaved} == {client.author}:
            if batch := session.batch_of(client):
                batch.one_step = False
            session.commit(client, history.reverted(client.author, f"revert: saved as {file}"))
    finally:
        session.end(client, keep=True)


def save(
    registry: Registry, client: Client, session: Session, request: Request, command: str
) -> tuple[Written, Session]:
    """Write the client's view. Returns the session that it is in afterwards. Needs the turn."""
    history = session.view(client) if request.dry_run else session.settled_view(client)
    target, job = _target(session, request, history.root, ())
    others = sorted({record.author for record in history.unsaved} - {client.author})
    new = session
    with ExitStack() as stack:
        neighbour = None if session.private else registry.at(job.destination)
        if neighbour is not None and neighbour is not session:
            stack.enter_context(neighbour.changing(client, _PATIENCE_SECONDS))
        written = _write(registry, session, request, target, job)
        if others:
            progress.notice(f"this save includes edits by {listed(others)}")
        if request.dry_run:
            return written, session
        saved, lossy = written.checkpoint, bool(job.lost)
        assert saved is not None
        _mention_repair(job.source, saved)
        if saved.path == session.path:
            with _after_commit("its files could not be marked as saved together"):
                versions.mark_partial_save(job.source, saved)
            with _after_commit("the session could not tidy up"):
                session.adopt_save(client, saved, session, command, lossy)
                _mention_edits_nearby(registry, session, bool(history.state.unsaved))
            return written, session
        with _after_commit(f"{saved.path} could not be opened"):
            new = registry.open(client, saved.path, session.private, saved)
            with new.changing(client):
                if not new.unsaved_count:
                    new.adopt_save(client, saved, session, command, lossy)
    if new is not session:
        with _after_commit(f"the session of {session.path} is as it was before this command"):
            _leave_saved(client, session, written.file)
        registry.leave(client, session)
    return written, new
