"""`table`: a row for each checkpoint of a run."""

import csv
import io
from math import isfinite
from typing import Annotated, Any, Literal

from msgspec.structs import asdict

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Record, Result, service
from graftd_daemon.commands.framework.run_files import Run, RunCheckpoint, described
from graftd_daemon.core import progress
from graftd_daemon.core.tree import select
from graftd_daemon.runs import disk_cache, members, metrics
from graftd_protocol import paths as tree_paths
from graftd_protocol import wire
from graftd_protocol.errors import NotFoundError

_STARTS_A_FORMULA = ("=", "+", "-", "@")


class TableRow(RunCheckpoint, kw_only=True):
    """`values` are wire values by path, and null where the checkpoint has none."""

    health: Literal["ok", "damaged", "unreadable", "unchecked"]
    values: dict[str, Any]


class Best(Record, kw_only=True):
    """The checkpoint without damage that has the lowest loss or the highest score at `path`."""

    file: str
    path: str


class RunTable(Result, kw_only=True):
    columns: list[str]
    rows: list[TableRow]
    best: Best | None
    csv: str | None


def _cell(value: object) -> object:
    """A number stays one. Anything else is text that a spreadsheet will not run."""
    if value is None or (isinstance(value, int | float) and value != -float("inf")):
        return value
    text = "\n".join(map(tree_paths.printable, str(value).split("\n")))
    return "'" + text if text.lstrip().startswith(_STARTS_A_FORMULA) else text


def _as_csv(columns: list[str], rows: list[TableRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["file", "step", "bytes", "health", *columns, "problem"])
    for row in rows:
        values = map(wire.decode, row.values.values())
        writer.writerow(
            map(_cell, [row.name, row.step, row.bytes, row.health, *values, row.problem])
        )
    return text.getvalue()


def _best(columns: list[str], rows: list[TableRow]) -> Best | None:
    if (criterion := metrics.criterion(columns)) is None:
        return None
    path, sign = criterion
    scores = {
        row.file: sign * value
        for row in rows
        if not row.problem
        and isinstance(value := row.values[path], int | float)
        and isfinite(value)
    }
    return Best(file=min(scores, key=scores.__getitem__), path=path) if len(scores) > 1 else None


def _is_matched(pattern: str, columns: list[str]) -> bool:
    """Whether a path gave a column. A dotted key is spelled there with slashes."""
    if select.is_pattern(pattern) or ".." in pattern:
        return bool(columns)
    plain = [tree_paths.parse(text.replace(".", "/")) for text in (pattern, *columns)]
    return plain[0] in plain[1:]


@service(
    "table",
    "Runs",
    "table",
    "table epoch optimizer/param_groups/0/lr --csv",
    ordered=True,
    since="0.2.0",
)
def table(
    call: Call,
    run: Run,
    paths: Annotated[
        list[str] | None, Arg("PATH", "path", "the values to show; the usual metrics by default")
    ] = None,
    csv: Annotated[bool, Flag("--csv", "give it as CSV, for a spreadsheet")] = False,
    quick: Annotated[
        bool, Flag("--quick", "read only headers, and leave health unchecked")
    ] = False,
) -> RunTable:
    """Show a row for each checkpoint of a run: step, size, health and metrics.

    FILE is a folder of checkpoints, a quoted glob, or several files. Health takes reading every
    byte, once for each version of a file. A checkpoint that cannot be read is a row that says so.
    """
    from graftd_daemon.runs import rows as facts

    rows = []
    try:
        for member in members.in_step_order(members.listed(run), call.context):
            values = facts.values(member, paths or [], call.context)
            damage = None if quick else facts.damage(member, call.context)
            row = TableRow(**asdict(described(member)), health="ok", values=values)
            if member.problem:
                row.health = "unreadable"
            elif damage:
                row.health, row.problem = "damaged", damage
            elif quick:
                row.health = "unchecked"
            rows.append(row)
    finally:
        disk_cache.trim()
    columns = list(dict.fromkeys(path for row in rows for path in row.values))
    absent = [path for path in paths or () if not _is_matched(path, columns)]
    if absent and not columns and any(row.health != "unreadable" for row in rows):
        raise NotFoundError(f"no checkpoint of the run has {absent[0]}")
    for path in absent:
        progress.notice(f"no checkpoint of the run has {path}")
    for row in rows:
        row.values = {path: row.values.get(path) for path in columns}
    text = _as_csv(columns, rows) if csv else None
    return RunTable(columns=columns, rows=rows, best=_best(columns, rows), csv=text)
