"""What `table`, `timeline` and `each` print."""

from __future__ import annotations

from graftd.render.charts import number
from graftd.render.console import width_of
from graftd_protocol import paths, wire
from graftd_protocol.paths import printable
from graftd_protocol.units import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json

_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_KINDS = {"nan": "NaN", "inf": "Inf", "jump": "jump"}
_LONGEST_VALUE = 40
_HEALTH = {"ok": "green", "unchecked": "dim", "damaged": "red", "unreadable": "red"}
_OUTCOMES = {"failed": "red", "unsaved": "yellow", "done": "dim"}


def _wrapped(console: Console, text: str, indent: str = "") -> str:
    if not console.is_terminal:
        return indent + text
    import textwrap

    return textwrap.fill(
        text, console.width, initial_indent=indent, subsequent_indent="  ", break_on_hyphens=False
    )


def _problems(console: Console, checkpoints: list[Json]) -> None:
    for each in checkpoints:
        if each["problem"]:
            text = f"{printable(each['name'])}: {each['problem']}"
            console.write(console.paint(_wrapped(console, text), "red"))


def _value(value: object) -> str:
    value = wire.decode(value)
    if value is None or type(value) is float:
        return number(value, 5)
    text = printable(str(value))
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def _headings(columns: list[str]) -> list[str]:
    """Each path's last name, or the whole of it where that would not tell it apart."""
    ends = [paths.split(column)[-1] for column in columns]
    return [
        end if ends.count(end) == 1 and not end.isdigit() else column[1:]
        for end, column in zip(ends, columns, strict=True)
    ]


def show_table(console: Console, params: Json, result: Json) -> None:
    if result["csv"] is not None:
        console.write(result["csv"].removesuffix("\n"))
        return
    headings, best = _headings(result["columns"]), result["best"] or {}
    rows: list[list[Cell]] = [
        [(text, "dim") for text in ("checkpoint", "step", "size", "health", *headings)]
    ]
    for row in result["rows"]:
        is_best = row["file"] == best.get("file")
        rows.append(
            [
                (printable(row["name"]), "bold" if is_best else ""),
                number(row["step"]),
                format_size(row["bytes"]),
                (row["health"], _HEALTH[row["health"]]),
                *map(_value, row["values"].values()),
            ]
        )
    console.table(rows, right=[1, 2, *range(4, len(rows[0]))])
    for row in result["rows"]:
        if row["file"] == best.get("file"):
            heading = headings[result["columns"].index(best["path"])]
            console.write(f"best {heading}: {console.paint(printable(row['name']), 'bold')}")
    _problems(console, result["rows"])


