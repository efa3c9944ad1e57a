"""The terminal: colour, tables, notes and the progress bar. In a pipe, all of it is plain text."""

from __future__ import annotations

import os
import sys
import time

from graftd_protocol.paths import printable
from graftd_protocol.urls import without_credentials

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import TextIO

    from graftd.render.progress import Bar
    from graftd.transport.connection import Json

    Cell = str | tuple[str, str]  # text, or text and its style

_STYLES = {
    "bold": "1",
    "dim": "2",
    "red": "31",
    "green": "32",
    "yellow": "33",
    "blue": "1;34",
    "magenta": "35",
    "cyan": "36",
}
# The daemon's first report comes after 0.3 s, so the bar appears on work that passes a second.
_BAR_DELAY_SECONDS = 0.6
_LEAST_ROOM = 36  # with less than this left for a row's last cell, it goes on the next line
_BELOW = " " * 5
_LONG_CELL = 56


def _has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    import unicodedata

    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(unicodedata.combining(character) > 0 for character in text)


def _styled(rows: Sequence[Sequence[Cell]]) -> list[list[tuple[str, str]]]:
    return [[cell if isinstance(cell, tuple) else (cell, "") for cell in row] for row in rows]


def _column_widths(rows: list[list[tuple[str, str]]]) -> list[int]:
    """The width of each column. A cell that is far longer than is usual there runs on."""
    columns: list[list[int]] = [[] for _ in range(max(map(len, rows), default=0))]
    for row in rows:
        # So does the last cell of a short row, which is a long value.
        for column, (text, _) in enumerate(row if len(row) == len(columns) else row[:-1]):
            if text:
                columns[column].append(width_of(text))
    widths = []
    for sizes in map(sorted, columns):
        most = max(_LONG_CELL, sizes[(len(sizes) - 1) // 2] * 3 // 2) if sizes else 0
        widths.append(max((size for size in sizes if size <= most), default=0))
    return widths


class Verbatim(str):
    """Text that is never wrapped, because it is data or is laid out already."""


class Console:
    def __init__(self) -> None:
        self.is_terminal = sys.stdout.isatty()
        self.colour = _has_colour(sys.stdout)
        self.unicode = (sys.stdout.encoding or "").lower().startswith("utf")
        self._bar: Bar | None = None
        self._work_began = 0.0

    @property
    def width(self) -> int:
        try:
            return int(os.environ.get("COLUMNS") or os.get_terminal_size().columns) or 80
        except (OSError, ValueError):
            return 80

    @property
    def height(self) -> int:
        try:
            return os.get_terminal_size().lines or 24
        except OSError:
            return 40

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.colour and style and text else text

    def disk_path(self, path: str) -> str:
        """Shorten a path on disk to a relative one, if it is below the current folder."""
        try:
            here = os.getcwd().rstrip("/") + "/"
        except OSError:
            here = "\0"
        return printable(path.removeprefix(here) if here != "/" else path)

    def _wrapped(self, text: str, indent: int | None = None) -> str:
        width, lines = self.width, text.split("\n")
        if all(len(line) <= width and line.isascii() for line in lines):
            return text
        from graftd.render.word_wrap import wrapped

        return "\n".join(part for line in lines for part in wrapped(line, width, indent))

    def write(self, text: str) -> None:
        """Print text, which on a terminal wraps at words."""
        wraps = self.is_terminal and not isinstance(text, Verbatim)
        sys.stdout.write((self._wrapped(text) if wraps else text) + "\n")
        sys.stdout.flush()

    def lines(self, lines: Iterable[str], wraps: bool = True) -> None:
        if lines := list(lines):
            text = "\n".join(lines)
            self.write(text if wraps else Verbatim(text))

    def fits(self, rows: Sequence[Sequence[Cell]]) -> bool:
        widths = _column_widths(_styled(rows))
        return not self.is_terminal or sum(w + 2 for w in widths if w) - 2 <= self.width

    def table(
        self, rows: Sequence[Sequence[Cell]], right: Sequence[int] = (), spare: Sequence[int] = ()
    ) -> None:
        """Print aligned columns, with those in `right` flush right. Omit empty columns.

        A narrow terminal loses the `spare` columns, in that order. Then a row's last cell wraps.
        """
        cells = _styled(rows)
        for column in spare:
            if self.fits(cells):
                break
            for row in cells:
                row[column : column + 1] = [("", "")]
        widths, lines, room = _column_widths(cells), [], self.width
        for row in cells:
            line, head, last, used, start, end = "", "", "", 0, 0, 0
            for column, (text, style) in enumerate(row):
                size = width_of(text)
                gap, painted = " " * (widths[column] - size), self.paint(text, style)
                if text:
                    last = gap + painted if column in right else painted
                    start, head, end = (
                        used,
                        line,
                        used + size + (len(gap) if column in right else 0),
                    )
                if widths[column] or text:
                    line += (gap + painted if column in right else painted + gap) + "  "
                    used += len(gap) + size + 2
            if not (self.is_terminal and end > room):
                lines.append(line.rstrip())
            elif room - start >= _LEAST_ROOM:
                lines.append(self._wrapped(head + last, start))
            else:
                lines += [
                    self._wrapped(head.rstrip()),
                    self._wrapped(_BELOW + last.lstrip(), len(_BELOW)),
                ]
        self.lines(lines, wraps=False)

    def _aside(self, label: str, style: str, text: str) -> None:
        self.end_progress()
        label = f"\x1b[{_STYLES[style]}m{label}\x1b[0m" if _has_colour(sys.stderr) else label
        safe = "\n".join(map(printable, text.split("\n")))
        line = f"{label} {safe}"
        print(self._wrapped(line) if sys.stderr.isatty() else line, file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        self._aside("note:", "yellow", text)

    def error(self, text: str) -> None:
        self._aside("error:", "red", without_credentials(text))

    def progress(self, report: Json) -> None:
        if report["kind"] == "begin":
            self._work_began = time.monotonic()
        elif report["kind"] == "end":
            self.end_progress()
        elif time.monotonic() - self._work_began >= _BAR_DELAY_SECONDS:
            from graftd.render.progress import Bar

            self._bar = self._bar or Bar()
            self._bar.update(printable(report["title"]), report.get("done"), report.get("total"))

    def end_progress(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()
