"""Read a line, run it, and between lines show what other clients do."""

import contextlib
import os
import queue
import threading
from collections.abc import Sequence
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import merge_key_bindings
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import clear
from prompt_toolkit.styles import Style

from graftd.language import arguments
from graftd.language.interpreter import Interpreter, ask_terminal
from graftd.shell import keys, lines, output
from graftd.shell.completion import MENU_STYLE, ShellCompleter
from graftd.transport.attachment import Attachment
from graftd_protocol import locations, paths, urls
from graftd_protocol.errors import Error, UsageError, from_os_error
from graftd_protocol.units import counted, format_size

_MENU_LINES = 8
_STYLE = Style.from_dict(
    {
        "file": "ansigreen",
        "directory": "ansiblue bold",
        "step": "italic",
        "bottom-toolbar": "noreverse bg:#303030 #d0d0d0",
        "bottom-toolbar unsaved": "#ffd75f bold",
        **MENU_STYLE,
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
        attachment = interpreter.attachment
        self._console = interpreter.console
        self._events: queue.SimpleQueue[tuple[str, dict[str, Any]]] = queue.SimpleQueue()
        self._at_prompt = threading.Event()
        self._clients = 1
        self._subscribed: object = None
        attachment.on_event = lambda method, event: self._events.put((method, event))
        attachment.open()
        history = os.path.join(locations.make_private(locations.state_folder()), "history")
        os.close(os.open(history, os.O_CREAT, 0o600))
        self._table = lines.with_own_commands(interpreter.table)
        self._splitter = lines.Splitter(interpreter.table, interpreter.is_name)
        self._completer = ShellCompleter(attachment, self._table)
        bindings = [
            keys.completion_keys(self._completer),
            keys.block_keys(self._splitter.is_unfinished),
        ]
        self._prompt: PromptSession[str] = PromptSession(
            self._message,
            history=_History(history),
            completer=ThreadedCompleter(self._completer),
            key_bindings=merge_key_bindings(bindings),
            prompt_continuation=lambda width, _, is_wrapped: (
                "" if is_wrapped else "... ".rjust(width)
            ),
            auto_suggest=AutoSuggestFromHistory(),
            bottom_toolbar=self._toolbar,
            enable_suspend=True,
            style=_STYLE,
            color_depth=None if self._console.colour else ColorDepth.MONOCHROME,
        )

        self._prompt.default_buffer.on_text_changed += self._make_room

    def _make_room(self, buffer: Buffer) -> None:
        """Keep lines free for the menu only once something is typed, or output scrolls away."""
        self._prompt.reserve_space_for_menu = _MENU_LINES if buffer.text else 0

    @property
    def _attachment(self) -> Attachment:
        return self._interpreter.attachment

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
            self._console.paint(f"{facts}. Tab completes; `help` lists the commands.", "dim")
        )

    def _read(self) -> str:
        connection = self._attachment.connection
        if connection and connection.is_open and connection is not self._subscribed:
            self._subscribed = connection
            with contextlib.suppress(Error):
                connection.call("graftd/subscribe")
            self._events.put(("subscribed", {}))
        self._prompt.reserve_space_for_menu = 0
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

    def _open(self, file: str, whole: bool = False) -> None:
        old = self._attachment
        edits = counted(old.unsaved, "unsaved edit")
        if (
            old.private
            and old.unsaved
            and not ask_terminal(f"Drop this private session's {edits}?")
        ):
            raise UsageError("nothing was opened")
        new = Attachment(file, "shell", old.private, shared=True, whole=whole)
        new.on_notice, new.progress = old.on_notice, old.progress
        try:
            new.open()
        except BaseException:
            new.disconnect()
            raise
        finally:
            self._console.end_progress()
        if old.unsaved and not old.private and new.session != old.session:
            self._console.note(f"the session of {self._console.disk_path(old.file)} keeps {edits}")
        old.on_event, new.on_event = None, old.on_event
        old.disconnect()
        self._interpreter.attach(new)
        self._completer.attach(new)
        self._greet()

    def _command(self, words: list[str]) -> None:
        name, *rest = words
        if name in lines.OWN_COMMANDS and rest in (["-h"], ["--help"]):
            name, rest = "help", [name]
        if name == "help" and not rest and not self._interpreter.as_json:
            self._console.write(f"{self._table.help()}\n\n{lines.HELP}")
        elif name == "help" and rest and rest[0] in lines.OWN_COMMANDS:
            self._console.write(self._table.help(rest[0]))
        elif name == "open":
            params = arguments.parse(self._table.commands[name], rest)
            self._open(str(params["file"]), "whole" in params)
        else:
            self._interpreter.execute(["exit", *rest] if name == "quit" else words)

    def _run_system(self, line: str, text: str | None = None) -> None:
        if (status := output.run_system(line, text)) > 0:
            self._console.write(self._console.paint(f"exit status {status}", "dim"))

    def _redirect(self, step: lines.Redirected) -> None:
        file, appends = os.path.expanduser(step.target), step.operator == ">>"
        if step.operator != "|":
            output.check_file(file, appends)
        with output.plain(self._console) as printed:
            self._command(step.words)
        if step.operator == "|":
            self._run_system(step.target, printed.getvalue())
            return
        with open(
            file, "a" if appends else "w", encoding="utf-8", errors="backslashreplace"
        ) as out:
            out.write(printed.getvalue())

    def _take(self, step: lines.Step) -> None:
        if isinstance(step, lines.SystemCommand):
            self._run_system(step.line.strip() or os.environ.get("SHELL") or "sh")
        elif isinstance(step, lines.Redirected):
            self._redirect(step)
        elif step == ("clear", False):  # or it would be taken for `close`
            clear()
        elif isinstance(step, tuple):
            self._interpreter.execute(step)
        elif self._tour or step[0] in ("browse", "each") or "--follow" in step:
            self._command(step)  # these print as they go
        else:
            with output.paged(self._console):
                self._command(step)

    def run(self) -> None:
        self._greet()
        threading.Thread(target=self._report_events, daemon=True).start()
        while not self._interpreter.has_exited:
            try:
                for step in self._splitter.steps(self._next_line()):
                    if not self._interpreter.has_exited:
                        self._take(step)
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except Error as error:
                self._console.error(str(error))
            except OSError as error:
                if not os.isatty(0):  # the terminal has gone
                    raise
                self._console.error(str(from_os_error(error)))
