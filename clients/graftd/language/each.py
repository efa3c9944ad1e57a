"""`each SCRIPT`: one script on a private session of every checkpoint of a run."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from graftd.language import arguments, blocks, grammar
from graftd.language.grammar import Statement
from graftd.language.interpreter import Interpreter
from graftd.transport.attachment import Attachment
from graftd_protocol import paths
from graftd_protocol.errors import CancelledError, Error, UsageError
from graftd_protocol.table import Command, Table
from graftd_protocol.units import counted

Json = dict[str, Any]
Numbered = list[tuple[int, Statement]]

_PLACEHOLDER = re.compile(r"\{(name|step)\}")
_EXTENSION = re.compile(r"\.[a-z]\w*$")
_DESTINATIONS = ("destination", "output", "logdir")


def _parsed(statement: Statement, table: Table) -> tuple[str, Json]:
    """A statement's command and parameters. A line of Python has no parameters."""
    if isinstance(statement, tuple):
        return "py", {}
    words = [word for word in statement[1:] if word != "--json"]
    return statement[0], arguments.parse(table.commands[statement[0]], words)


def _is_save_in_place(name: str, params: Json) -> bool:
    return name == "save" and not params.get("destination") and not params.get("dryRun")


def _planned(script: str, table: Table, checkpoints: int) -> Numbered:
    """Check a script before it touches anything, and keep only the last of its saves in place."""
    lines = io.StringIO(script, newline=None)
    found = list(blocks.statements(lines, lambda line: grammar.statements(line, table.commands)))
    if not found:
        raise UsageError("each needs SCRIPT, as in: each 'rm optimizer; save'")
    saves = []
    for position, (_, statement) in enumerate(found):
        name, params = _parsed(statement, table)
        if table.commands[name].takes_run:
            raise UsageError(f"`{name}` takes a whole run, so it cannot be in the script of `each`")
        for file in filter(None, map(params.get, _DESTINATIONS)):
            is_file = any(p.word == "file" for p in table.commands[name].parameters)
            if is_file and checkpoints > 1 and not _PLACEHOLDER.search(file):
                raise UsageError(
                    f"every checkpoint would write {file}; put {{name}} or {{step}} in it"
                )
        if _is_save_in_place(name, params):
            saves.append(position)
    return [item for position, item in enumerate(found) if position not in saves[:-1]]


class _Turn(Interpreter):
    """Runs the script on one checkpoint, and keeps what came of it."""

    def __init__(self, attachment: Attachment, plan: Numbered, row: Json, dry_run: bool) -> None:
        super().__init__(attachment)
        self._plan, self._row, self._dry_run = plan, row, dry_run
        self.has_saved = self.ends_on_edit = False
        self.written: set[str] = set()  # by earlier checkpoints too

    def _statements(self, lines: Iterable[str]) -> Iterator[tuple[int, Statement]]:
        return iter(self._plan)

    def execute(self, statement: Statement) -> None:
        before = self.attachment.unsaved
        if _is_save_in_place(*_parsed(statement, self.table)):
            with contextlib.redirect_stdout(io.StringIO()):  # the outcome says it
                super().execute(statement)
            if not self._dry_run:
                file = self._row["file"]
                found = self.attachment.call("graftd/checkpoints", {"run": [file]})["checkpoints"]
                sizes = {each["file"]: each["bytes"] for each in found}
                self._row["bytesAfter"] = sizes.get(file)
        else:
            super().execute(statement)
        self.ends_on_edit = self.attachment.unsaved > before

    def _placeholder(self, found: re.Match[str]) -> str:
        name, step = self._row["name"], self._row["step"]
        if found[1] == "name":
            name = os.path.basename(self._row["file"]) if name == "." else name
            return _EXTENSION.sub("", name).replace("/", "-")
        if step is None:
            raise UsageError("it has no step to put in place of {step}")
        return str(step)

    def _filled(self, word: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._filled(word, item) for item in value]
        spell = paths.escape if word == "checkpoint" else str
        return _PLACEHOLDER.sub(lambda found: spell(self._placeholder(found)), value)

    def _call(self, command: Command, params: Json) -> Json:
        writes = command.name in ("save", "reindex")
        for parameter in command.parameters:
            if parameter.word in ("file", "checkpoint") and params.get(parameter.name):
                params[parameter.name] = self._filled(parameter.word, params[parameter.name])
                if parameter.word == "file" and parameter.name in _DESTINATIONS:
                    writes = True
                    self._claim(params[parameter.name])
        if self._dry_run and writes:
            if all(parameter.name != "dryRun" for parameter in command.parameters):
                raise UsageError(f"`{command.name}` writes a file and has no dry run")
            params["dryRun"] = True
        result = super()._call(command, params)
        self._row["results"].append(result)
        self.has_saved |= command.name == "save" and (self._dry_run or not params.get("dryRun"))
        return result

    def _claim(self, file: str) -> None:
        """Refuse a file that another checkpoint wrote, as when two have one step."""
        if file in self.written:
            raise UsageError(f"{file} was already written by this script")
        self.written.add(file)


