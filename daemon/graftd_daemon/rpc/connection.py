"""One client's connection: frames in, pygls to dispatch them, frames out.

pygls's own servers share one writer among clients, buffer any Content-Length, and send no reply
to a bad message, so only its dispatcher is used, one for each connection.
"""

import asyncio
import contextlib
import difflib
import os
from functools import cache, partial
from typing import Any

import cattrs
from pygls.protocol import JsonRPCProtocol, JsonRPCRequestMessage
from pygls.server import JsonRPCServer

from graftd_daemon.core.progress import Task
from graftd_daemon.rpc import bodies
from graftd_daemon.rpc.requests import HANDLERS, Request
from graftd_daemon.rpc.threads import Threads
from graftd_daemon.sessions.client import Client
from graftd_daemon.sessions.registry import Registry
from graftd_protocol import framing
from graftd_protocol.errors import (
    DeviceError,
    Error,
    FrameError,
    InvalidRequestError,
    UnknownMethodError,
)

_MOST_IN_FLIGHT = 32
_MOST_UNREAD_EVENT_BYTES = 16 << 20

# Nothing is converted with it, and making one for each connection would cost a millisecond.
_converter = cache(cattrs.Converter)


class _Dispatcher(JsonRPCProtocol):
    connection: "Connection"

    def _send_data(self, data: Any) -> None:
        """Send a reply, since pygls's own knows only JSON. A test guards this private override."""
        error = getattr(data, "error", None)
        if error is None:
            self.connection.reply(data.id, {"result": data.result})
        else:
            fields = {"code": error.code, "message": error.message, "data": error.data}
            self.connection.reply(data.id, {"error": fields})


