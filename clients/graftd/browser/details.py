"""The pane on the right: what the selected entry is, and a view of its values."""

import re
import textwrap
from collections.abc import Callable
from typing import Any, Literal, get_args

from graftd.browser.outline import Entry
from graftd.render import browse, charts
from graftd.render.charts import number
from graftd.render.console import Console
from graftd_protocol import paths, wire
from graftd_protocol.units import counted, format_size

View = Literal["histogram", "heatmap", "values"]
VIEWS: tuple[View, ...] = get_args(View)
Ask = Callable[[str, dict[str, Any]], Any]

_LARGEST_DIRECTORY = 1 << 30  # that is scanned for no more than a glance
_CELL = 9


class Page(Console):
    """A console of a given size that keeps what is written to it."""

    def __init__(self, like: Console, width: int, height: int) -> None:
        super().__init__()
        self.colour, self.unicode, self.is_terminal = like.colour, like.unicode, True
        self._size = width, height
        self.text: list[str] = []

    @property
    def width(self) -> int:
        return self._size[0]

    @property
    def height(self) -> int:
        return self._size[1]

    @property
    def room(self) -> int:
        return max(self.height - len(self.text), 1)

    def write(self, text: str) -> None:
        self.text += text.split("\n")

    def wrap(self, text: str, style: str = "") -> None:
        for line in text.split("\n"):
            pieces = textwrap.wrap(paths.printable(line), max(self.width, 8))
            self.text += [self.paint(piece, style) for piece in pieces]


def heading(page: Page, entry: Entry, remarks: list[tuple[str, str]]) -> None:
    """Write what is known without reading anything."""
    lines = [""]
    for name in re.split("(?<=/)", entry["path"]):  # a long path breaks after a slash
        if lines[-1] and len(lines[-1] + name) > page.width:
            lines.append("")
        lines[-1] += name
    page.wrap("\n".join(lines), "bold")
    if entry["kind"] == "directory":
        counts = [counted(entry.get("children", 0), "entry")]
        if entry.get("bytes"):
            counts += [counted(entry["parameters"], "parameter"), format_size(entry["bytes"])]
        page.wrap(", ".join(counts))
    else:
        cells = browse.details(entry)[: 1 if entry["kind"] == "value" else None]
        page.wrap("  ".join(filter(None, (c if isinstance(c, str) else c[0] for c in cells))))
    for text, style in remarks:
        page.wrap(text, style)


def _statistics(page: Page, found: dict[str, Any]) -> None:
    rows: list[list[str | tuple[str, str]]] = [
        [(left, "dim"), number(found[left]), (right, "dim"), number(found[right])]
        for left, right in (("min", "max"), ("mean", "std"))
    ]
    page.table(rows)
    counts = (("zeros", "zero", "dim"), ("nan", "NaN", "magenta"), ("inf", "Inf", "red"))
    if odd := [page.paint(f"{found[k]:,} {name}", style) for k, name, style in counts if found[k]]:
        page.write("  ".join(odd))


def _values(page: Page, ask: Ask, path: str, index: list[int]) -> None:
    """Write a corner of the last two axes, which starts just before `index` if there is one."""
    row, column = (max(at - 1, 0) for at in [0, 0, *index][-2:])
    columns, rows = max((page.width - len(str(row)) - 2) // (_CELL + 2), 1), max(page.room - 2, 1)
    window = {"path": path, "indices": index[:-2], "row": row, "column": column}
    found = ask("grid", window | {"rows": rows, "columns": max(columns, rows)})

    def cell(value: object) -> tuple[str, str]:
        value = wire.decode(value)
        text = number(value) if isinstance(value, float) else str(value)
        text = f"{value:.4g}" if isinstance(value, complex) else text
        return text, {"nan": "magenta", "inf": "red", "-inf": "red"}.get(text, "")

    if len(found["shape"]) < 2:  # a vector reads better down the page
        values = found["values"][0][:rows] if found["values"] else []
        page.table([[(str(column + n), "dim"), cell(v)] for n, v in enumerate(values)], [0, 1])
        return
    if found["indices"]:
        page.wrap(f"[{', '.join(map(str, found['indices']))}, :, :]", "dim")
    # Complex numbers and long integers are wider than a cell, and a wrapped row is unreadable.
    widest = max((len(cell(v)[0]) for r in found["values"] for v in r[:columns]), default=0)
    columns = min(columns, max((page.width - len(str(row + rows))) // (widest + 2), 1))
    across = range(column, min(column + columns, found["totalColumns"]))
    table = [[("", ""), *((str(n), "dim") for n in across)]]
    for n, values in enumerate(found["values"]):
        table.append([(str(row + n), "dim"), *map(cell, values[:columns])])
    page.table(table, range(columns + 1))


def body(page: Page, ask: Ask, entry: Entry, view: View, index: list[int]) -> None:
    """Write what takes reading. `index` is that of a value to show, such as the first NaN."""
    path, is_tensor = entry["path"], entry["kind"] == "tensor"
    if not entry.get("bytes"):
        if not entry["directory"] or entry.get("children", 0) <= 200:
            page.wrap(ask("cat", {"path": path})["nodes"][0]["text"][: page.width * page.height])
        return
    if not is_tensor and entry["bytes"] > _LARGEST_DIRECTORY:
        page.wrap("Too large to read at a glance; `:stats` does.", "dim")
        return
    _statistics(page, ask("stats", {"path": path})["total"])
    tabs = VIEWS if is_tensor else VIEWS[:1]
    view = view if is_tensor else "histogram"
    page.write("")
    page.write("  ".join(page.paint(f"[{v}]", "bold") if v == view else v for v in tabs))
    if view == "histogram":
        bins = min(max(page.room - 2, 3), 40)
        charts.histogram(page, ask("hist", {"path": path, "bins": bins}), False)
    elif view == "heatmap":
        picture = Page(page, page.width, page.room + 2)
        charts.heatmap(
            picture, ask("heatmap", {"path": path, "room": charts.heatmap_room(picture)})
        )
        page.text += picture.text
    else:
        _values(page, ask, path, index)