@contextlib.contextmanager
def _attached(file: str, private: bool) -> Iterator[Attachment]:
    attachment = Attachment(file, "each", private)
    try:
        yield attachment
    finally:
        if attachment.session:
            with contextlib.suppress(Error):
                attachment.peek("detach")  # unlike a disconnection, this waits for files to close
        attachment.disconnect()


def _free_old_files(attachment: Attachment, file: str) -> None:
    """Move an idle session to the saved checkpoint, since its undo steps keep the old files."""
    for held in attachment.call("graftd/daemonStatus")["held"]:
        if held["why"] == "undo" and held["heldBy"] == file:
            with contextlib.suppress(Error), _attached(file, private=False) as session:
                session.open()


def _take_turn(turn: _Turn, row: Json, dry_run: bool) -> None:
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            turn.run_script([])
        if turn.ends_on_edit:
            row["outcome"] = "unsaved"
        elif turn.has_saved:
            row["outcome"] = "would save" if dry_run else "saved"
    except CancelledError:
        raise
    except Error as error:
        problem = str(error).removeprefix(f"{row['file']}: ")
        after = "after it was saved: " if turn.has_saved and not dry_run else ""
        row["outcome"], row["problem"] = "failed", after + problem
    row["output"] = output.getvalue()


def run(attachment: Attachment, params: Json, report: Callable[[Json, list[Json]], None]) -> Json:
    """Return the result of `each`. `report` is given each row as it is done, and all of them."""
    found = attachment.call("graftd/checkpoints", {"run": attachment.files})["checkpoints"]
    plan = _planned(params.get("script") or "", Table.load(), len(found))
    dry_run, written = bool(params.get("dryRun")), set[str]()
    blank = {"outcome": "done", "problem": None, "bytesAfter": None}
    rows = [each | blank | {"results": []} for each in found]
    result: Json = {"ok": True, "dryRun": dry_run, "rows": rows, "notices": [], "warnings": []}

    def tell(kind: str, text: str) -> None:
        if text not in result[kind]:  # most notes are the same for every checkpoint
            result[kind].append(text)
            (attachment.on_notice if kind == "notices" else attachment.on_warning)(text)

    for row in rows:
        with _attached(row["file"], private=True) as own:
            turn = _Turn(own, plan, row, dry_run)
            turn.written, own.progress = written, attachment.progress
            own.on_notice = lambda text: tell("notices", text)
            own.on_warning = lambda text: tell("warnings", text)
            _take_turn(turn, row, dry_run)
            was_interrupted = own.connection and own.connection.was_interrupted
        if turn.has_saved and not dry_run:
            _free_old_files(attachment, row["file"])
        result["ok"] &= row["outcome"] not in ("failed", "unsaved") and not turn.found_something
        report(row, rows)
        if was_interrupted:
            raise CancelledError(f"interrupted after {row['name']}")
    if dropped := sum(row["outcome"] == "unsaved" for row in rows):
        text = f"edits to {counted(dropped, 'checkpoint')} were dropped; end the script with `save`"
        tell("notices", text)
        tell("warnings", text)
    return result
