"""One request, from its handler being found to its result: order, progress and cancelling."""

import asyncio
import logging
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from pygls.exceptions import JsonRpcException

import graftd_protocol
from graftd_daemon import commands
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Command, Result
from graftd_daemon.core.progress import Task
from graftd_daemon.rpc import bodies, peers
from graftd_daemon.rpc.threads import no_thread
from graftd_daemon.sessions.edit_lock import Turn
from graftd_protocol import locations, paths, urls
from graftd_protocol.errors import (
    DeviceError,
    Error,
    ExistsError,
    InternalError,
    UsageError,
    VersionError,
    from_os_error,
)
from graftd_protocol.table import Table
from graftd_protocol.units import format_size

if TYPE_CHECKING:
    from graftd_daemon.rpc.connection import Connection

_EARLIER_RELEASES = ("0.1.0",)  # the protocol only grows, so their clients are served
_FIRST_REPORT_SECONDS = 0.3
_REPORT_SECONDS = 0.1
# These must be answered however many threads are stuck.
_URGENT = ("daemonStop", "daemonStatus")
# A message may quote a parameter of any length. Part of a word could show part of a password.
_LONG_WORD = re.compile(r"(?<!\S)\S{5000,}")
_LONGEST_MESSAGE = 100_000

_OPENING: WeakValueDictionary[str, Turn] = WeakValueDictionary()

log = logging.getLogger("graftd")


