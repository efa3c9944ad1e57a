"""Histograms and heatmaps, drawn with characters."""

from __future__ import annotations

import os
from math import log1p

from graftd_protocol import colours

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render.console import Console
    from graftd.transport.connection import Json

_EIGHTHS = " ▏▎▍▌▋▊▉"
_SHADES = ".:-=+*#%@"
# The sequential scale in 256 colours. Rounding each shade would stray into green and purple.
_RAMP = 17, 18, 24, 25, 31, 67, 103, 109, 144, 180, 179, 221, 222, 229, 230
_LABEL_WIDTH = 8


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def _distinct_labels(values: list[float]) -> list[str]:
    """Format numbers with as many digits as it takes to tell them apart."""
    for digits in range(3, 18):
        labels = [number(value, digits) for value in values]
        if len(set(labels)) == len(set(values)) and digits > 3:
            break
    return labels


def bar(console: Console, share: float, width: int) -> str:
    """Draw a bar. Any share above zero is visible, so that a lone outlier is seen."""
    if not console.unicode:
        return "#" * max(round(share * width), share > 0)
    whole, eighths = divmod(max(round(share * width * 8), share > 0), 8)
    return "█" * whole + _EIGHTHS[eighths].strip()


def histogram(console: Console, result: Json, logarithmic: bool) -> None:
    edges, counts = result["edges"], result["counts"]
    if result["discrete"]:
        labels = [str(round(edge + 0.5)) for edge in edges[:-1]]
    else:
        ends = _distinct_labels(edges)
        widest = max(map(len, ends), default=0)
        labels = [f"{ends[n]} .. {ends[n + 1]:>{widest}}" for n in range(len(counts))]
        if console.width < 2 * widest + 32:  # each bin then goes by its lower edge
            labels = ends[:-1]
    rows = [(label, count, "cyan") for label, count in zip(labels, counts, strict=True)]
    if result["below"]:
        rows.insert(0, ("below", result["below"], "yellow"))
    extras = (("above", "above", "yellow"), ("NaN", "nan", "magenta"), ("Inf", "inf", "red"))
    rows += [(label, result[key], style) for label, key, style in extras if result[key]]
    most = max((count for _, count, _ in rows), default=0) or 1
    used = max((len(label) for label, _, _ in rows), default=0) + len(f"{most:,}") + 5
    width, scale = min(max(console.width - used, 4), 80), log1p if logarithmic else float
    console.table(
        [
            [
                (label, "dim" if style == "cyan" else style),
                f"{count:,}",
                (bar(console, scale(count) / scale(most), width), style),
            ]
            for label, count, style in rows
        ],
        right=[0, 1],
    )


def heatmap_room(console: Console) -> list[int]:
    """The rows and columns of cells that fit. With colour, a character shows two."""
    rows = min(max(console.height - 7, 4), 48) * (2 if console.colour and console.unicode else 1)
    return [rows, min(max(console.width - _LABEL_WIDTH - 2, 8), 200)]


def _has_true_colour() -> bool:
    return os.environ.get("COLORTERM") in ("truecolor", "24bit")


def _code(colour: colours.Colour) -> str:
    if _has_true_colour():
        return "2;{};{};{}".format(*colour)
    red, green, blue = (0 if part < 48 else max((part - 35) // 40, 1) for part in colour)
    return f"5;{16 + 36 * red + 6 * green + blue}"


class Painter:
    """Draws a heatmap's cells: each a place on the scale from 0 to 1, N (NaN) or I (Inf)."""

    def __init__(self, console: Console, diverging: bool) -> None:
        self._colour = console.colour
        self._diverging = diverging
        self.rows_per_line = 2 if console.colour and console.unicode else 1

    def _code(self, cell: float | str) -> str:
        if isinstance(cell, str):
            return _code(colours.NAN if cell == "N" else colours.INF)
        if not (self._diverging or _has_true_colour()):
            return f"5;{_RAMP[round(cell * (len(_RAMP) - 1))]}"
        return _code(colours.colour(cell, self._diverging))

    def line(self, rows: list[list[float | str]], zoom: int = 1) -> str:
        if not self._colour:
            top = len(_SHADES) - 1
            return "".join(
                (c if isinstance(c, str) else _SHADES[round(c * top)]) * zoom for c in rows[0]
            )
        pieces = []
        for upper, lower in zip(rows[0], rows[-1], strict=True):
            mark = "N" if "N" in (upper, lower) else "I" if "I" in (upper, lower) else ""
            if mark:
                pieces.append(f"\x1b[30;48;{self._code(mark)}m{mark * zoom}")
            else:
                glyph = "▀" if self.rows_per_line == 2 else " "
                pieces.append(f"\x1b[38;{self._code(upper)};48;{self._code(lower)}m{glyph * zoom}")
        return "".join(pieces) + "\x1b[0m"


def _ruler(edges: list[int], zoom: int) -> str:
    """The line above a heatmap: the first column of as many cells as there is room for."""
    cells, text = len(edges) - 1, ""
    step = max(-(-(len(str(edges[-1])) + 3) // zoom), cells // 8, 1)
    for cell in range(0, cells, step):
        if not cell or cell * zoom + len(str(edges[cell])) <= cells * zoom:
            text = text.ljust(cell * zoom) + str(edges[cell])
    return text


def heatmap(console: Console, result: Json) -> None:
    low, high, down, across = (result[key] for key in ("low", "high", "rowEdges", "columnEdges"))
    cells: list[list[float | str]] = [
        [colours.position(value or 0.0, low, high) for value in row] for row in result["values"]
    ]
    for y, x, nan, _ in result["flagged"]:
        cells[y][x] = "N" if nan else "I"
    painter, (room_down, room_across) = Painter(console, low < 0 < high), heatmap_room(console)
    zoom = min(max(room_across // len(cells[0]), 1), 4)
    step = (
        1 if zoom > 1 and len(cells) * painter.rows_per_line <= room_down else painter.rows_per_line
    )
    margin = len(str(down[-1]))
    lines = [" " * (margin + 1) + console.paint(_ruler(across, zoom), "dim")]
    for count, y in enumerate(range(0, len(cells), step)):
        label = str(down[y]) if count % 4 == 0 or len(cells) <= 16 else ""
        picture = painter.line(cells[y : y + step], zoom)
        lines.append(f"{console.paint(label.rjust(margin), 'dim')} {picture}")
    ends, length = _distinct_labels([low, high]), 18 if console.width >= 50 else 9
    lines.append(f"{ends[0]} {painter.line([[n / (length - 1) for n in range(length)]])} {ends[1]}")
    marks = [("N", result["nan"], "NaN"), ("I", result["inf"], "Inf")]
    if found := [f"{painter.line([[mark]])} {n:,} {name}" for mark, n, name in marks if n]:
        lines.append("   ".join(found))
    if result["pool"] != "value":
        height, width = (-(-edges[-1] // (len(edges) - 1)) for edges in (down, across))
        size = f"up to {height:,} x {width:,}" + " values" * (console.width >= 50)
        lines.append(console.paint(f"a cell is the {result['pool']} of {size}", "dim"))
    if len(shape := result["shape"]) > 2:
        axes = f"rows are {shape[: result['rowAxes']]}, columns {shape[result['rowAxes'] :]}"
        lines.append(console.paint(axes, "dim"))
    console.lines(lines)
