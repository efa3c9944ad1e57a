"""`diff --map`: a row for each kind of tensor and a column for each layer."""

from __future__ import annotations

from graftd.render.charts import number
from graftd.render.console import width_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render.console import Console
    from graftd.transport.connection import Json

# For each state that has no shade: its mark, its style and its name.
_STATES = {
    "same": (".", "dim", "unchanged"),
    "nan": ("N", "magenta", "new NaN or Inf"),
    "added": ("A", "green", "added"),
    "removed": ("R", "red", "removed"),
    "renamed": ("M", "cyan", "moved here"),
    "unmeasured": ("?", "yellow", "changed, with no relative size"),
}
_HEIGHTS, _WEIGHTS = "▁▂▃▄▅▆▇█", ":-=+*#%@"
# From blue to red, with none near black or white: 256-colour codes, and the same as RGB.
_HUES = 67, 31, 36, 106, 172, 166, 202, 196
_RGB = "#5f87af", "#0087af", "#00af87", "#87af00", "#d78700", "#d75f00", "#ff5f00", "#ff0000"
_FIGURE_WIDTH = 9
_MOST_OTHERS = 8


def _level(share: float) -> int:
    return min(int(share * len(_HUES)), len(_HUES) - 1)


def hue(share: float) -> str:
    return _RGB[_level(share)]


def _shaded(console: Console, share: float, zoom: int) -> str:
    """Both height and hue tell the share, so it reads on any background and without colour."""
    level = _level(share)
    text = (_HEIGHTS if console.is_terminal and console.unicode else _WEIGHTS)[level] * zoom
    return f"\x1b[38;5;{_HUES[level]}m{text}\x1b[0m" if console.colour else text


def _cell(console: Console, cell: Json | None, zoom: int) -> str:
    if cell is None:
        return " " * zoom
    if cell["state"] == "changed":
        return _shaded(console, cell["shade"], zoom)
    mark, style, _ = _STATES[cell["state"]]
    return console.paint(mark * zoom, style)


def _ruler(layers: list[str], zoom: int) -> str:
    """The numbers of as many layers as there is room for."""
    names = [name[len(name.rstrip("0123456789")) :] or name for name in layers]
    least = max(map(len, names)) // zoom + 1
    step, text = 5 if 2 < least < 5 else least, ""
    for column in range(0, len(names), step):
        text = text.ljust(column * zoom) + names[column]
    return text


def _grid(console: Console, grid: Json) -> None:
    layers, kinds = grid["layers"], grid["kinds"]
    if all(kind.endswith("/weight") for kind in kinds):
        kinds = [kind.removesuffix("/weight") for kind in kinds]
    margin = min(max(map(width_of, kinds)), console.width // 2)
    room = max(console.width - margin - 1, 8)
    has_figures = room >= len(layers) + _FIGURE_WIDTH or room < len(layers)
    if has_figures:
        room = max(room - _FIGURE_WIDTH, 4)
    zoom = min(max(room // len(layers), 1), 3)
    stem = f"{grid['path'].rstrip('/')}/{layers[0].rstrip('0123456789')}"
    is_one_stem = len({name.rstrip("0123456789") for name in layers}) == 1
    title = f"{stem}*" if is_one_stem else f"{grid['path']}: {', '.join(layers)}"
    lines = [console.paint(title, "bold")]
    for start in range(0, len(layers), room):
        band = grid["cells"][start : start + room]
        ruler = _ruler(layers[start : start + room], zoom)[:room].ljust(len(band) * zoom)
        heading = ruler + " most" if has_figures else ruler.rstrip()
        lines.append(" " * (margin + 1) + console.paint(heading, "dim"))
        for kind, cells in zip(kinds, zip(*band, strict=True), strict=True):
            name = kind if width_of(kind) <= margin else "..." + kind[3 - margin :]
            line = name + " " * (margin + 1 - width_of(name))
            line += "".join(_cell(console, cell, zoom) for cell in cells)
            most = max((cell["relativeNorm"] or 0 for cell in cells if cell), default=0)
            lines.append(f"{line} {number(most, 3)}" if most and has_figures else line)
    console.lines(lines)


def draw(console: Console, picture: Json) -> None:
    for grid in picture["grids"]:
        _grid(console, grid)
    others = picture["others"]
    if others and picture["grids"]:
        console.write(console.paint("outside the layers", "bold"))
    console.lines(
        f"{_cell(console, cell, 2)} {cell['path']}"
        + (f"  {number(cell['relativeNorm'], 3)}" if cell["relativeNorm"] else "")
        for cell in others[:_MOST_OTHERS]
    )
    if others[_MOST_OTHERS:]:
        console.write(f"   and {len(others) - _MOST_OTHERS:,} more, which `--sort rel` lists")
    gridded = [cell for g in picture["grids"] for row in g["cells"] for cell in row if cell]
    cells = gridded + others
    if not cells:
        console.write("no tensor differs; `diff` without --map lists what does")
    if picture["largest"]:
        scale = "".join(_shaded(console, n / len(_HUES), 1) for n in range(len(_HUES)))
        worst = max(cells, key=lambda cell: cell["relativeNorm"] or 0)
        console.write(f"rel 0 {scale} {number(picture['largest'], 3)} at {worst['path']}")
    if first := next((cell for cell in cells if cell["state"] == "nan"), None):
        console.write(console.paint(f"the first new NaN or Inf is in {first['path']}", "magenta"))
    states = {cell["state"] for cell in cells}
    if key := [
        f"{console.paint(m, style)} {name}"
        for s, (m, style, name) in _STATES.items()
        if s in states
    ]:
        console.write("   ".join(key))
