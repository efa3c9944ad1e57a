"""Accept connections until told to stop, or idle for long enough."""

import asyncio
import contextlib
import logging
import os
import socket
import threading
import time

from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.rpc import peers
from graftd_daemon.rpc.connection import Connection
from graftd_daemon.rpc.startup import Lock, listen
from graftd_daemon.rpc.threads import Threads
from graftd_daemon.rpc.watchdog import Watchdog
from graftd_daemon.sessions.registry import Registry
from graftd_daemon.sessions.watcher import Watcher
from graftd_protocol import locations

_TICK_SECONDS = 0.25
_IDLE_SECONDS = 1800
_WIND_UP_SECONDS = 2
_COMMIT_SECONDS = 60

log = logging.getLogger("graftd")


class Server:
    def __init__(self, lock: Lock, listener: socket.socket) -> None:
        logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
        logging.getLogger("pygls").setLevel(logging.CRITICAL)  # it logs every refusal as a fault
        self.registry = Registry()
        self._watcher = Watcher(self.registry)
        self._lock = lock
        self._listener = listener
        self._threads = Threads()
        self._watchdog = Watchdog()
        self._connections: set[Connection] = set()
        self._last_busy = time.monotonic()
        self._idle_seconds = float(os.environ.get("GRAFTD_IDLE_SECONDS") or _IDLE_SECONDS)

    def run(self) -> None:
        log.info("daemon %d is listening on %s", os.getpid(), locations.socket_path())
        try:
            asyncio.new_event_loop().run_until_complete(self._serve())
        finally:
            self._watchdog.stopping()
            WORKER.stop()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        user, pid = peers.identify(writer.get_extra_info("socket"))
        if user != os.getuid():
            writer.close()
            return
        connection = Connection(self.registry, self._threads, reader, writer, pid)
        self._connections.add(connection)
        try:
            await connection.serve()
        finally:
            self._connections.discard(connection)
            self._last_busy = time.monotonic()

    async def _listen(self, listener: socket.socket) -> asyncio.Server:
        # `start_unix_server` would look the address up again, and from 3.13 remove it on closing.
        return await asyncio.start_server(self._accept, sock=listener, backlog=1024, limit=1 << 20)

    async def _serve(self) -> None:
        memory = peers.serve_memory(self.registry.offers)
        server = await self._listen(self._listener)
        threading.Thread(target=self._look_after, daemon=True).start()
        stopped = asyncio.get_running_loop().run_in_executor(None, self.registry.stopping.wait)
        path = locations.socket_path()
        while not (await asyncio.wait([stopped], timeout=_TICK_SECONDS))[0]:
            idle_for = time.monotonic() - self._last_busy
            if self._connections or self._holds_something():
                self._last_busy = time.monotonic()
            elif idle_for > self._idle_seconds or not os.path.exists(path):
                self.registry.stop(self._watcher.caretaker, force=False)
                break
            if not os.path.exists(path) or not os.path.exists(locations.memory_socket_path()):
                if not self._lock.hold():
                    return
                server.close()
                memory.cancel()
                server = await self._listen(listen(path))
                memory = peers.serve_memory(self.registry.offers)
        server.close()
        for name in (path, locations.memory_socket_path()):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name)
        await self._wind_up()

    async def _wind_up(self) -> None:
        """Cancel what is running, and wait for its answers: briefly, unless it is in a commit."""
        self._watchdog.stopping()
        started = time.monotonic()
        await asyncio.sleep(0.02)
        for connection in self._connections:
            connection.cancel_all()
        while tasks := [task for connection in self._connections for task in connection.tasks]:
            is_committing = any(task.is_committing for task in tasks)
            if is_committing:
                self._watchdog.stopping(committing=True)
            patience = _COMMIT_SECONDS if is_committing else _WIND_UP_SECONDS
            if time.monotonic() - started > patience:
                log.warning("stopping although %d requests have not ended", len(tasks))
                return
            await asyncio.sleep(0.02)

    def _holds_something(self) -> bool:
        registry = self.registry
        return registry.budget.is_in_use or any(s.unsaved_count for s in registry.sessions)

    def _look_after(self) -> None:
        while not self.registry.stopping.wait(_TICK_SECONDS):
            try:
                self._watcher.tick()
                self._watcher.collect_garbage()
                self.registry.budget.collect()
            except Exception:
                log.exception("looking after sessions failed")
