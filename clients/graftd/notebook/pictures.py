"""What a page draws better than a terminal: trees that fold, histograms, heatmaps and maps."""

import base64
import io
from html import escape
from math import log1p
from typing import TYPE_CHECKING, Any

from graftd.notebook.page import MOST_ROWS, Page, marked_up
from graftd.render import browse, change_map, differences
from graftd.render.charts import number
from graftd_protocol import colours
from graftd_protocol.units import counted, format_size

if TYPE_CHECKING:
    from graftd.render.console import Cell

Json = dict[str, Any]

_OPEN_ROWS = 40  # of a tree: deeper levels start folded
_MOST_OTHERS = 8
_MOST_RINGS = 20
_WIDTH, _HEIGHT = 640, 160


def _css(colour: colours.Colour) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)


def _swatch(colour: colours.Colour) -> str:
    return f'<span class="g-bar" style="width:1em;background:{_css(colour)}"></span>'


def _scale(low: float, high: float, stops: list[str]) -> str:
    style = (
        f"width:10em;outline:1px solid #8886;background:linear-gradient(90deg,{','.join(stops)})"
    )
    return f'{number(low)} <span class="g-bar" style="{style}"></span> {number(high)}'


def tree(page: Page, params: Json, result: Json) -> None:
    rows, html = result["rows"][: 5 * MOST_ROWS], []
    depths = [row["depth"] for row in rows]
    unfolded = sorted(depths)[_OPEN_ROWS] - 1 if depths[_OPEN_ROWS:] else max(depths, default=0)
    for row, next_depth in zip(rows, [*depths[1:], 0], strict=False):
        entry, each = row["entry"], " each" if row["repeat"] > 1 else ""
        cells: list[Cell] = [browse._name(entry, False, row["label"])]
        cells += [f"\u00d7{row['repeat']}"] if each else []
        if entry["kind"] != "directory" or "preview" in entry:
            cells += browse.details(entry)
        elif entry.get("parameters"):
            size = f", {format_size(entry['bytes'])}" if entry.get("bytes") else ""
            cells.append((counted(entry["parameters"], "parameter") + size + each, "dim"))
        line = "  ".join(filter(None, map(page.cell, cells)))
        if next_depth > row["depth"]:
            state = " open" if row["depth"] < max(unfolded, 1) else ""
            html.append(f'<details{state}><summary>{line}</summary><div class="g-below">')
        else:
            html.append(f'<div class="g-leaf">{line}</div>')
            html.append("</div></details>" * (row["depth"] - next_depth))
    page.parts += html
    if rest := len(result["rows"]) - len(rows):
        page.write(page.paint(f"and {rest:,} more lines; give a path or a depth", "dim"))


def _alarms(page: Page, result: Json) -> list[str]:
    kinds = (("nan", "NaN", "magenta"), ("inf", "Inf", "red"))
    return [page.paint(f"{result[k]:,} {name}", style) for k, name, style in kinds if result[k]]


def hist(page: Page, params: Json, result: Json) -> None:
    edges, counts, figures = result["edges"], result["counts"], result["statistics"]
    what = f"{figures['dtype']} {figures['shape']}"
    what = what if figures["dtype"] else counted(result["tensors"], "tensor")
    page.write(f"{page.paint(result['path'], 'bold')}  {what}")
    scale, bars = log1p if params.get("log") else float, []
    most = scale(max(counts, default=0)) or 1
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        span = round(low + 0.5) if result["discrete"] else f"{number(low)} to {number(high)}"
        height = max(_HEIGHT * scale(count) / most, 2) if count else 0  # a lone outlier shows
        bars.append(
            f'<div title="{span}: {count:,}" style="flex:1;height:{_HEIGHT}px;box-sizing:'
            f'border-box;margin-right:1px;border-bottom:{height:.0f}px solid #2f9fb5"></div>'
        )
    if bars:
        low, high = edges[0], edges[-1]
        if result["discrete"]:
            low, high = round(low + 0.5), round(high - 0.5)
        tallest = f"the tallest bar is {max(counts):,}{', log scale' if params.get('log') else ''}"
        row = f"display:flex;justify-content:space-between;gap:0;max-width:{_WIDTH}px"
        page.parts.append(
            f'<div style="{row};border-bottom:1px solid #888">{"".join(bars)}</div>'
            f'<div style="{row}"><span>{number(low)}</span><span class="g-dim">{tallest}</span>'
            f"<span>{number(high)}</span></div>"
        )
    keys = ("min", "max", "mean", "std", "zeros")
    facts = [f"{page.paint(key, 'dim')} {number(figures[key])}" for key in keys]
    facts += [page.paint(f"{result[k]:,} {k}", "yellow") for k in ("below", "above") if result[k]]
    page.write("  ".join(facts + _alarms(page, result)))


