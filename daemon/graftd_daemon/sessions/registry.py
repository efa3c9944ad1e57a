"""All of the daemon's sessions and clients."""

import hashlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from graftd_daemon.compute.memory.residency import Budget, Residency
from graftd_daemon.core import progress
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import canonical
from graftd_daemon.sessions import cache, versions
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.journal import folders, journal
from graftd_daemon.sessions.session import Session
from graftd_daemon.sessions.transfers import Offers
from graftd_daemon.storage import descriptors, output
from graftd_protocol.errors import Error, NotFoundError, UnsavedError
from graftd_protocol.units import counted, listed

# Sessions with no client, edit or resident tensor are only a cache of headers and old undo steps.
_MOST_IDLE_SESSIONS = 32
_IDLE_SESSION_SECONDS = 3600
_CROWDED_DISK_SECONDS = 60


def session_id(path: str) -> str:
    """Derive a session's id from its path, so that it names the same file after a restart."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _crowding_their_disks() -> set[str | None]:
    """Find the sessions whose deleted files take more of a disk than is free on it."""
    taken, files = Counter[tuple[str | None, int]](), descriptors.held()
    for file in files:
        taken[file.owner, file.ref.stamp.device] += file.ref.stamp.size
    return {file.owner for file in files if taken[file.owner, file.ref.stamp.device] > file.free}


def _read(path: str, identifier: str) -> cache.Cached:
    try:
        return cache.get(path)
    except NotFoundError as error:
        waiting = [summary.folder for summary in folders.with_edits(identifier)]
        if not waiting:
            raise
        raise NotFoundError(
            f"{error}. Its unsaved edits are kept until it is back; to drop them, delete "
            f"{listed(waiting)}"
        ) from None


class Registry:
    def __init__(self) -> None:
        self.budget = Budget()
        self.offers = Offers()
        self.clients: set[Client] = set()
        self.subscribers: set[Client] = set()
        self.stopping = threading.Event()
        self.started = time.time()
        self.has_garbage = False
        self._next_disk_check = 0.0
        self._sessions: dict[str, Session] = {}
        self._opening: set[str] = set()
        self._changed = threading.Condition()

    @property
    def sessions(self) -> list[Session]:
        return list(self._sessions.values())

    def get(self, identifier: str) -> Session:
        session = self._sessions.get(identifier)
        if session is None:
            raise NotFoundError(f"there is no session {identifier!r}; open the file again")
        session.last_used = time.monotonic()
        return session

    def at(self, path: str) -> Session | None:
        """The shared session of a canonical path, recovered if a crash left it with edits."""
        identifier = session_id(path)
        if identifier not in self._sessions and folders.with_edits(identifier):
            try:
                return self.open(None, path)
            except Error:
                return None
        return self._sessions.get(identifier)

    def mix_of(self, checkpoint: Checkpoint) -> versions.Mix | None:
        """Tell if files just read are of two versions, with the help of their shared session."""
        shared = self._sessions.get(session_id(checkpoint.path))
        return shared.mix_of(checkpoint) if shared else versions.mix_in(checkpoint)

    def recover(self, client: Client, session: Session, host: str | None = None) -> None:
        """Bring back edits that were left after the session opened. Needs the turn."""
        if host is not None:
            journal.take_over(session.id, session.checkpoint, host)
        before = session.history
        try:
            session.recover()
        except BaseException:
            session.history = before
            raise
        if session.history is before:
            return
        revision = max(session.history.revision, before.revision + 1)
        session.history = replace(session.history, revision=revision)
        if batch := session.batch_of(client):
            batch.history = session.history
        session.reloads += 1
        event = {
            "revision": revision,
            "author": client.author,
            "paths": ["/"],
            "action": "reload",
            "command": "recover",
            "moves": [],
            "unsaved": session.unsaved_count,
            "client": client.id,
        }
        self._announce(session, "graftd/didChange", event)

    def _catch_up(self, client: Client, session: Session, allow_stale: bool) -> None:
        """Follow what other programs and machines have done since the session was opened."""
        session.checkpoint.recheck()
        if (problem := session.refresh(client)) and not allow_stale:
            raise problem
        if session.unsaved_count or not folders.with_edits(session.id):
            return
        if session.turn.try_take(client):
            try:
                if not (session.unsaved_count or session.batch_of(client) or session.closed):
                    self.recover(client, session)
            finally:
                session.turn.release()

    @contextmanager
    def _only_opener(self, identifier: str) -> Iterator[None]:
        with self._changed:
            while identifier in self._opening:
                progress.current().advance()
                self._changed.wait(0.1)
            self._opening.add(identifier)
        try:
            yield
        finally:
            with self._changed:
                self._opening.discard(identifier)
                self._changed.notify_all()

    def open(
        self,
        client: Client | None,
        file: str,
        private: bool = False,
        known: Checkpoint | None = None,
        allow_stale: bool = False,
    ) -> Session:
        """Return a file's session, and make it if there is none.

        `known` is the file's checkpoint, if a save has just read it. With `allow_stale`, a session
        is returned even if its file is gone or cannot be read again.
        """
        path = canonical(file)
        identifier = os.urandom(8).hex() if private else session_id(path)
        with self._only_opener(identifier):
            session = self._sessions.get(identifier)
            if session is None:
                progress.current().begin(f"opening {os.path.basename(path)}")
                cached = cache.Cached(known) if known else _read(path, identifier)
                session = Session(
                    identifier, cached, Residency(self.budget), self._announce, private
                )
                if private:
                    session.mix = self.mix_of(session.checkpoint)
                else:
                    session.recover()
                self._sessions[identifier] = session
                if os.path.isdir(path):
                    output.sweep(path)
            elif client and known is None:
                self._catch_up(client, session, allow_stale)
            if client:
                session.clients.add(client)
                session.last_used = time.monotonic()
        self.announce_sessions()
        return session

    def _announce(self, session: Session, method: str, event: dict[str, object]) -> None:
        for client in session.clients | (set() if session.private else self.subscribers):
            client.notify(method, {"session": session.id, **event})

    def announce_stale(self, session: Session) -> None:
        self._announce(session, "graftd/didChangeFile", {"file": session.path})

    def announce_sessions(self) -> None:
        for client in list(self.subscribers):
            client.notify("graftd/didChangeSessions", {})

    def leave(self, client: Client, session: Session) -> None:
        session.end(client, keep=False)
        client.reads.pop(session, None)
        if client in session.clients:
            session.clients.discard(client)
            session.last_used = time.monotonic()
            if session.private and not session.clients:
                self._drop(session)
            self.announce_sessions()

    def disconnect(self, client: Client) -> None:
        self.subscribers.discard(client)
        for session in self.sessions:
            self.leave(client, session)
        self.offers.withdraw(client)
        self.has_garbage |= bool(client.reads or client.uploads)
        client.uploads.clear()
        client.downloads.clear()
        client.reads.clear()
        self.clients.discard(client)

    def _drop(self, session: Session) -> None:
        session.close()
        if not session.private:
            cache.forget(session.path)
        if self._sessions.get(session.id) is session:
            del self._sessions[session.id]
        self.has_garbage = True
        self.announce_sessions()

    def close(self, client: Client, session: Session, force: bool) -> None:
        with session.changing(client), self._only_opener(session.id):
            unsaved = session.view(client).state.unsaved_count
            if unsaved and not force:
                raise UnsavedError(
                    f"{session.path} has {counted(unsaved, 'unsaved edit')}; "
                    "`save` them, or `close -f` to drop them"
                )
            session.end(client, keep=False)
            self._announce(
                session, "graftd/didClose", {"author": client.author, "client": client.id}
            )
            self._drop(session)

    def evict_idle(self, caretaker: Client) -> None:
        def is_idle(session: Session) -> bool:
            return not (session.clients or session.unsaved_count or session.residency.blocks())

        idle = sorted(filter(is_idle, self.sessions), key=lambda session: -session.last_used)
        now = time.monotonic()
        crowding = set[str | None]()
        if idle and now > self._next_disk_check:
            crowding, self._next_disk_check = _crowding_their_disks(), now + 5
        for position, session in enumerate(idle):
            patience = _CROWDED_DISK_SECONDS if session.path in crowding else _IDLE_SESSION_SECONDS
            expired = position >= _MOST_IDLE_SESSIONS or session.last_used < now - patience
            if expired and session.turn.try_take(caretaker):
                with self._only_opener(session.id):
                    if is_idle(session):
                        self._drop(session)
                session.turn.release()

    def stop(self, client: Client, force: bool) -> None:
        """Close every session for good, and tell the daemon to exit."""
        sessions = self.sessions
        held = [session for session in sessions if session.turn.try_take(client)]
        try:
            unsaved = [
                session.path
                for session in sessions
                if session.unsaved_count and not session.private
            ]
            busy = [session.path for session in sessions if session not in held]
            if (unsaved or busy) and not force:
                cause = "unsaved edits in" if unsaved else "a save or a batch running on"
                raise UnsavedError(
                    f"the daemon has {cause} {listed(unsaved or busy)}; "
                    "save first, or use `graftd daemon stop -f` to drop the edits"
                )
            for session in sessions:
                self._drop(session)
            self.stopping.set()
        finally:
            for session in held:
                session.turn.release()
