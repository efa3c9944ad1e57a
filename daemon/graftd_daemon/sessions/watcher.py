"""Look after sessions between requests: follow files that trainers rewrite, and drop idle ones."""

import gc

from graftd_daemon.core import tree
from graftd_daemon.models import quantized, weight_copies
from graftd_daemon.sessions import cache
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.registry import Registry
from graftd_daemon.storage import descriptors, system
from graftd_daemon.storage.sources import Stamp, stamp_at


class Watcher:
    """Polls the sessions' files, because inotify misses other machines' writes to a shared disk."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.caretaker = Client(lambda _method, _event: None)
        self.caretaker.author = "the daemon"
        self._seen: dict[str, tuple[list[Stamp | None], bool]] = {}

    def tick(self) -> None:
        cache.expire()
        descriptors.close_idle()
        registry, seen = self._registry, {}
        quantized.keep_only(session.checkpoint.root for session in registry.sessions)
        for session in registry.sessions:
            watched = session.clients or (registry.subscribers and not session.private)
            if not watched or session.turn.holder or session.checkpoint.is_current:
                continue
            paths = [session.path, *(source.path for source in session.checkpoint.sources)]
            stamps = [stamp_at(path) for path in paths]
            before, handled = self._seen.get(session.id, (None, False))
            # Act once the files have kept still for a whole tick, and then only once.
            if stamps == before and not handled:
                if session.unsaved_count:
                    registry.announce_stale(session)
                else:
                    session.refresh(self.caretaker)
            seen[session.id] = stamps, stamps == before
        self._seen = seen
        registry.evict_idle(self.caretaker)

    def collect_garbage(self) -> None:
        """Free the trees of closed sessions, which a cache or a cycle may still hold."""
        if self._registry.has_garbage:
            self._registry.has_garbage = False
            tree.forget_listings()
            quantized.forget()
            weight_copies.forget()
            gc.collect()
            system.release_free_memory()
