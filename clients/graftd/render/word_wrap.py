"""Lines broken at spaces to fit a terminal. Colour codes take no room."""

import re

from graftd.render.console import width_of

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_WORD = re.compile(r"( *)((?:\[[-0-9?, ]{1,40}\]|[^ ])+)")  # a shape stays in one piece
_LABEL = re.compile(r" +\S.*?  +(?=\S)| *")  # what a list's entry has before its text
_LEAST_ROOM = 24


def shown_width(text: str) -> int:
    return width_of(_COLOUR.sub("", text))


def wrapped(line: str, width: int, indent: int | None = None) -> list[str]:
    """Break a line. A word that is wider than the terminal is left whole.

    The rest is indented as the line is, or below the text of an entry like `  -n  a dry run`.
    """
    if shown_width(line) <= width:
        return [line]
    if indent is None:
        label = _LABEL.match(_COLOUR.sub("", line))
        indent = width_of(label[0]) if label else 0
    margin = " " * (indent if indent <= width - _LEAST_ROOM else 4)
    lines: list[str] = []
    used = 0
    for gap, word in _WORD.findall(line):
        size = shown_width(word)
        if not lines:
            lines, used = [gap + word], len(gap) + size
        elif used + len(gap) + size <= width:
            lines[-1] += gap + word
            used += len(gap) + size
        else:
            start = margin if len(margin) + size <= width else ""
            lines.append(start + word)
            used = len(start) + size
    return lines
