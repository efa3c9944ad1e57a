"""What only a line in the shell may hold: `open`, `quit`, `!`, `|` and `>`.

None of them takes a line that means something in Python.
"""

import ast
import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from graftd.language import blocks, grammar
from graftd.language.grammar import Statement
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.table import Command, Table

HELP = """\
In this shell:
  !COMMAND          Run a command of the system's shell.
  COMMAND | SHELL   Pipe the output to one.
  COMMAND > FILE    Write it to a file; >> appends.
Any other line is Python. An empty line ends a block such as `for`."""


def _command(name: str, summary: str, *parameters: tuple[str, str]) -> Command:
    """Describe a command as openrpc.json would. A parameter is FILE or a switch, and its help."""
    described = [
        {
            "name": written.lstrip("-").lower(),
            "description": text,
            "required": is_file,
            "schema": {"type": "string" if is_file else "boolean"},
            "x-cli": {
                "flags": [] if is_file else [written],
                "metavar": written if is_file else "",
                "word": "file" if is_file else "text",
            },
        }
        for written, text in parameters
        for is_file in [written == "FILE"]
    ]
    return Command(
        {"name": name, "summary": summary, "description": "", "params": described}
        | {"x-kind": "query", "x-group": "Session", "x-examples": []}
        | {"x-edits-with": None, "x-takes-file": False}
    )


OWN_COMMANDS = {
    "open": _command(
        "open",
        "Go to another checkpoint. Unsaved edits stay in their session.",
        ("FILE", "a file, a folder or a URL"),
        ("--whole", "of one shard or one rank's file, open all that it is a part of"),
    ),
    "quit": _command("quit", "Leave, as `exit` does."),
}


def with_own_commands(table: Table) -> Table:
    table = copy.copy(table)
    table.commands = table.commands | OWN_COMMANDS
    return table


@dataclass
class SystemCommand:
    line: str


@dataclass
class Redirected:
    """A command whose output goes to `target`: a shell's line after `|`, or else a file."""

    words: list[str]
    operator: str
    target: str


Step = Statement | SystemCommand | Redirected


class Splitter:
    """Splits what was typed. `is_name` says whether a word is an entry or a variable."""

    def __init__(self, table: Table, is_name: Callable[[str], bool]) -> None:
        self._table, self._is_name = table, is_name

    def __contains__(self, word: object) -> bool:
        """Whether a word is a command."""
        if word in OWN_COMMANDS:
            return not self._is_name(str(word))
        return word in self._table.commands

    def _is_expression(self, text: str) -> bool:
        """Whether this is Python such as `lr > 0.1`, in a directory that has an `lr`."""
        try:
            nodes = ast.walk(ast.parse(text, mode="eval"))
        except (SyntaxError, ValueError):
            return False
        return all(self._is_name(node.id) for node in nodes if isinstance(node, ast.Name))

    def _line(self, line: str) -> Iterator[Step]:
        position = 0
        while position < len(line):
            earlier = line[:position].removesuffix(";")
            if (rest := line[position:].lstrip()).startswith("!"):
                yield from grammar.statements(earlier, self)
                yield SystemCommand(rest[1:])
                return
            words, end, _ = grammar.scan(line, position)
            if words and words[0][1] == "py":
                break
            at = grammar.operator_at(line, words)
            if at is not None and grammar.is_command(words, self):
                yield from grammar.statements(earlier, self)
                yield from self._redirected(line[position:], at - position, end - position)
                return
            position = end + 1 if line[end : end + 1] == ";" else len(line)
        yield from grammar.statements(line, self)

    def _redirected(self, line: str, at: int, end: int) -> Iterator[Step]:
        """Split a line whose first command has an operator `at`, and a `;` or its end at `end`."""
        words = [word for _, word in grammar.scan(line[:at])[0]]
        operator = ">>" if line.startswith(">>", at) else line[at]
        files, _, quote = grammar.scan(line, at + len(operator))
        if self._is_expression(line[:end].strip()):
            yield line[:end].strip(), True
        elif operator == "|":
            if not files:
                raise UsageError("| needs a command after it, as in: ls | wc -l")
            # After `ls | wc; rm *`, the system's shell must not be the one to remove things.
            end = grammar.end_before_command(line, end, self)
            end = end if line[end : end + 1] == ";" else len(line)
            yield Redirected(words, operator, line[at + 1 : end])
        elif len(files) != 1 or quote or not files[0][1]:
            raise UsageError(f"{operator} takes one file, as in: {words[0]} {operator} out.txt")
        else:
            yield Redirected(words, operator, paths.unescape(files[0][1]))
        if line[end : end + 1] == ";":
            yield from self._line(line[end + 1 :])

    def steps(self, text: str) -> Iterator[Step]:
        return (step for _, step in blocks.statements(text.split("\n"), self._line))

    def is_unfinished(self, text: str) -> bool:
        """Whether Enter should start another line: in a bracket, or in a block before a blank."""
        last = None
        with suppress(UsageError):
            *_, last = None, *self.steps(text)
        if not isinstance(last, tuple):
            return False
        may_grow = "\n" in last[0] and text.rpartition("\n")[2].strip()
        return blocks.wants_more(last[0] + ("" if may_grow else "\n"))
