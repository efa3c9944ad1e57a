"""A client's place in a session: its connection, its directory, and its open batch."""

from __future__ import annotations

import os

import graftd_protocol
from graftd.transport import launch
from graftd.transport.connection import Connection, SharedConnection
from graftd_protocol import paths, urls
from graftd_protocol.errors import DaemonError, Error, FormatError, UsageError, VersionError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from graftd.transport.connection import Events, Json, Progress
    from graftd_protocol.table import Command


def default_author() -> str:
    """The author's name: GRAFTD_AUTHOR, or the terminal, so that its calls are one author."""
    if name := os.environ.get("GRAFTD_AUTHOR"):
        return name
    for descriptor in (0, 2, 1):
        if os.isatty(descriptor):
            return os.ttyname(descriptor).removeprefix("/dev/")
    try:
        with open("/proc/self/stat", "rb") as status:
            terminal = int(status.read().rpartition(b") ")[2].split()[4])
    except OSError:
        terminal = 0
    return f"pts/{os.minor(terminal)}" if os.major(terminal) == 136 else "script"


def disk_path(path: str | os.PathLike[str]) -> str:
    """Make a path absolute, since the daemon has no current folder. A final / and `..` stay."""
    text = os.path.expanduser(os.fspath(path))
    return text if os.path.isabs(text) or "://" in text else os.path.join(os.getcwd(), text)


def _with_file(file: str, path: str | None) -> str:
    absolute = disk_path(paths.unescape(file))
    for special in "\\[]{}*?":
        absolute = absolute.replace(special, "\\" + special)
    return absolute.replace("::", ":\\:") + "::" + paths.join("/", path or "/")


