"""Consoles that collect what the terminal's renderers print: as text, or as HTML."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, TypeVar

from graftd.render.console import _STYLES, Console, Verbatim

if TYPE_CHECKING:
    from graftd.render.console import Cell

Item = TypeVar("Item")

# A notebook keeps its outputs, and a model may have 100,000 tensors.
MOST_ROWS = 400
_LAST_ROWS = 5  # totals come last
_PAINTED = re.compile("\x1b\\[([0-9;]+)m(.*?)\x1b\\[0m", re.DOTALL)
_CLASSES = {code: style for style, code in _STYLES.items()}
_BLOCKS = "▏▎▍▌▋▊▉█"

# Colours are mixed with the text's own, so they suit any theme without asking which it is.
_HUES = {
    "red": "#f03030",
    "green": "#20a040",
    "yellow": "#d08800",
    "blue": "#3080f0",
    "magenta": "#d838d8",
    "cyan": "#10a0b0",
}
_RULES = (
    "{font:13px/1.55 var(--jp-code-font-family,ui-monospace,monospace);max-height:44em;"
    "overflow:auto;font-variant-numeric:tabular-nums}",
    "table{border-collapse:collapse;table-layout:auto;margin:2px 0;border:0;font:inherit;"
    "color:inherit}",
    "table tbody tr,& table tbody tr:nth-child(n){background:none}",
    "table tbody tr:hover{background:#8882}",
    "table td,& table th{padding:0 1.2em 0 0;border:0;text-align:left;vertical-align:top;"
    "white-space:pre;max-width:none;font-weight:normal}",
    "table td:last-child{white-space:pre-wrap}",
    "table .g-right,& table td.g-right:last-child{text-align:right;white-space:pre}",
    ".g-line{white-space:pre-wrap;overflow-wrap:anywhere}",
    ".g-dim{opacity:.68}",
    ".g-bold{font-weight:bold}",
    ".g-bar{display:inline-block;height:.8em;min-width:1px;background:#2f9fb5}",
    ".g-ring{position:absolute;width:15px;height:15px;margin:-10px;border:3px solid;"
    "border-radius:50%;box-sizing:content-box}",
    "summary{cursor:pointer;display:list-item;white-space:pre}",
    ".g-below{margin-left:.35em;padding-left:1em;border-left:1px solid #8886}",
    ".g-leaf{padding-left:1.1em;white-space:pre}",
    "table.g-map td{padding:0;min-width:1em;text-align:center;line-height:1.5}",
    "table.g-map td[title]{box-shadow:inset 0 0 0 .5px #8886}",
    "table.g-map th{padding:0 .6em}",
    *(
        f".g-{name}{{color:color-mix(in srgb,{hue} 72%,currentColor)}}"
        for name, hue in _HUES.items()
    ),
)
_SHEET = "".join(f"& {rule}" for rule in _RULES).replace("&", "div.graftd")


def _abridged(items: Sequence[Item]) -> tuple[Sequence[Item], str, Sequence[Item]]:
    """The first items, a line that counts those left out, and the last."""
    if len(items) <= MOST_ROWS:
        return items, "", []
    gap = f"... {len(items) - MOST_ROWS:,} more lines; the dict has everything"
    return items[: MOST_ROWS - _LAST_ROWS], gap, items[-_LAST_ROWS:]


class Transcript(Console):
    """Plain text, laid out as for a terminal."""

    def __init__(self, width: int | None = None) -> None:
        super().__init__()
        self.is_terminal, self.colour, self.unicode = True, False, True
        self.parts: list[str] = []
        self._width = width

    @property
    def width(self) -> int:
        return self._width or max(super().width, 100)

    def write(self, text: str) -> None:
        first, gap, last = _abridged(text.split("\n"))
        kept = "\n".join([*first, gap, *last] if gap else first)
        self.parts.append(kept if isinstance(text, Verbatim) else self._wrapped(kept))

    def note(self, text: str) -> None:
        self.write(f"{self.paint('note:', 'yellow')} {text}")


def marked_up(text: str) -> str:
    """Painted text as HTML. Every name from a file passes through here or through `escape`."""
    return _PAINTED.sub(
        lambda match: f'<span class="g-{_CLASSES.get(match[1], "")}">{match[2]}</span>',
        # MathJax would typeset what lies between two dollars in one run of text.
        escape(text).replace("$", "<span>$</span>"),
    )


class Page(Transcript):
    """HTML. It has no scripts, and fetches nothing."""

    def __init__(self) -> None:
        super().__init__(width=1 << 30)  # the browser wraps
        self.colour = True

    def write(self, text: str) -> None:
        super().write(Verbatim(text))
        self.parts[-1] = f'<div class="g-line">{marked_up(self.parts[-1])}</div>'

    def cell(self, cell: Cell) -> str:
        text, style = cell if isinstance(cell, tuple) else (cell, "")
        if text and style == "cyan" and not text.strip(_BLOCKS):
            eighths = sum(_BLOCKS.index(block) + 1 for block in text)
            return f'<span class="g-bar" style="width:{eighths / 8}ch"></span>'
        return marked_up(self.paint(text, style))

    def table(
        self, rows: Sequence[Sequence[Cell]], right: Sequence[int] = (), spare: Sequence[int] = ()
    ) -> None:
        first, gap, last = _abridged(rows)
        shown = [list(map(self.cell, row)) for row in (*first, *last)]
        used = sorted({column for row in shown for column, text in enumerate(row) if text})
        lines = []
        for row in shown:
            own, cells = [column for column in used if column < len(row)], []
            for column in own:
                span = len(used) - len(own) + 1 if column == own[-1] else 1
                side = ' class="g-right"' if column in right and span == 1 else ""
                cells.append(
                    f"<td{side}{f' colspan={span}' if span > 1 else ''}>{row[column]}</td>"
                )
            lines.append("".join(cells))
        if gap:
            lines.insert(len(first), f'<td class="g-dim" colspan={len(used)}>{gap}</td>')
        if lines:
            self.parts.append(f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>")

    def html(self) -> str:
        classes = "graftd tex2jax_ignore mathjax_ignore"
        return f'<style>{_SHEET}</style><div class="{classes}">{"".join(self.parts)}</div>'
