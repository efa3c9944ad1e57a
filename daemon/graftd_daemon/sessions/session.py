"""One open checkpoint, shared by every client that opens it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from msgspec.structs import replace

from graftd_daemon.compute.memory.residency import Residency
from graftd_daemon.core import progress
from graftd_daemon.core.edits import history as histories
from graftd_daemon.core.edits.history import History, Record
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import whole_of
from graftd_daemon.sessions import cache, versions
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.edit_lock import Turn
from graftd_daemon.sessions.journal import replay
from graftd_daemon.sessions.journal.journal import Journal
from graftd_daemon.sessions.journal.spool import twins
from graftd_daemon.storage import descriptors
from graftd_daemon.storage.descriptors import Pin
from graftd_daemon.storage.sources import Stamp, refs_of
from graftd_protocol import paths
from graftd_protocol.errors import (
    CancelledError,
    ConflictError,
    Error,
    SourceChangedError,
    UsageError,
)
from graftd_protocol.units import counted

Moves = list[list[tuple[str, str]]]
Announce = Callable[["Session", str, dict[str, object]], None]

_MOST_PATHS = 1000
_FILE = "the file on disk"


class Batch:
    """A history that only its client sees, until it commits."""

    def __init__(self, client: Client, history: History, one_step: bool) -> None:
        self.client = client
        self.history = history
        self.one_step = one_step


def moves_between(before: History, after: History) -> Moves:
    """Groups of simultaneous moves, in order, for clients' directories to follow."""
    records = after.since(before)
    groups = histories.moves(records)
    if len(records) == 1 and records[0].action in ("undo", "redo"):
        step = before.next_step(records[0].action)
        groups = histories.moves([step.record] if step else [], records[0].action == "undo")
    elif len(records) == 1 and records[0].action == "revert":
        groups = histories.moves(before.unsaved, backwards=True)
    return [
        [(paths.spell(old), paths.spell(new)) for old, new in group[:_MOST_PATHS]]
        for group in groups[:_MOST_PATHS]
    ]


def _paths_between(before: History, after: History) -> list[str]:
    records = after.since(before)
    if len(records) == 1 and records[0].action in ("undo", "redo"):
        step = before.next_step(records[0].action)
        records = [step.record] if step else records
    touched = [path for record in records for change in record.changes for path in change.touched()]
    if len(touched) > _MOST_PATHS or not all(record.changes for record in records):
        return ["/"]
    return [paths.spell(path) for path in dict.fromkeys(touched)]