def _sparkline(
    console: Console, values: list[float | None], spoilt: list[int], width: int, least_span: float
) -> str:
    """Draw values from low to high. Where several share a character, the largest shows.

    The scale spans at least `least_span` of the highest value, so that noise stays flat.
    """
    bars = _BARS if console.unicode else _PLAIN_BARS
    known = [value for value in values if value is not None]
    high = max(known, default=0.0)
    low = min([*known, high * (1 - least_span)])
    cells = []
    for cell in range(width):
        part = slice(cell * len(values) // width, (cell + 1) * len(values) // width)
        shown = [value for value in values[part] if value is not None]
        if any(spoilt[part]):
            cells.append("!")
        elif shown:
            cells.append(bars[round((max(shown) - low) / (high - low or 1) * (len(bars) - 1))])
        else:
            cells.append(" ")
    return "".join(cells)


def _latest(row: Json, field: str) -> str:
    for value, spoilt in zip(row[field][::-1], row["notFinite"][::-1], strict=True):
        if value is not None:
            return "!" if spoilt else number(value, 3)
    return "-"


def _place(checkpoint: Json) -> str:
    name = printable(checkpoint["name"])
    return name if checkpoint["step"] is None else f"step {checkpoint['step']} ({name})"


def show_suspects(console: Console, result: Json) -> None:
    by_file = {each["file"]: each for each in result["checkpoints"]}
    found = [result["suspect"]]
    if result["firstNotFinite"] not in (None, result["suspect"]):
        found.append(result["firstNotFinite"])
    for suspect in found:
        title = f"first {_KINDS[suspect['kind']]} at {_place(by_file[suspect['file']])}"
        console.write(console.paint(title, "red"))
        console.write(_wrapped(console, f"{suspect['path']}: {suspect['message']}", "  "))


def show_timeline(console: Console, params: Json, result: Json) -> None:
    checkpoints, rows = result["checkpoints"], result["rows"]
    labels = [row["path"].removeprefix("/") or "/" for row in rows]
    figures = 2 * 9 + 4 * 2  # two numbers, and the gaps between five columns
    room = max(console.width - figures - 2 * min(len(checkpoints), 8), 12)
    if console.is_terminal:
        labels = [text if len(text) <= room else "..." + text[3 - room :] for text in labels]
    room = (console.width - figures - max(map(width_of, labels))) // 2
    width = min(len(checkpoints), max(room, 8))
    suspect = (result["suspect"] or {}).get("path", "") + "/"
    table: list[list[Cell]] = [[(text, "dim") for text in ("layer", "norm", "", "change", "")]]
    for label, row in zip(labels, rows, strict=True):
        style = "red" if suspect.startswith(row["path"] + "/") else ""
        norms = _sparkline(console, row["norms"], row["notFinite"], width, 0.05)
        changes = _sparkline(console, row["changes"], row["notFinite"], width, 1)
        lines: list[Cell] = [(norms, style or "cyan"), _latest(row, "norms")]
        table.append([(label, style), *lines, (changes, style or "cyan"), _latest(row, "changes")])
    console.table(table, right=[2, 4])
    steps = [each["step"] for each in checkpoints if each["step"] is not None]
    span = f", steps {steps[0]} to {steps[-1]}" if steps[1:] else ""
    broken = sum(each["problem"] is not None for each in checkpoints)
    verdict = (
        f": no NaN, Inf or jump{' in those that read' if broken else ''}" if result["ok"] else ""
    )
    console.write(f"{counted(len(checkpoints), 'checkpoint')}{span}{verdict}")
    _problems(console, checkpoints)
    if result["suspect"]:
        show_suspects(console, result)
    if result["picture"]:
        console.write(f"saved {console.disk_path(result['picture'])}")


def show_arrival(console: Console, result: Json, column: int) -> None:
    """Print one line for a checkpoint that has appeared in a run that is being followed."""
    checkpoint = result["checkpoints"][column]
    rows = [row for row in result["rows"] if row["norms"][column] is not None]
    moved = [row for row in rows if row["changes"][column] and row["norms"][column]]
    if checkpoint["problem"]:
        text = checkpoint["problem"]
    elif spoilt := sum(bool(row["notFinite"][column]) for row in rows):
        text = f"NaN or Inf in {counted(spoilt, 'layer')}"
    elif moved:
        most = max(moved, key=lambda row: row["changes"][column] / row["norms"][column])
        share = most["changes"][column] / most["norms"][column]
        text = f"{most['path']} moved most, by {100 * share:.3g}% of its norm"
    else:
        is_compared = any(row["changes"][column] is not None for row in rows)
        text = "nothing moved" if is_compared else "no NaN or Inf"
    console.write(_wrapped(console, f"{_place(checkpoint)}: {text}"))


def show_outcome(console: Console, row: Json, width: int) -> None:
    """Print how a script fared on one checkpoint. Output of one line goes beside its name."""
    name, lines = printable(row["name"]), row["output"].splitlines()
    name += " " * (width - width_of(name))
    if row["outcome"] == "done" and len(lines) == 1:
        console.write(f"{name}  {lines[0]}")
        return
    text = f"{name}  {console.paint(row['outcome'], _OUTCOMES.get(row['outcome'], 'green'))}"
    if row["bytesAfter"] is not None:
        text += f"  {format_size(row['bytes'])} -> {format_size(row['bytesAfter'])}"
    console.write(text)
    console.lines("  " + line for line in lines)
    if row["problem"]:
        console.write(_wrapped(console, printable(row["problem"]), "  "))


def show_each(console: Console, params: Json, result: Json) -> None:
    """Print the totals. Each outcome was printed as it came."""
    outcomes = [row["outcome"] for row in result["rows"]]
    if set(outcomes) != {"done"}:
        totals = ", ".join(f"{outcomes.count(kind):,} {kind}" for kind in dict.fromkeys(outcomes))
        console.write(f"{counted(len(outcomes), 'checkpoint')}: {totals}")


RENDERERS: dict[str, Renderer] = {"table": show_table, "timeline": show_timeline, "each": show_each}
