"""The tree's rows as text: a size or a change, its bar, and the name."""

from math import inf

from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.utils import get_cwidth

from graftd.browser.changes import Changes, figure
from graftd.browser.outline import Entry, Outline, weight_path
from graftd.render import change_map, charts
from graftd.render.console import Console
from graftd_protocol import paths
from graftd_protocol.units import format_size

_FIGURE, _BAR = 8, 6


def fitted(text: str, width: int) -> str:
    """Pad or cut text to a width. A name loses its middle, since both of its ends tell it apart."""
    if get_cwidth(text) > width:
        kept = max(width - 2, 0)
        while get_cwidth(cut := text[: kept // 2] + ".." + text[::-1][: kept // 2][::-1]) > width:
            if not kept:
                break
            kept -= 1
        text = cut
    return text + " " * (width - get_cwidth(text))


def _name(entry: Entry, width: int) -> str:
    """A name, and as much of its value as fits. A number is rounded: cut, it reads as another."""
    name, value = str(entry["name"] or "/"), entry.get("preview")
    if value is None:
        return name
    room = width - get_cwidth(f"{name} = ")
    if get_cwidth(value) > room:
        try:
            value = f"~{float(value):.3g}"
        except ValueError:
            value = value[: max(room - 3, 0)] + "..."
    return f"{name} = {value}" if len(value) <= room else name


def _gauge(entry: Entry, changes: Changes | None, whole: int) -> tuple[str, float, str]:
    """The figure, the share of its bar, and its colour."""
    if changes is None:
        nbytes = entry.get("bytes", 0)
        return format_size(nbytes) if nbytes else "", min(nbytes / (whole or 1), 1), "ansicyan"
    if (size := changes.sizes.get(weight_path(entry))) is None:
        return "", 0, ""
    text = figure(changes.largest[weight_path(entry)][0])
    if not size or size == inf:
        return text, 1 if size else 0, "ansimagenta"
    return text, size / changes.peak, change_map.hue(size / changes.peak)


def draw(
    console: Console,
    outline: Outline,
    shown: range,
    width: int,
    changes: Changes | None,
    damaged: set[str],
) -> StyleAndTextTuples:
    """Draw some rows. A bar shows a size beside the largest on the screen."""
    signs = "▸▾" if console.unicode else "+-"
    top, rows = len(paths.parse(outline.top)), outline.rows[shown.start : shown.stop]
    whole = max((entry.get("bytes", 0) for entry in rows), default=0)
    pieces: StyleAndTextTuples = []
    for number, entry in zip(shown, rows, strict=False):
        amount, share, colour = _gauge(entry, changes, whole)
        path, depth = entry["path"], len(paths.parse(entry["path"])) - top - 1
        sign = signs[path in outline.opened] if entry["directory"] else " "
        flag = "*" if entry.get("changed") else " "
        flag = "!" if weight_path(entry) in damaged else flag
        flag = ">" if path in outline.marks else flag
        style = "ansiblue bold" if entry["directory"] else ""
        style = "ansibrightblack" if changes and not amount else style
        style = {"!": "ansired bold", ">": "ansimagenta bold"}.get(flag, style)
        room = width - _FIGURE - _BAR - 3
        label = f"{' ' * min(depth, room // 3)}{sign} "
        line = [
            (style, flag),
            ("", amount.rjust(_FIGURE) + " "),
            (colour, charts.bar(console, share, _BAR).ljust(_BAR) + " "),
            (style, label + fitted(_name(entry, room - len(label)), room - len(label))),
        ]
        if number == outline.cursor:
            line = [("reverse" if n != 2 else style, text) for n, (style, text) in enumerate(line)]
        pieces += [*line, ("", "\n")]
    return pieces