class Attachment:
    """A client's hold on a session. It connects at first need, and again after a restart."""

    def __init__(
        self,
        file: str,
        program: str,
        private: bool = False,
        author: str | None = None,
        shared: bool = False,
        whole: bool = False,
    ) -> None:
        self._address = disk_path(file)  # a URL's credentials are kept only here, for reopening
        self.file = urls.without_credentials(self._address)
        self.more_files: list[str] = []  # with these, it is a run and has no session
        self.has_failed_to_open = False
        self.directory = self.previous_directory = "/"
        self.session: str | None = None
        self.client: int | None = None
        self.unsaved = 0
        self.private = private
        self.in_batch = False
        self.connection: Connection | None = None
        self.on_event: Events | None = None
        self.on_notice: Callable[[str], None] = lambda _: None
        self.on_warning: Callable[[str], None] = lambda _: None
        self.progress: Progress | None = None
        self._identity = {"clientInfo": {"name": program}, "author": author or default_author()}
        self._shared = shared
        self._whole = {"whole": True} if whole else {}
        self._pid = os.getpid()

    @property
    def files(self) -> list[str]:
        return [self._address, *self.more_files]

    def _connected(self) -> Connection:
        if self.connection and self.connection.is_open and self._pid == os.getpid():
            return self.connection
        # A lost batch stays open, and so fails every call until it is ended.
        had_state, self.session = self.in_batch or (self.private and self.unsaved), None
        self.connection, self._pid = None, os.getpid()
        if had_state:
            self.unsaved = 0
            raise DaemonError(
                "the daemon stopped, and the edits of this batch or private session are gone"
            )
        try:
            return self._connect()
        except VersionError:
            raise
        except DaemonError:  # a daemon that is dying still accepts connections
            return self._connect()

    def _connect(self) -> Connection:
        connection = (SharedConnection if self._shared else Connection)(
            launch.connect(), self._heard
        )
        try:
            hello = connection.call(
                "initialize", {**self._identity, "version": graftd_protocol.__version__}
            )
        except Error:
            connection.close()
            raise
        self.client, self.connection = hello["client"], connection
        return connection

    def call(self, method: str, params: Json | None = None) -> Any:
        result = self._connected().call(method, params, self.progress)
        for text in result.get("notices", ()):
            self.on_notice(text)
        for text in result.get("warnings", ()):
            self.on_warning(text)
        return result

    def open(self, allow_stale: bool = False) -> str:
        self._connected()
        if self.session is None:
            self.has_failed_to_open = True
            if self.more_files:
                raise UsageError("this takes one checkpoint, and there are several")
            params = {"file": self._address, "private": self.private, "allowStale": allow_stale}
            opened = self.call("graftd/open", params | self._whole)
            self.has_failed_to_open = False
            self._whole = {}  # the address is now that of the whole
            self.session, self.file = opened["session"], opened["file"]
            self.unsaved = opened["unsaved"]
            self._address = self._address if urls.is_url(self.file) else self.file
        return self.session

    def ask(self, name: str, params: Json | None = None) -> Any:
        """Call a method of this session with parameters that are already absolute."""
        result = self.call(f"graftd/{name}", {"session": self.open(), **(params or {})})
        self.unsaved = result.get("unsaved", self.unsaved)
        self._follow(result.get("moves", ()))
        return result

    def peek(self, name: str, params: Json | None = None) -> Any:
        """Like `ask`, for the background: no progress, no notices, and no starting a daemon."""
        if not (self.connection and self.connection.is_open and self.session):
            raise DaemonError("not connected")
        return self.connection.call(f"graftd/{name}", {"session": self.session, **(params or {})})

    def absolute(self, word: str, text: str) -> str:
        """Make an argument absolute, if its kind of `word` is a file or a path."""
        if word == "file":
            return disk_path(text)
        if word == "named file":
            name, equals, rest = text.partition("=")
            is_named = equals and not os.path.exists(text)
            return f"{name}={disk_path(rest)}" if is_named else disk_path(text)
        if word not in ("path", "checkpoint"):
            return text
        file, path = paths.split_file(text)
        if file:
            return _with_file(file, path)
        if file is None and word == "checkpoint":
            return _with_file(text, None)
        return paths.join(self.directory, path)

    def run(self, command: Command, given: Json) -> Any:
        """Call a command, with relative paths resolved from this client's directories."""
        params = dict(given)
        if command.name == "cd":
            params["path"] = (
                self.previous_directory if given.get("path") == "-" else given.get("path", "/")
            )
        for parameter in command.parameters:
            value = params.get(parameter.name)
            if isinstance(value, list) and parameter.is_list:
                params[parameter.name] = [
                    self.absolute(parameter.word, v) if isinstance(v, str) else v for v in value
                ]
            elif isinstance(value, str):
                if parameter.choices and value not in parameter.choices:
                    choices = ", ".join(parameter.choices)
                    raise UsageError(f"{parameter.name} takes one of {choices}, not {value!r}")
                params[parameter.name] = self.absolute(parameter.word, value)
            elif parameter.name == "path" and parameter.default == "/" and value is None:
                params["path"] = self.directory
        if command.name == "load" and str(params.get("to")).startswith("cuda"):
            from graftd_protocol import gpus

            params["uuid"] = params.get("uuid") or gpus.identify(params["to"])
        if command.name == "close":
            self.open(allow_stale=True)
        if command.takes_run:
            params["run"] = self.files
        if command.takes_file:
            try:
                params["session"] = self.open()
            except FormatError:
                if self._whole and command.name != "check":
                    raise
                params |= {"file": self._address, **self._whole}
        if command.kind == "service":
            return self.call(command.method, params)
        result = self.ask(command.name, params)
        self._after(command.name, result)
        return result

    def _after(self, name: str, result: Json) -> None:
        if name == "cd":
            self.directory, self.previous_directory = result["path"], self.directory
        elif name == "save" and result["session"] != self.session:
            self.session, self.file, self.in_batch = result["session"], result["file"], False
            self._address = self.file
        elif name in ("close", "exit"):
            self.session, self.in_batch = None, False
            if name == "close":
                self.unsaved = 0
        if "moves" in result or name == "save":
            self.find_footing()

    def find_footing(self) -> None:
        """If the current directory is gone, go up to what is left of it."""
        while self.directory != "/" and self.session:
            try:
                self.peek("cd", {"path": self.directory})
                return
            except DaemonError:
                return
            except Error:
                self.directory = paths.spell(paths.parse(self.directory)[:-1])

    def _follow(self, groups: list[list[list[str]]]) -> None:
        for moves in groups:
            self.directory = paths.follow(self.directory, moves)
            self.previous_directory = paths.follow(self.previous_directory, moves)

    def _heard(self, method: str, event: Json) -> None:
        if event.get("session", self.session) != self.session:
            return
        if event.get("client") != self.client:
            if method == "graftd/didChange":
                self.unsaved = event["unsaved"]
                self._follow(event["moves"])
            elif method == "graftd/didClose":
                self.session, self.unsaved = None, 0
        if self.on_event:
            self.on_event(method, event)

    def begin(self, one_step: bool) -> None:
        self.ask("begin", {"oneStep": one_step})
        self.in_batch = True

    def end(self, keep: bool) -> None:
        if self.in_batch and (keep or (self.connection and self.connection.is_open)):
            try:
                self.ask("commit" if keep else "rollback")
            finally:
                self.in_batch = False
            self.find_footing()
        self.in_batch = False

    def disconnect(self) -> None:
        if self.connection and self._pid == os.getpid():
            self.connection.close()
        self.connection, self.session, self.in_batch = None, None, False
