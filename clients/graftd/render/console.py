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


def _has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    import unicodedata

    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(unicodedata.combining(character) > 0 for character in text)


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

    def write(self, text: str) -> None:
        sys.stdout.write(text + "\n")
        sys.stdout.flush()

    def lines(self, lines: Iterable[str]) -> None:
        if lines := list(lines):
            self.write("\n".join(lines))

    def table(self, rows: Sequence[Sequence[Cell]], right: Sequence[int] = ()) -> None:
        """Print aligned columns, with those in `right` flush right. Omit empty columns."""
        cells = [[cell if isinstance(cell, tuple) else (cell, "") for cell in row] for row in rows]
        widths = [0] * max(map(len, cells), default=0)
        for row in cells:
            # A row's last cell may run on, so that a long value does not push the columns apart.
            for column, (text, _) in enumerate(row):
                if column < len(row) - 1 or len(row) == len(widths):
                    widths[column] = max(widths[column], width_of(text))
        lines = []
        for row in cells:
            parts = []
            for column, (text, style) in enumerate(row):
                gap, painted = " " * (widths[column] - width_of(text)), self.paint(text, style)
                if widths[column] or text:
                    parts.append(gap + painted if column in right else painted + gap)
            lines.append("  ".join(parts).rstrip())
        self.lines(lines)

    def _aside(self, label: str, style: str, text: str) -> None:
        self.end_progress()
        label = f"\x1b[{_STYLES[style]}m{label}\x1b[0m" if _has_colour(sys.stderr) else label
        safe = "\n".join(map(printable, text.split("\n")))
        print(label, safe, file=sys.stderr, flush=True)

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