class Session:
    def __init__(
        self,
        session_id: str,
        cached: cache.Cached,
        residency: Residency,
        announce: Announce,
        private: bool,
    ) -> None:
        checkpoint = cached.checkpoint
        self.id = session_id
        self.path = checkpoint.path
        self.private = private
        self._cached = cached
        self.history = History.starting_at(checkpoint.root)
        self.residency = residency
        self.clients: set[Client] = set()
        self.turn = Turn()
        self.last_used = time.monotonic()
        self.closed = False
        self.reloads = 0
        # Set while recovered edits do not fit the file. The tree is then the file's own.
        self.conflict: str | None = None
        self.mix = versions.mix_in(checkpoint)
        self._mix_is_accepted = False
        self._announce = announce
        self._batch: Batch | None = None
        self._journal = None if private else Journal(session_id, checkpoint, 0)
        self._pin: Pin | None = None  # of the checkpoint's files
        self._earlier_pins: list[Pin] = []  # of the files from before its saves and reloads

    @property
    def checkpoint(self) -> Checkpoint:
        return self._cached.checkpoint

    def _pin_files(self) -> None:
        """Keep the checkpoint's files open if an edit, an undo or a redo starts from them."""
        history, refs = self.history, refs_of(self.checkpoint.sources)
        steps = filter(None, map(history.next_step, ("undo", "redo")))
        if self.unsaved_count or self._batch:
            self._pin = Pin(refs, "edits", self.path).open()
        elif any(step.state.saved_root is history.saved.root for step in steps):
            self._pin = Pin(refs, "undo", self.path).open()
        else:
            self._pin = None

    @property
    def unsaved_count(self) -> int:
        return self.history.state.unsaved_count

    @property
    def is_stale(self) -> bool:
        return self.conflict is not None or not self.checkpoint.is_current

    @cached_property
    def part_of(self) -> str | None:
        """The sharded model that this file is one shard of. Its index can take long to read."""
        whole = whole_of(self.checkpoint)
        return whole.path if whole else None

    @property
    def mix_warning(self) -> str | None:
        """Why the checkpoint's files may be of two versions, if they may."""
        return self.mix.warning() if self.mix and not self._mix_is_accepted else None

    def mix_of(self, checkpoint: Checkpoint) -> versions.Mix | None:
        """Judge another reading of this session's files by what the session has seen of them."""
        mix = versions.mix_after(self.checkpoint, checkpoint, self.mix)
        if mix is None or (mix is self.mix and self._mix_is_accepted):
            return versions.mix_in(checkpoint)
        return mix

    def mention_mix(self) -> None:
        if warning := self.mix_warning:
            progress.warn(warning)

    def batch_of(self, client: Client) -> Batch | None:
        batch = self._batch
        return batch if batch and batch.client is client else None

    def view(self, client: Client) -> History:
        batch = self.batch_of(client)
        return batch.history if batch else self.history

    @contextmanager
    def changing(self, client: Client, patience: float = float("inf")) -> Iterator[None]:
        self.turn.take(client, patience)
        try:
            if self.closed:
                raise ConflictError(f"the session of {self.path} was closed; open it again")
            yield
        finally:
            self.turn.release()

    def commit(self, client: Client, history: History) -> None:
        """Make `history`, which continues the client's view, the session's. Needs the turn."""
        if batch := self.batch_of(client):
            batch.history = history
        else:
            self._publish(client, history)

    def _publish(self, client: Client, history: History) -> None:
        records = history.since(self.history)
        if records:
            if self._journal:
                self._journal.append(records, history.state.unsaved_count)
            self._become(history, records, client, moves_between(self.history, history))

    def _become(
        self, history: History, records: list[Record], client: Client | None, moves: Moves
    ) -> None:
        before, self.history = self.history, history
        if batch := self._batch:
            batch.history = history
        self._pin_files()
        self.reloads += any(record.action == "reload" for record in records)
        is_new_file = records[-1].action in ("save", "reload")
        event = {
            "revision": history.revision,
            "author": records[-1].author,
            "paths": ["/"] if is_new_file else _paths_between(before, history),
            "action": records[-1].action,
            "command": "; ".join(record.command for record in records[-20:]),
            "moves": moves,
            "unsaved": self.unsaved_count,
            "client": client and client.id,
        }
        self._announce(self, "graftd/didChange", event)

    def begin(self, client: Client, one_step: bool) -> None:
        if self.batch_of(client):
            raise UsageError("a batch is already open")
        with self.changing(client):
            self.refresh(client)
            self.turn.take(client)
            self._batch = Batch(client, self.history, one_step)
            self._pin_files()

    def settled_view(self, client: Client) -> History:
        """The client's view, with the edits of a one-step batch joined into one."""
        history, batch = self.view(client), self.batch_of(client)
        records = history.since(self.history)
        if batch is None or not batch.one_step or len(records) < 2:
            return history
        command = "; ".join(record.command for record in records)
        script = tuple(line for record in records for line in record.script or (record.command,))
        changes = (change for record in records for change in record.changes)
        record = self.history.record("edit", records[0].author, command, *changes)
        batch.history = self.history.edited(
            replace(record, revision=history.revision, script=script), history.root
        )
        return batch.history

    def end(self, client: Client, keep: bool) -> None:
        if self.batch_of(client) is None:
            return
        try:
            if keep:
                self._publish(client, self.settled_view(client))
        finally:
            self._batch = None
            self._pin_files()
            self.turn.release()

    def note_save(self, stamps: dict[str, Stamp]) -> None:
        if self._journal:
            self._journal.note_save(stamps)

    def adopt_save(
        self, client: Client, checkpoint: Checkpoint, source: "Session", command: str, lossy: bool
    ) -> None:
        """Move to the checkpoint that was just saved from `client`'s view of `source`.

        `source` is this session or another, and its history comes along for undo.
        """
        history = source.view(client)
        history = replace(history, revision=max(history.revision, self.history.revision))
        written, saved = (
            history.root,
            history.saved_as(checkpoint.root, client.author, command, lossy=lossy),
        )
        start = self.history if source is self else history
        earlier = {ref for pin in source._earlier_pins for ref in pin.refs}
        earlier.update(refs_of(source.checkpoint.sources))
        self._earlier_pins = [Pin(earlier, "undo", self.path)] if saved.done or saved.undone else []
        try:
            if self._journal:
                self._journal.restart(checkpoint, saved.revision, written, source._journal)
            if source is not self:
                self.mix = None
                self.residency.unload()
            elif self.residency.blocks():
                self.residency.carry_over(twins(written, checkpoint.root))
        finally:
            # Edits that stayed unsaved here would be made a second time by the next reload.
            self._cached, self.conflict = cache.Cached(checkpoint), None
            self._become(saved, saved.since(start), client, moves_between(start, saved))

    def refresh(self, client: Client) -> Error | None:
        """Follow a file that was rewritten, if no edit is at stake. Returns why that failed."""
        if self.view(client).state.unsaved or not self.is_stale or not self.turn.try_take(client):
            return None
        try:
            if not self.view(client).state.unsaved and self.is_stale and not self.closed:
                self.reload(None, _FILE)
        except Error as error:
            return error
        finally:
            self.turn.release()
        return None

    def reload(self, client: Client | None, author: str, skip_conflicts: bool = False) -> None:
        """Read the file again and replay the unsaved edits on it. Needs the turn.

        A client that asks for this when nothing has changed accepts the files as one version.
        """
        accepts = client is not None and self.checkpoint.is_current
        cached = cache.read(self.path)
        checkpoint = cached.checkpoint
        if not checkpoint.is_current:
            raise SourceChangedError(f"{self.path} is still being written; try again in a moment")
        known = self.mix, self._mix_is_accepted
        mix = versions.mix_after(self.checkpoint, checkpoint, self.mix)
        # Queries do not wait for the turn, so a mix is known before its tree and outlasts it.
        if mix and mix is not self.mix:
            self.mix, self._mix_is_accepted = mix, False
        try:
            self._rebase(client, cached, author, skip_conflicts)
        except BaseException:
            self.mix, self._mix_is_accepted = known
            raise
        self.mix = mix
        self.mention_mix()
        self._mix_is_accepted |= accepts

    def _rebase(self, client: Client | None, cached: cache.Cached, author: str, skip: bool) -> None:
        checkpoint, old_files = cached.checkpoint, refs_of(self.checkpoint.sources)
        old = self.view(client) if client else self.history
        start = replace(old, done=None, undone=None).saved_as(
            checkpoint.root, author, "reload", "reload"
        )
        history = replay.replayed(start, old.unsaved, skip)
        if self._journal and history.state.unsaved:
            self._journal.rebase(checkpoint, start.revision, history.since(start))
        elif self._journal:
            self._journal.restart(checkpoint, start.revision)
        if self.residency.blocks():
            self.residency.unload()
            progress.warn("tensors that were loaded came from the old file; `load` them again")
        if history.state.unsaved:  # a replayed edit may still hold values of the old files
            self._earlier_pins.append(Pin(old_files, "edits", self.path))
        else:
            self._earlier_pins = []
        self._cached, self.conflict = cached, None
        self._become(history, start.since(old), client, [])
        descriptors.retire(set(old_files).difference(refs_of(checkpoint.sources)))

    def recover(self) -> None:
        """Bring back what an earlier daemon had acknowledged and not saved."""
        assert self._journal is not None
        try:
            self._recover_from(self._journal)
        except BaseException:
            self._journal.release()
            raise
        self._pin_files()

    def _recover_from(self, journal: Journal) -> None:
        try:
            found = journal.recover()
        except ConflictError as error:
            progress.warn(str(error))
            return
        if found is None:
            return
        if found.warning:
            progress.warn(found.warning)
        try:
            root = self.checkpoint.root
            self.history = replay.recovered(root, found.revision, found.records, found.same_files)
        except CancelledError:
            raise
        except (Error, KeyError) as error:
            progress.warn(journal.set_aside(f"its edits no longer fit the file ({error})"))
            return
        if not self.unsaved_count:
            self.history = History.starting_at(root, self.history.revision)
            journal.restart(self.checkpoint, self.history.revision)
            return
        progress.notice(f"recovered {counted(self.unsaved_count, 'unsaved edit')}")
        if found.same_files:
            return
        self.mix = versions.mix_since(self.checkpoint, found.unchanged)
        if found.has_begun_save:
            # Whoever wrote the file may have started from that save, and no stamp tells.
            self.conflict = (
                "the daemon stopped after it began to save these edits, and the file has changed "
                "since, so it may hold them already. It is shown as it is on disk: `revert` drops "
                "them, and `reload` makes them on it"
            )
            return
        try:
            self._rebase(None, self._cached, _FILE, skip=False)
            progress.warn("the file has changed since they were made; they are now on the new one")
        except ConflictError as error:
            self.conflict = str(error)

    def close(self) -> None:
        self.closed = True
        self.residency.unload()
        if self._journal:
            self._journal.discard()
        refs = [ref for pin in self._earlier_pins for ref in pin.refs]
        self._pin, self._earlier_pins = None, []
        descriptors.retire(refs + refs_of(self.checkpoint.sources))
