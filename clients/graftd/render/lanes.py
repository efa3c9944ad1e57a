"""A graph drawn as `git log --graph` draws history: a row for each node, a lane for each value."""

from __future__ import annotations

_ASCII = str.maketrans("○●│─├┤╰╯┴┼", "o*|-++''++")


def _row(lanes: list[int | None], joined: set[int], ending: set[int], own: int) -> str:
    first, last = min(joined | {own}), max(joined | {own})
    cells = []
    for column, lane in enumerate(lanes):
        side = 0 if column == first else 1 if column == last else 2
        if column == own:
            mark = "●" if joined else "○"
        elif column in joined:
            mark = ("╰╯┴" if column in ending else "├┤┼")[side]
        else:
            mark = "│" if lane is not None else "─" if first < column < last else " "
        cells.append(mark + ("─" if first <= column < last else " "))
    return "".join(cells).rstrip()


def draw(sources: dict[int, list[int]], unicode: bool) -> list[str]:
    """Draw a row for each node. `sources` maps the nodes, in order, to those that feed them."""
    last_reader = {source: node for node, feeding in sources.items() for source in feeding}
    lanes: list[int | None] = []
    rows = []
    for node, feeding in sources.items():
        joined = {column for column, lane in enumerate(lanes) if lane in feeding}
        ending = {column for column in joined if last_reader[lanes[column] or 0] == node}
        if not ending and None not in lanes:
            lanes.append(None)
        own = min(ending) if ending else lanes.index(None)
        rows.append(_row(lanes, joined, ending, own))
        lanes = [None if column in ending else lane for column, lane in enumerate(lanes)]
        lanes[own] = node if node in last_reader else None
    return rows if unicode else [row.translate(_ASCII) for row in rows]
