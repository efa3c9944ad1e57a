"""What a save means for sessions: whose edits it must spare, and where its caller ends up."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from graftd_daemon.core import progress
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint, Harm, Options
from graftd_daemon.formats.open import canonical
from graftd_daemon.formats.write import Written, write_tree
from graftd_daemon.health import rank_copies, saved_model
from graftd_daemon.sessions import versions
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.registry import Registry
from graftd_daemon.sessions.session import Session
from graftd_daemon.storage.sources import Stamp, stamp_at
from graftd_protocol.errors import (
    ConflictError,
    Error,
    SourceChangedError,
    UnsavedError,
    UsageError,
)
from graftd_protocol.units import counted, listed

# Two batches that save over each other's files would otherwise wait for each other for ever.
_PATIENCE_SECONDS = 5


def spare_edits(
    registry: Registry, destination: str, replaced: list[str], writer: Session | None = None
) -> None:
    """Refuse to replace files on which a session other than the writer's has unsaved edits."""
    registry.at(destination)
    stamps = set(map(stamp_at, replaced))
    for other in registry.sessions:
        if other is writer or other.private or not other.unsaved_count:
            continue
        sources = other.checkpoint.sources
        if other.path == destination or any(
            s.stamp in stamps or s.path in replaced for s in sources
        ):
            raise UnsavedError(
                f"{other.path} has {counted(other.unsaved_count, 'unsaved edit')} in another "
                "session; `save` or `revert` them there first"
            )


def write_from(
    registry: Registry,
    session: Session,
    root: Node,
    destination: str,
    options: Options,
    like: Checkpoint | None = None,
) -> Written:
    """Write a tree that came from a session, which stays as it is.

    `like` gives the side files and the division into shards, in place of the session's checkpoint.
    """
    if session.conflict:
        raise ConflictError(session.conflict)
    source, file, harms = session.checkpoint, canonical(destination), []
    # A plain save in place leaves each version in its own files, where it can still be told.
    is_plain = options.shard_bytes is None and options.format in (None, source.format)
    blends = file != session.path or not is_plain
    if blends and session.mix and session.mix.witnessed and (mixed := session.mix_warning):
        way_out = "Wait for their writer, or `reload` if it has finished"
        harms.append(Harm(mixed, way_out, SourceChangedError))
    else:
        session.mention_mix()

    def before_commit(stamps: dict[str, Stamp]) -> None:
        if file == session.path:
            session.note_save({source.file_name(name): stamp for name, stamp in stamps.items()})

    def guard(replaced: list[str]) -> None:
        spare_edits(registry, file, replaced, writer=session)
        for each in (source, like) if like else ():
            own = {each.path, each.model_folder(), *(held.path for held in each.sources)}
            if not own.isdisjoint([file, *replaced]):
                raise UsageError(f"this would write over {each.path}, which it reads")

    written = write_tree(
        root,
        destination,
        options,
        like or source,
        harms=harms,
        guard=guard,
        before_commit=before_commit,
    )
    if written.format != source.format and not options.dry_run:
        with _after_commit("the ranks' copies could not be compared"):
            rank_copies.warn_of_dropped(source, options.origin, options.context)
    if written.checkpoint and not like:
        with _after_commit("it could not be held against its architecture"):
            saved_model.warn_if_unloadable(source, written.checkpoint)
    return written


def _mention_edits_nearby(registry: Registry, session: Session, had_edits: bool) -> None:
    """Point to unsaved edits in the folder, since a trainer may have moved `last.pt` from them."""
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
    """Turn a failure into a warning, since the files are in place and the save succeeded."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Error | OSError):
            logging.getLogger(__name__).exception("a bug after a save's commit")
        progress.warn(f"the save is complete, but {consequence}: {error}")


def _mention_repair(old: Checkpoint, new: Checkpoint) -> None:
    """Say so if the save mended what was noted on opening, which may still be on the screen."""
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
    registry: Registry,
    client: Client,
    session: Session,
    destination: str | None,
    options: Options,
    command: str,
) -> tuple[Written, Session]:
    """Write the client's view. Returns the session that it is in afterwards. Needs the lock."""
    history = session.view(client) if options.dry_run else session.settled_view(client)
    destination, source = destination or session.path, session.checkpoint
    others = sorted({record.author for record in history.unsaved} - {client.author})
    new = session
    with ExitStack() as stack:
        neighbour = None if session.private else registry.at(canonical(destination))
        if neighbour is not None and neighbour is not session:
            stack.enter_context(neighbour.changing(client, _PATIENCE_SECONDS))
        written = write_from(registry, session, history.root, destination, options)
        if others:
            progress.notice(f"this save includes edits by {listed(others)}")
        if options.dry_run:
            return written, session
        saved, lossy = written.checkpoint, written.is_lossy
        assert saved is not None
        _mention_repair(source, saved)
        if saved.path == session.path:
            with _after_commit("its files could not be marked as saved together"):
                versions.mark_partial_save(source, saved)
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
