"""JSON-RPC over the daemon's socket."""

from __future__ import annotations

import json
import socket

from graftd_protocol import framing, locations
from graftd_protocol.errors import CancelledError, DaemonError, ExistsError, UsageError, from_code

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from queue import SimpleQueue
    from threading import Thread
    from typing import Any

    Json = dict[str, Any]
    Progress = Callable[[Json], None]
    Events = Callable[[str, Json], None]


def _lost() -> DaemonError:
    return DaemonError(
        "the daemon stopped in the middle of the call. Edits that it acknowledged are kept, and "
        f"the next call starts a new one; {locations.log_path()} may say why"
    )


def _base64(data: bytes) -> str:
    import binascii

    return binascii.b2a_base64(data, newline=False).decode()


class Connection:
    """A JSON connection for one thread, which reads events while it waits for its reply."""

    def __init__(self, peer: socket.socket, on_event: Events | None = None) -> None:
        self.is_open = True
        self.was_interrupted = False
        self._peer = peer
        self._reader = peer.makefile("rb")
        self._on_event = on_event
        self._last_id = 0
        self._progress: dict[int, Progress] = {}

    def _encode(self, message: Json) -> bytes:
        body = json.dumps(message, default=_base64).encode()
        return framing.header(len(body), False) + body

    def _decode(self, body: bytes, packed: bool) -> Any:
        return json.loads(body)

    def _send(self, message: Json) -> None:
        try:
            frame = self._encode({"jsonrpc": "2.0", **message})
        except (TypeError, OverflowError) as error:
            raise UsageError(f"an argument is not of a type that commands take: {error}") from None
        try:
            self._peer.sendall(frame)
        except OSError:
            self.is_open = False
            raise _lost() from None

    def _next_reply(self) -> Json | None:
        """Deliver events until a reply comes. None once the daemon has gone."""
        while True:
            header = b""
            try:
                while (line := self._reader.readline()) not in (b"\r\n", b""):
                    header += line
                length, packed = framing.parse_header(header) if line else (1, False)
                body = self._reader.read(length) if line else b""
            except (OSError, ValueError):
                length, body = 1, b""
            if len(body) < length:
                self.is_open = False
                return None
            message: Json = self._decode(body, packed)
            if "method" not in message:
                return message
            params = message["params"]
            if message["method"] != "$/progress":
                if self._on_event:
                    self._on_event(message["method"], params)
            elif report := self._progress.get(params["token"]):
                report(params["value"])

    def _new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def _await(self, identifier: int) -> Json | None:
        while (reply := self._next_reply()) and reply["id"] not in (identifier, None):
            pass
        return reply

    def call(
        self, method: str, params: Json | None = None, progress: Progress | None = None
    ) -> Any:
        """Call a method. Ctrl-C asks the daemon to cancel, and waits to hear if it was in time."""
        identifier, params = self._new_id(), dict(params or {})
        if progress is not None:
            self._progress[identifier], params["workDoneToken"] = progress, identifier
        try:
            reply = self._exchange(
                identifier, {"id": identifier, "method": method, "params": params}
            )
        finally:
            self._progress.pop(identifier, None)
        if reply is None:
            raise _lost()
        if "error" in reply:
            error = from_code(reply["error"]["code"], reply["error"]["message"])
            if isinstance(error, ExistsError):
                error.obstacle = reply["error"]["data"].get("obstacle")
            raise error
        return reply["result"]

    def _exchange(self, identifier: int, request: Json) -> Json | None:
        sent = False
        try:
            self._send(request)
            sent = True
            return self._await(identifier)
        except KeyboardInterrupt:
            self.was_interrupted = True
        try:
            if sent:
                self._send({"method": "$/cancelRequest", "params": {"id": identifier}})
                return self._await(identifier)
        except KeyboardInterrupt:
            pass
        self.close()
        raise CancelledError("interrupted; `status` shows whether it took effect")

    def close(self) -> None:
        self.is_open = False
        try:  # noqa: SIM105 (contextlib is slow to import)
            self._peer.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass
        self._reader.close()
        self._peer.close()


class SharedConnection(Connection):
    """A msgpack connection for many threads. A thread of its own hears events at once."""

    def __init__(self, peer: socket.socket, on_event: Events | None = None) -> None:
        import threading
        from weakref import WeakKeyDictionary

        super().__init__(peer, on_event)
        self._lock = threading.Lock()
        self._waiting: dict[int, SimpleQueue[Json | None]] = {}
        self._latest: WeakKeyDictionary[Thread, int] = WeakKeyDictionary()
        threading.Thread(target=self._listen, name="graftd events", daemon=True).start()

    def _encode(self, message: Json) -> bytes:
        import msgpack

        try:
            body: bytes = msgpack.packb(message)
        except UnicodeError:  # a file name that is not UTF-8
            return super()._encode(message)
        return framing.header(len(body), True) + body

    def _decode(self, body: bytes, packed: bool) -> Any:
        import msgpack

        return msgpack.unpackb(body) if packed else json.loads(body)

    def _send(self, message: Json) -> None:
        with self._lock:
            super()._send(message)

    def _new_id(self) -> int:
        from queue import SimpleQueue
        from threading import current_thread

        with self._lock:
            identifier = super()._new_id()
            self._waiting[identifier] = SimpleQueue()
            self._latest[current_thread()] = identifier
        return identifier

    def cancel(self, thread: Thread) -> None:
        """Ask the daemon to stop the call that another thread is waiting for."""
        if (identifier := self._latest.get(thread)) in self._waiting:
            try:  # noqa: SIM105
                self._send({"method": "$/cancelRequest", "params": {"id": identifier}})
            except DaemonError:
                pass  # that thread hears of it

    def _await(self, identifier: int) -> Json | None:
        replies = self._waiting[identifier]
        return replies.get() if self.is_open or not replies.empty() else None

    def _exchange(self, identifier: int, request: Json) -> Json | None:
        try:
            return super()._exchange(identifier, request)
        finally:
            del self._waiting[identifier]

    def _listen(self) -> None:
        try:
            while reply := self._next_reply():
                if replies := self._waiting.get(reply["id"]):
                    replies.put(reply)
        finally:
            self.is_open = False
            for replies in list(self._waiting.values()):
                replies.put(None)
        if self._on_event:
            self._on_event("disconnected", {})