def heatmap(page: Page, params: Json, result: Json) -> None:
    from PIL import Image

    low, high, values = result["low"], result["high"], result["values"]
    shades = [colours.colour(n / 255, low < 0 < high) for n in range(256)]
    image = Image.new("RGB", (len(values[0]), len(values)))
    places = (colours.position(value or 0.0, low, high) for row in values for value in row)
    image.putdata([shades[round(255 * place)] for place in places])
    for y, x, nan, _ in result["flagged"]:
        image.putpixel((x, y), colours.NAN if nan else colours.INF)
    image.save(png := io.BytesIO(), "PNG")
    zoom = max(min(_WIDTH // image.width, 400 // image.height, 32), 1)
    rows, columns = result["rowEdges"], result["columnEdges"]
    page.write(f"{page.paint(result['path'], 'bold')}  {result['dtype']} {result['shape']}")
    key = [_scale(low, high, [_css(shade) for shade in shades[::15]])]
    for name, colour in (("NaN", colours.NAN), ("Inf", colours.INF)):
        if count := result[name.lower()]:
            key.append(f"{_swatch(colour)} {count:,} {name}")
    rings = "".join(  # one marked cell among thousands is a speck
        f'<span class="g-ring" style="left:{(x + 0.5) / image.width:.2%};top:'
        f'{(y + 0.5) / image.height:.2%};color:{_css(colours.NAN if nan else colours.INF)}"></span>'
        for y, x, nan, _ in result["flagged"][: _MOST_RINGS if zoom < 12 else 0]
    )
    page.parts.append(
        f'<div style="position:relative;width:{image.width * zoom}px;max-width:95%;margin:8px">'
        f'<img alt="heatmap" style="width:100%;height:{max(image.height * zoom, 16)}px;margin:0;'
        'image-rendering:pixelated;display:block" src="data:image/png;base64,'
        f'{base64.b64encode(png.getvalue()).decode()}">{rings}</div>'
        f'<div class="g-line">{"   ".join(key)}</div>'
    )
    remarks = [f"{rows[-1]:,} rows down, {columns[-1]:,} columns across"]
    if result["pool"] != "value":
        down, across = (-(-edges[-1] // (len(edges) - 1)) for edges in (rows, columns))
        remarks.append(f"a cell is the {result['pool']} of up to {down:,} x {across:,} values")
    page.write(page.paint("; ".join(remarks), "dim"))
    if result["flagged"]:
        y, x, *_ = result["flagged"][0]
        where = f"rows {rows[y]}:{rows[y + 1]}, columns {columns[x]}:{columns[x + 1]}"
        page.write(page.paint(f"the first marked cell is {where}", "magenta"))


def _heat(shade: float) -> str:
    """More change is more ink, on a light page as on a dark one."""
    return f"rgba(240,100,20,{0.06 + 0.94 * shade:.2f})"


def _map_cell(page: Page, cell: Json | None) -> str:
    if cell is None:
        return "<td></td>"
    if cell["state"] == "changed":
        title = escape(f"{cell['path']}: rel {number(cell['relativeNorm'], 3)}")
        return f'<td title="{title}" style="background:{_heat(cell["shade"])}"></td>'
    mark, _, name = change_map._STATES[cell["state"]]
    title = escape(f"{cell['path']}: {name}")
    alarm = ' style="background:#c800c8;color:#fff"' if cell["state"] == "nan" else ""
    return f'<td title="{title}"{alarm}>{"" if cell["state"] == "same" else mark}</td>'


def _grid(page: Page, grid: Json) -> None:
    names = [name[len(name.rstrip("0123456789")) :] or name for name in grid["layers"]]
    step = 1 if len(names) <= 10 else 5
    ruler = "".join(
        f'<th colspan={len(names[n : n + step])} style="padding:0">{marked_up(names[n])}</th>'
        for n in range(0, len(names), step)
    )
    lines = [f'<tr class="g-dim"><th></th>{ruler}<th>most</th></tr>']
    for kind, cells in zip(grid["kinds"], zip(*grid["cells"], strict=True), strict=True):
        most = max((cell["relativeNorm"] or 0 for cell in cells if cell), default=0)
        row = "".join(_map_cell(page, cell) for cell in cells)
        lines.append(f"<tr><th>{marked_up(kind)}</th>{row}<th>{number(most, 3)}</th></tr>")
    page.write(page.paint(grid["path"], "bold"))
    page.parts.append(f'<table class="g-map">{"".join(lines)}</table>')


def diff(page: Page, params: Json, result: Json) -> None:
    differences.show_diff(page, params, result | {"map": None})
    if result["ok"] or not (picture := result["map"]):
        return
    heading, *listing, tally = page.parts
    page.parts = [heading]
    for grid in picture["grids"]:
        _grid(page, grid)
    others = [
        f"<tr>{_map_cell(page, cell)}<th>{marked_up(cell['path'])}</th>"
        f"<th>{number(cell['relativeNorm'], 3)}</th></tr>"
        for cell in picture["others"][:_MOST_OTHERS]
    ]
    page.parts.append(f'<table class="g-map">{"".join(others)}</table>')
    if rest := picture["others"][_MOST_OTHERS:]:
        page.write(page.paint(f"and {len(rest):,} more outside the layers", "dim"))
    gridded = (cell for grid in picture["grids"] for row in grid["cells"] for cell in row if cell)
    cells = [*gridded, *picture["others"]]
    if picture["largest"]:
        worst = max(cells, key=lambda cell: cell["relativeNorm"] or 0)["path"]
        scale = _scale(0, picture["largest"], [_heat(0), _heat(1)])
        page.parts.append(f'<div class="g-line">rel {scale} at {marked_up(worst)}</div>')
    if first := next((cell for cell in cells if cell["state"] == "nan"), None):
        page.write(page.paint(f"the first new NaN or Inf is in {first['path']}", "magenta"))
    states = {cell["state"] for cell in cells} - {"same"}
    if key := [f"{m} {name}" for s, (m, _, name) in change_map._STATES.items() if s in states]:
        page.write("   ".join(key))
    if not params.get("top"):
        listing = ["<details><summary>the list</summary>", *listing, "</details>"]
    page.parts += [*listing, tally]


PICTURES = {"tree": tree, "hist": hist, "heatmap": heatmap, "diff": diff}
