"""Run statements, the same way for the shell, for scripts and for one-shot calls."""

from __future__ import annotations

import json
import re
import sys

from graftd import render
from graftd.language import arguments, blocks, grammar, piped_files
from graftd.render.console import Console
from graftd.transport.attachment import Attachment
from graftd_protocol import paths
from graftd_protocol.errors import Error, ExistsError, UsageError
from graftd_protocol.table import Table
from graftd_protocol.units import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from graftd.language.grammar import Statement
    from graftd.language.python_lines import Variables
    from graftd.transport.connection import Json
    from graftd_protocol.table import Command

_ANSWERS = ("y", "Y", "yes", "n", "N", "no")


def ask_terminal(question: str) -> bool:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


class Interpreter:
    def __init__(self, attachment: Attachment, as_json: bool = False) -> None:
        self.table = Table.load()
        self.console = Console()
        self.as_json = as_json
        self.found_something = False
        self.has_exited = False
        self._confirm: Callable[[str], bool] = ask_terminal
        self._is_script = False
        self.attach(attachment)

    def attach(self, attachment: Attachment) -> None:
        """Work on this session from now on. Variables go, since they may refer to the last."""
        self.attachment = attachment
        self._variables: Variables | None = None
        attachment.on_notice = self.console.note
        attachment.progress = self.console.progress if sys.stderr.isatty() else None

    def is_name(self, word: str) -> bool:
        """Whether Python would take a word for a variable, or for an entry of this directory."""
        if self._variables and word in self._variables.values:
            return True
        path = paths.child(self.attachment.directory, word)
        try:
            self.attachment.peek("ls", {"path": path, "itself": True})
        except Error:
            return False
        return True

    def _before_change(self) -> None:
        """Open a script's batch at its first edit, so that one that only reads blocks nobody."""
        if self._is_script and not self.attachment.in_batch:
            self.attachment.begin(one_step=False)

    def execute(self, statement: Statement) -> None:
        try:
            if isinstance(statement, tuple):
                self._python(*statement)
            else:
                self._command(self.table.commands[statement[0]], statement[1:])
        finally:
            self.console.end_progress()

    def _python(self, code: str, is_explicit: bool) -> None:
        from graftd.language import python_lines

        self._variables = self._variables or python_lines.Variables()
        if not is_explicit and (
            word := python_lines.mistyped_command(self.attachment, code, self._variables)
        ):
            raise self.table.unknown(word)
        outcome = python_lines.run(
            self.attachment, code, self._variables, self._before_change, self.as_json
        )
        if self.as_json:
            self.console.write(json.dumps(outcome))

    def _command(self, command: Command, words: list[str]) -> None:
        options = words[: words.index("--")] if "--" in words else words
        if "--help" in options or "-h" in options:
            command, words, options = self.table.commands["help"], [command.name], []
        as_json = self.as_json or "--json" in options
        words = [word for word in options if word != "--json"] + words[len(options) :]
        params = arguments.parse(command, words)
        if command.name == "exit":
            self.has_exited = True
            return
        result: Json
        if command.name == "help":
            text = self.table.help(next(map(str, params.values()), None))
            result = {"text": text, "notices": [], "warnings": []}
        elif command.name == "browse" and not as_json:
            self.browse(str(params.get("path", ".")))
            return
        elif command.name == "each":
            from graftd.language import run_commands

            result = run_commands.each(self, params, as_json)
        elif command.name == "timeline" and params.get("follow"):
            from graftd.language import run_commands

            run_commands.follow(self, lambda extra: self._call(command, params | extra), as_json)
            return
        else:
            if not as_json:
                render.prepare(self.console, command, params)
            with piped_files.spooled(command, params) as readable:
                result = self._call(command, readable)
            if command.name == "set" and not self._is_script:
                self._mention_escapes(words, params.get("value"))
        self.console.end_progress()
        self.found_something |= result.get("ok") is False
        self.has_exited |= command.name == "close"
        if as_json:
            self.console.write(json.dumps(result, separators=(",", ":")))
        else:
            render.show(self.console, command, params, result)

    def browse(self, path: str) -> None:
        if self._is_script or not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise UsageError("`browse` needs a terminal to itself; `tree` and `du` print the tree")
        from graftd.browser.screen import browse

        browse(self, self.attachment.absolute("path", path))

    def execute_on(self, console: Console, line: str) -> None:
        """Run a line that prints to another console, and cannot ask questions."""
        own = self.console, self._confirm
        self.console, self._confirm = console, lambda _: False
        try:
            for statement in grammar.statements(line, self.table.commands):
                self.execute(statement)
        finally:
            self.console, self._confirm = own

    def _mention_escapes(self, words: list[str], value: object) -> None:
        """Note an escape that `set` decoded, since pasted text may hold one by accident."""
        for word in grammar.rejoin_brackets(words):
            if grammar.text(word) == value and (found := re.search(grammar.TEXT_ESCAPE, word)):
                self.console.note(
                    f"{found[0]} was read as an escape; `set --from FILE` takes text untouched"
                )

    def _call(self, command: Command, params: Json) -> Json:
        only_reads = command.edits_with is not None and command.edits_with not in params
        if command.kind in ("edit", "control") and not only_reads:
            self._before_change()
        try:
            result: Json = self.attachment.run(command, params)
        except ExistsError as error:
            self.console.end_progress()
            may_ask = error.obstacle and not params.get("dryRun")
            if not (may_ask and self._confirm(f"{error.obstacle}. Overwrite?")):
                raise
            result = self.attachment.run(command, params | {"force": True})
        return result

    def run_script(self, lines: Iterable[str]) -> None:
        """Run a script as one batch. An error stops it and takes back its edits since a save.

        graftr's scripts answer its questions with lone `y` lines, which still mean what they did.
        """
        numbered = self._statements(lines)
        ahead: list[tuple[int, Statement]] = []

        def next_is_yes(_question: str = "") -> bool:
            ahead[:] = ahead or [*filter(None, [next(numbered, None)])]
            return bool(ahead) and ahead[0][1] in [(answer, False) for answer in _ANSWERS[:3]]

        self._confirm, self._is_script, keep = next_is_yes, True, False
        try:
            while not self.has_exited and (item := ahead.pop() if ahead else next(numbered, None)):
                number, statement = item
                if isinstance(statement, tuple) and not statement[1] and statement[0] in _ANSWERS:
                    continue
                try:
                    self.execute(statement)
                except Error as error:
                    raise type(error)(
                        f"line {number}: {error}" if number > 1 else str(error)
                    ) from None
            keep = not (self.has_exited and self.attachment.in_batch and next_is_yes())
        finally:
            self.attachment.end(keep)

    def _statements(self, lines: Iterable[str]) -> Iterator[tuple[int, Statement]]:
        return blocks.statements(lines, lambda line: grammar.statements(line, self.table.commands))

    def mention_unsaved(self) -> None:
        attachment = self.attachment
        edits = counted(attachment.unsaved, "unsaved edit")
        if attachment.unsaved and attachment.private:
            self.console.note(f"{edits} ended with the private session")
        elif attachment.unsaved:
            self.console.note(f"the session keeps {edits}; `save` writes them, `revert` drops them")
