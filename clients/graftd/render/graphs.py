"""Graphs, their nodes, and what running them gives."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.connection import Json
    from graftd.render.console import Console


def show_node(console: Console, params: Json, result: Json) -> None:
    for line in result["text"].split("\n"):
        title, gap, rest = line.partition(" ")
        console.write(console.paint(title, "dim") + gap + rest)