def _fulfil(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.set_result(None)


class Request:
    """What pygls passes to a handler as its parameters, untouched by its own conversion."""

    def __init__(self, connection: "Connection", params: Any) -> None:
        self.connection = connection
        self.params = params
        self.task = Task(partial(peers.umask_of, connection.client.pid))
        token = params.pop("workDoneToken", None) if isinstance(params, dict) else None
        self.token = token if bodies.can_echo(token) else None
        self._timer: asyncio.TimerHandle | None = None
        self._reported = False
        self.cancelled = asyncio.get_running_loop().create_future()

    def cancel(self) -> None:
        self.task.cancelled = True
        _fulfil(self.cancelled)

    async def wait_for(self, event: asyncio.Future[Any], title: str = "") -> None:
        """Wait without holding a thread, unless the request is cancelled first."""
        self.task.begin(title)
        await asyncio.wait((event, self.cancelled), return_when=asyncio.FIRST_COMPLETED)
        self.task.begin("")
        self.task.advance()

    def start_reporting(self, delay: float = _FIRST_REPORT_SECONDS) -> None:
        if self.token is not None:
            self._timer = asyncio.get_running_loop().call_later(delay, self._report)

    def _progress(self, value: dict[str, object]) -> None:
        self.connection.send_event("$/progress", {"token": self.token, "value": value})

    def _report(self) -> None:
        task = self.task
        title, done = task.title or "working", min(task.done, task.total)
        value: dict[str, object] = {
            "kind": "report",
            "title": title,
            "cancellable": True,
            "message": title,
        }
        if task.total:
            value["message"] = f"{title}: {format_size(done)} of {format_size(task.total)}"
            value |= {"percentage": 100 * done // task.total, "done": done, "total": task.total}
        self._progress(value if self._reported else value | {"kind": "begin"})
        self._reported = True
        self.start_reporting(_REPORT_SECONDS)

    def stop_reporting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._reported:
            self._progress({"kind": "end"})


def _explained(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    if isinstance(error, MemoryError):
        return DeviceError("the daemon ran out of memory; nothing was changed")
    if isinstance(error, RecursionError):
        return Error("it is nested too deeply to work on")
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return no_thread()
    if isinstance(error, ValueError) and "for integer string conversion" in str(error):
        return UsageError(f"an integer has more than {sys.get_int_max_str_digits():,} digits")
    log.error("a request failed", exc_info=error)
    return InternalError(
        f"graftd has a bug ({type(error).__name__}: {error}); details are in {locations.log_path()}"
    )


def _fit_to_send(text: str) -> str:
    """Shorten an error's text, and take out credentials and control characters."""
    text = _LONG_WORD.sub(lambda word: f"({len(word[0]):,} characters)", text)
    if len(text) > _LONGEST_MESSAGE:
        text = " ".join([*text[:_LONGEST_MESSAGE].split(" ")[:-1], "..."])
    return "\n".join(map(paths.printable, urls.without_credentials(text).split("\n")))


def _refusal(error: Exception) -> JsonRpcException:
    explained = _explained(error)
    data = {"kind": type(explained).__name__}
    if isinstance(explained, ExistsError) and explained.obstacle:
        data["obstacle"] = _fit_to_send(explained.obstacle)
    return JsonRpcException(_fit_to_send(str(explained)), explained.code, data)


def _as_task(task: Task, work: Callable[[], Result]) -> Result | JsonRpcException:
    """Run work as a task. Return an error, since a traceback would keep trees and files alive."""
    with task.running():
        try:
            task.advance()
            return work()
        except Exception as error:
            return _refusal(error)


async def _take(turn: Turn, request: Request, held: ExitStack) -> None:
    """Queue for a turn, and keep it until `held` is closed."""
    loop = asyncio.get_running_loop()
    granted = loop.create_future()
    wake = partial(loop.call_soon_threadsafe, _fulfil, granted)
    ticket = turn.queue(request.connection.client, wake)
    held.callback(turn.leave, ticket)
    if not ticket.granted:
        await request.wait_for(granted, f"waiting for {turn.author}")


async def _on_a_thread(
    call: Call, request: Request, run: Callable[[], Result]
) -> Result | JsonRpcException:
    threads = request.connection.threads
    # Others wait while a client holds the turn, so its edit must not wait behind its own scans.
    share = request if call.needs_turn else request.connection
    work = threads.submit(share, partial(_as_task, request.task, run), call.command.name in _URGENT)
    if threads.is_waiting(work):
        await asyncio.wait((work.outcome, request.cancelled), return_when=asyncio.FIRST_COMPLETED)
        if threads.is_waiting(work):
            threads.withdraw(work)
            request.task.advance()
    outcome: Result | JsonRpcException = await work.outcome
    return outcome


async def _run_command(command: Command, request: Request) -> Result:
    connection, loop = request.connection, asyncio.get_running_loop()
    # A request waits for the edits sent before it on its connection, and for nothing else.
    earlier, finished = connection.last_ordered, loop.create_future()
    try:
        call = Call(connection.registry, connection.client, command, request.params)
        if call.is_ordered:
            connection.last_ordered = finished
        request.start_reporting()
        if earlier is not None:
            await request.wait_for(earlier)
        run = call.prepare()
        with ExitStack() as held:
            if call.needs_turn:
                await _take(call.session.turn, request, held)
            elif call.opens is not None:  # one reads the file, and the rest then find it open
                await _take(_OPENING.setdefault(call.opens, Turn()), request, held)
            outcome = await _on_a_thread(call, request, run)
    except Exception as error:
        outcome = _refusal(error)
    finally:
        request.stop_reporting()
        if earlier is None or earlier.done():
            _fulfil(finished)
        else:  # it was cancelled in the queue, which those behind it must not jump
            earlier.add_done_callback(lambda _: _fulfil(finished))
    if isinstance(outcome, JsonRpcException):
        raise outcome
    return outcome


async def _initialize(request: Request) -> dict[str, object]:
    given = request.params if isinstance(request.params, dict) else {}
    client, version = request.connection.client, graftd_protocol.__version__
    about = given["clientInfo"] if isinstance(given.get("clientInfo"), dict) else {}
    client.program = paths.printable(str(about.get("name") or ""))
    client.author = paths.printable(str(given.get("author") or client.program or client.author))
    if given.get("version") not in (None, version, *_EARLIER_RELEASES):
        raise _refusal(
            VersionError(
                f"this client is graftd {given['version']}, and the running daemon is {version}. "
                "Save any edits, then `graftd daemon stop`; the next call starts a matching daemon"
            )
        )
    return {
        "serverInfo": {"name": "graftd", "version": version},
        "protocolVersion": graftd_protocol.PROTOCOL_VERSION,
        "capabilities": {},
        "client": client.id,
        "author": client.author,
    }


async def _discover(_: Request) -> object:
    return Table.load().document


async def _shutdown(request: Request) -> None:
    if request.connection.last_ordered is not None:
        await request.connection.last_ordered


HANDLERS: dict[str, Callable[[Request], Awaitable[object]]] = {
    "initialize": _initialize,
    "shutdown": _shutdown,
    "rpc.discover": _discover,
    **{
        f"graftd/{name}": partial(_run_command, command)
        for name, command in commands.table().items()
    },
}