class Connection:
    def __init__(
        self,
        registry: Registry,
        threads: Threads,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        pid: int | None,
    ) -> None:
        self.registry = registry
        self.threads = threads
        self.client = Client(self._post_event, pid)
        self.last_ordered: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._reader = reader
        self._writer = writer
        self._packed = False  # events use the encoding of the latest request
        self._unread_event_bytes = 0
        self._in_flight: dict[object, tuple[Request, bool]] = {}
        self._one_finished = asyncio.Event()
        dispatcher = JsonRPCServer(_Dispatcher, _converter).protocol
        assert isinstance(dispatcher, _Dispatcher)
        dispatcher.connection = self
        dispatcher.fm.features.update(HANDLERS)
        self._dispatcher = dispatcher

    def _send(self, message: dict[str, object], packed: bool) -> int:
        if self._writer.is_closing():
            return 0
        body = bodies.encode({"jsonrpc": "2.0", **message}, packed)
        self._writer.write(framing.header(len(body), packed) + body)
        return len(body)

    def reply(self, identifier: object, outcome: dict[str, object]) -> None:
        _, packed = self._in_flight.pop(identifier)
        self._one_finished.set()
        if not isinstance(identifier, _Unanswered):
            self._send({"id": identifier, **outcome}, packed)

    def _refuse(self, identifier: object, error: Error) -> None:
        fields = {"code": error.code, "message": str(error), "data": {"kind": type(error).__name__}}
        self._send({"id": identifier, "error": fields}, self._packed)

    def send_event(self, method: str, params: dict[str, object]) -> None:
        """Send a notification. A client that has stopped reading is dropped, not buffered for."""
        if not self._writer.transport.get_write_buffer_size():
            self._unread_event_bytes = 0
        self._unread_event_bytes += self._send({"method": method, "params": params}, self._packed)
        if self._unread_event_bytes > _MOST_UNREAD_EVENT_BYTES:
            self._writer.transport.abort()

    def _post_event(self, method: str, params: dict[str, object]) -> None:
        self._loop.call_soon_threadsafe(self.send_event, method, params)

    async def _read_frame(self) -> bytes | None:
        header = b""
        try:
            while (line := await self._reader.readuntil(b"\n")).strip() or not header:
                header += line.strip() + b"\r\n" if line.strip() else b""
                is_field = not line.strip() or (line[:1].isalpha() and b":" in line)
                if not is_field or len(header) > framing.MAX_HEADER_BYTES:
                    header = b""
                    break
            length, self._packed = framing.parse_header(header)
            if length > framing.MAX_REQUEST_BYTES:
                raise FrameError(
                    f"a frame of {length:,} bytes is over the limit of "
                    f"{framing.MAX_REQUEST_BYTES:,}; send large values in pieces with graftd/upload"
                )
            return await self._reader.readexactly(length)
        except asyncio.IncompleteReadError as error:
            if header or error.partial.strip():
                raise FrameError(
                    "malformed frame: the connection ended in the middle of it"
                ) from None
            return None
        except asyncio.LimitOverrunError:
            raise FrameError("malformed frame: its header does not end") from None

    def _receive(self, message: Any) -> bool:
        """Start on one message. False if it ends the connection."""
        if not isinstance(message, dict):
            raise InvalidRequestError("a message must be one object; graftd/begin starts a batch")
        method, params, identifier = message.get("method"), message.get("params"), message.get("id")
        if "method" not in message and ("result" in message or "error" in message):
            return True
        if not isinstance(method, str) or message.get("jsonrpc") != "2.0":
            raise InvalidRequestError('a request needs "jsonrpc": "2.0" and a "method" string')
        if type(identifier) not in (int, str, float, type(None)) or identifier in self._in_flight:
            raise InvalidRequestError(
                "a request's id must be a number or string that is not in use"
            )
        if method == "exit":
            return False
        if method == "$/cancelRequest":
            wanted = params.get("id") if isinstance(params, dict) else None
            if isinstance(wanted, int | str) and wanted in self._in_flight:
                self._in_flight[wanted][0].cancel()
        elif method in HANDLERS:
            identifier = _Unanswered() if identifier is None else identifier
            request = Request(self, params)
            if self.registry.stopping.is_set() and method != "graftd/daemonStop":
                request.cancel()
            self._in_flight[identifier] = request, self._packed
            self._dispatcher.handle_message(
                JsonRPCRequestMessage(identifier, method, "2.0", request)
            )
        elif identifier is not None:
            guess = "".join(
                f"; did you mean {m}?"
                for m in difflib.get_close_matches(method[:99], HANDLERS, 1, 0.8)
            )
            raise UnknownMethodError(
                f"unknown method {method[:99]!r}{guess or '; rpc.discover lists them'}"
            )
        return True

    async def _read_messages(self) -> None:
        while True:
            await asyncio.sleep(0)  # reading what is buffered would never let another client in
            await self._writer.drain()
            body = await self._read_frame()
            if body is None:
                return
            message = None
            try:
                message = bodies.decode(body, self._packed)
                if not isinstance(message, dict) or message.get("method") != "$/cancelRequest":
                    await self._settle(_MOST_IN_FLIGHT - 1)
                if not self._receive(message):
                    return
            except Error as error:
                identifier = message.get("id") if isinstance(message, dict) else None
                usable = type(identifier) in (int, str) and identifier not in self._in_flight
                self._refuse(identifier if usable else None, error)

    def _has_hung_up(self) -> bool:
        """Whether the peer has gone. One that only shut its sending side still wants answers."""
        if self._writer.is_closing():
            return True
        try:  # macOS reports POLLHUP for a half-close too, but only a closed peer fails a write
            os.write(self._writer.get_extra_info("socket").fileno(), b"")
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return False

    def cancel_all(self) -> None:
        for request, _ in self._in_flight.values():
            request.cancel()

    async def _settle(self, most: int = 0) -> None:
        while len(self._in_flight) > most:
            if self._has_hung_up():
                self.cancel_all()
            self._one_finished.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._one_finished.wait(), 0.1)

    async def serve(self) -> None:
        self.registry.clients.add(self.client)
        try:
            await self._read_messages()
        except FrameError as error:  # there is no telling where the next frame starts
            self._refuse(None, error)
        except ConnectionError:
            pass
        finally:
            await self._settle()
            leave = partial(self.registry.disconnect, self.client)
            try:
                await self.threads.submit(self, leave, urgent=True).outcome
            except DeviceError:  # there is no thread, and its batch must still be rolled back
                leave()
            self._writer.close()

    @property
    def tasks(self) -> list[Task]:
        """The tasks of the requests that have not been answered."""
        return [request.task for request, _ in self._in_flight.values()]


class _Unanswered(str):
    """The id given to a request that came as a notification."""

    __slots__ = ()

    def __new__(cls) -> "_Unanswered":
        return super().__new__(cls, os.urandom(8).hex())
