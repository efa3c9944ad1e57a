"""Statistics, pictures, differences and health."""

from __future__ import annotations

from graftd.render import charts
from graftd.render.charts import number
from graftd.render.console import width_of
from graftd_protocol.units import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.connection import Json
    from graftd.render.console import Cell, Console

_MEASURES = ("min", "max", "mean", "std")
_COUNTS = (("zeros", "zeros", ""), ("nan", "NaN", "magenta"), ("inf", "Inf", "red"))


def _figures(row: Json) -> list[Cell]:
    counts = [(f"{row[key]:,}", style if row[key] else "dim") for key, _, style in _COUNTS]
    return [*(number(row[key]) for key in _MEASURES), *counts]


def _text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell[0]


def _fits(console: Console, rows: list[list[Cell]]) -> bool:
    widths = (max(width_of(_text(cell)) for cell in column) for column in zip(*rows, strict=True))
    return not console.is_terminal or sum(width + 2 for width in widths) - 2 <= console.width


def _kind(console: Console, row: Json) -> str:
    return f"{console.paint(row['dtype'], 'cyan')} {row['shape']}"


def _facts(console: Console, row: Json, keys: tuple[str, ...], indent: str = "") -> list[str]:
    """`min -1  max 1 ...`, on as many lines as the terminal needs."""
    titles = {key: (title, style) for key, title, style in _COUNTS}
    lines, used = [indent], len(indent)
    for key in keys:
        title, style = titles.get(key, (key, ""))
        text = f"{row[key]:,}" if key in titles else number(row[key])
        if style and not row[key]:
            continue
        if used + len(title) + len(text) + 1 > console.width and used > len(indent):
            lines, used = [*lines, indent], len(indent)
        lines[-1] += f"{console.paint(title, style or 'dim')} {console.paint(text, style)}  "
        used += len(title) + len(text) + 3
    return [line.rstrip() for line in lines]


def show_stats(console: Console, params: Json, result: Json) -> None:
    tensors, titles = result["tensors"], [*_MEASURES, *(title for _, title, _ in _COUNTS)]
    if len(tensors) == 1:
        [only] = tensors
        figures = [*(number(only[key], 7) for key in _MEASURES), *_figures(only)[4:]]
        console.write(f"{console.paint(only['path'], 'bold')}  {_kind(console, only)}")
        console.table([[(title, "dim"), cell] for title, cell in zip(titles, figures, strict=True)])
        return
    listed = [*tensors, result["total"] | {"path": "total", "dtype": "", "shape": ""}]
    rows: list[list[Cell]] = [[(title, "dim") for title in ("path", "dtype", "shape", *titles)]]
    rows += [[t["path"], (t["dtype"], "cyan"), str(t["shape"]), *_figures(t)] for t in listed]
    rows[-1][0] = "total", "bold"
    if _fits(console, rows):
        console.table(rows, right=range(3, 10))
    elif _fits(console, brief := [[row[0], *row[3:]] for row in rows]):
        console.table(brief, right=range(1, 8))
    else:
        keys = (*_MEASURES, *(key for key, _, _ in _COUNTS))
        console.lines(
            line
            for t in listed
            for line in (console.paint(t["path"], "bold"), *_facts(console, t, keys, "  "))
        )


def show_hist(console: Console, params: Json, result: Json) -> None:
    if result["file"]:
        console.write(f"saved {console.disk_path(result['file'])}")
        return
    figures = result["statistics"]
    what = _kind(console, figures) if figures["dtype"] else counted(result["tensors"], "tensor")
    scale = ", log scale" * bool(params.get("log"))
    console.write(f"{console.paint(result['path'], 'bold')}  {what}{scale}")
    charts.histogram(console, result, bool(params.get("log")))
    console.lines(_facts(console, figures, (*_MEASURES, "zeros")))


def prepare_heatmap(console: Console, params: Json) -> None:
    params["room"] = charts.heatmap_room(console)


def show_heatmap(console: Console, params: Json, result: Json) -> None:
    if result["file"]:
        console.write(f"saved {console.disk_path(result['file'])}")
        return
    console.write(f"{console.paint(result['path'], 'bold')}  {_kind(console, result)}")
    charts.heatmap(console, result)
