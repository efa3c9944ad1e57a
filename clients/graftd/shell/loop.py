"""Read a line, run it, and between lines show what other clients do."""

import contextlib
import os
import queue
import threading
from collections.abc import Sequence
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import clear
from prompt_toolkit.styles import Style

from graftd.language import grammar
from graftd.language.interpreter import Interpreter
from graftd.shell.completion import ShellCompleter
from graftd_protocol import locations, paths, urls
from graftd_protocol.errors import Error
from graftd_protocol.units import counted, format_size

_STYLE = Style.from_dict(
    {
        "file": "ansigreen",
        "directory": "ansiblue bold",
        "step": "italic",
        "bottom-toolbar": "noreverse bg:#303030 #d0d0d0",
        "bottom-toolbar unsaved": "#ffd75f bold",
    }
)


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        super().store_string(urls.without_credentials(string))


class Shell:
    def __init__(self, interpreter: Interpreter, tour: Sequence[tuple[str, str]] = ()) -> None:
        """A tour is captions and lines. Each line waits at the prompt in turn, for Enter."""
        self._tour = list(tour)
        self._interpreter = interpreter
        self._attachment = attachment = interpreter.attachment
        self._console = interpreter.console
        self._events: queue.SimpleQueue[tuple[str, dict[str, Any]]] = queue.SimpleQueue()
        self._at_prompt = threading.Event()
        self._clients = 1
        self._subscribed: object = None
        attachment.on_event = lambda method, event: self._events.put((method, event))
        attachment.open()
        history = os.path.join(locations.make_private(locations.state_folder()), "history")
        os.close(os.open(history, os.O_CREAT, 0o600))
        self._prompt: PromptSession[str] = PromptSession(
            self._message,
            history=_History(history),
            completer=ThreadedCompleter(ShellCompleter(attachment, interpreter.table)),
            auto_suggest=AutoSuggestFromHistory(),
            bottom_toolbar=self._toolbar,
            enable_suspend=True,
            style=_STYLE,
            color_depth=None if self._console.colour else ColorDepth.MONOCHROME,
        )

    def _message(self) -> StyleAndTextTuples:
        name = paths.printable(os.path.basename(self._attachment.file))
        return [
            ("class:file", name),
            ("", ":"),
            ("class:directory", self._attachment.directory),
            ("", "> "),
        ]

    def _toolbar(self) -> StyleAndTextTuples:
        attachment = self._attachment
        edits = counted(attachment.unsaved, "unsaved edit") if attachment.unsaved else "saved"
        company = "private" if attachment.private else counted(self._clients, "client")
        if not (attachment.session and attachment.connection and attachment.connection.is_open):
            company = "detached"
        room = max(self._console.width - len(edits + company) - 10, 8)
        file = self._console.disk_path(attachment.file)
        file = file if len(file) <= room else "..." + file[3 - room :]
        return [
            ("", f" {file}  | "),
            ("class:unsaved" if attachment.unsaved else "", edits),
            ("", f" | {company}"),
        ]

    def _news(self, method: str, event: dict[str, Any]) -> str | None:
        if event.get("client") == self._attachment.client:
            return None
        if method == "graftd/didChange":
            return f"[{event['author']}] {event['command']}"
        return {
            "graftd/didClose": f"[{event.get('author')}] closed the session",
            "graftd/didChangeFile": "the file has changed on disk; see `help reload`",
            "disconnected": "the daemon stopped; the next command brings it and the edits back",
        }.get(method)

    def _report_events(self) -> None:
        while True:
            method, event = self._events.get()
            self._at_prompt.wait()  # not in the middle of a command's output
            if news := self._news(method, event):
                self._console.write(self._console.paint(paths.printable(news), "cyan"))
            if self._events.empty():
                with contextlib.suppress(Error):
                    self._attachment.find_footing()
                    self._clients = len(self._attachment.peek("who")["clients"])
                self._prompt.app.invalidate()

    def _greet(self) -> None:
        info = self._attachment.ask("ls", {"path": "/", "itself": True, "long": True})["entries"][0]
        size = format_size(info.get("bytes", 0))
        facts = f"{counted(info.get('parameters', 0), 'parameter')} in {size}"
        self._console.write(
            self._console.paint(f"{facts}. Tab completes, and `help` lists the commands.", "dim")
        )

    def _read(self) -> str:
        connection = self._attachment.connection
        if connection and connection.is_open and connection is not self._subscribed:
            self._subscribed = connection
            with contextlib.suppress(Error):
                connection.call("graftd/subscribe")
            self._events.put(("subscribed", {}))
        with patch_stdout(raw=True):
            try:
                return self._prompt.prompt(pre_run=self._at_prompt.set)
            finally:
                self._at_prompt.clear()

    def _next_line(self) -> str:
        """Read a line. During a tour, an empty one is the next step, and any other ends it."""
        steps, self._tour = self._tour, []
        if not steps:
            return self._read()
        caption, line = steps[0]
        self._console.write(self._console.paint(f"\n{caption}. [Enter]", "cyan"))
        self._prompt.placeholder = [("class:step", line)]
        try:
            if typed := self._read().strip():
                return typed
        finally:
            self._prompt.placeholder = None
        self._tour = steps[1:]
        return line

    def run(self) -> None:
        interpreter = self._interpreter
        self._greet()
        threading.Thread(target=self._report_events, daemon=True).start()
        while not interpreter.has_exited:
            try:
                for line in self._next_line().splitlines():
                    for statement in grammar.statements(line, interpreter.table.commands):
                        if statement == ("clear", False):  # or it would be taken for `close`
                            clear()
                        elif not interpreter.has_exited:
                            interpreter.execute(statement)
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except Error as error:
                self._console.error(str(error))
