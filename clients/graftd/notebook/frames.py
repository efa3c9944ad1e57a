"""A result's table as a pandas DataFrame."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graftd_protocol import wire
from graftd_protocol.errors import UsageError
from graftd_protocol.table import Table

if TYPE_CHECKING:
    import pandas

Json = dict[str, Any]

# The lists that are a command's table, where it has several or may have none with rows.
_TABLES = {
    "check": ("findings",),
    "diff": ("differences",),
    "fit": ("missing", "unexpected", "misshapen"),
    "info": ("dtypes",),
}


def _flat(row: Json) -> Json:
    """Give a tree's entry, or a checkpoint's values, columns of their own."""
    values = {path: wire.decode(value) for path, value in row.get("values", {}).items()}
    own = {k: v for k, v in row.items() if k not in ("entry", "values")}
    return {**own, **values, **row.get("entry", {})}


def _is_table(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _fields(command: str, result: Json) -> Sequence[str]:
    lists = [k for k, v in result.items() if _is_table(v) and k not in ("notices", "warnings")]
    fields = _TABLES.get(command) or [k for k in lists if result[k]][:1] or lists[:1]
    if not fields or (fields[0] in ("effects", "moves")):
        raise UsageError(f"the result of {command} holds no table")
    return fields


def _columns(command: str, fields: Sequence[str]) -> list[str]:
    """The protocol's columns for a table with no rows, so that a query of it finds nothing."""
    document = Table.load().document

    def properties(schema: Json) -> Json:
        name = schema.get("$ref", "").rpartition("/")[2]
        return dict(document["components"]["schemas"].get(name, {}).get("properties", {}))

    methods = [each for each in document["methods"] if each["name"] == f"graftd/{command}"]
    tables = properties(methods[0]["result"]["schema"]) if methods else {}
    names = [name for f in fields for name in properties(tables.get(f, {}).get("items", {}))]
    return list(dict.fromkeys(["kind", *names] if fields[1:] else names))


def _rows(command: str, result: Json) -> list[Json]:
    if command == "hist":
        bins = zip(result["edges"], result["edges"][1:], result["counts"], strict=False)
        return [{"low": low, "high": high, "count": count} for low, high, count in bins]
    if command == "timeline":
        return [
            {"path": row["path"], "name": checkpoint["name"], "step": checkpoint["step"]}
            | {
                "norm": row["norms"][n],
                "change": row["changes"][n],
                "notFinite": row["notFinite"][n],
            }
            for row in result["rows"]
            for n, checkpoint in enumerate(result["checkpoints"])
        ]
    fields = _fields(command, result)
    return [
        ({"kind": field} if fields[1:] else {}) | _flat(row)
        for field in fields
        for row in result[field]
    ]


def frame(command: str, result: Json, field: str | None) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise UsageError("to_pandas needs pandas: pip install pandas") from None
    if field is not None:
        if not _is_table(result.get(field)):
            raise UsageError(f"the result of {command} has no table called {field!r}")
        rows = list(map(_flat, result[field]))
    elif command == "heatmap" and result["values"]:
        return pandas.DataFrame(
            result["values"], result["rowEdges"][:-1], result["columnEdges"][:-1]
        )
    else:
        rows = _rows(command, result)
    if rows or command in ("hist", "timeline"):
        return pandas.DataFrame(rows)
    fields = [field] if field else _fields(command, result)
    return pandas.DataFrame(columns=_columns(command, fields))
