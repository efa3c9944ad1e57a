"""A result's table as a pandas DataFrame."""

from typing import TYPE_CHECKING, Any

from graftd_protocol import wire
from graftd_protocol.errors import UsageError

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
    return (
        {k: v for k, v in row.items() if k not in ("entry", "values")}
        | values
        | row.get("entry", {})
    )


def _is_table(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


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
    lists = [k for k, v in result.items() if _is_table(v) and k not in ("notices", "warnings")]
    fields = _TABLES.get(command) or [k for k in lists if result[k]][:1] or lists[:1]
    if not fields or (fields[0] in ("effects", "moves")):
        raise UsageError(f"the result of {command} holds no table")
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
        return pandas.DataFrame(list(map(_flat, result[field])))
    if command == "heatmap" and result["values"]:
        return pandas.DataFrame(
            result["values"], result["rowEdges"][:-1], result["columnEdges"][:-1]
        )
    return pandas.DataFrame(_rows(command, result))
