"""The map of a `diff`: each stack of layers as a grid of layers by kinds of tensor."""

import re
from collections.abc import Iterable
from math import inf
from typing import Literal

from graftd_daemon.commands.framework.declare import Record
from graftd_daemon.core import progress, tree
from graftd_protocol import paths

State = Literal["same", "changed", "nan", "added", "removed", "renamed", "unmeasured"]

_NUMBERED = re.compile(r"[0-9]\Z")
_EXPERT = re.compile(r"(experts?[/_])[0-9]+(?=/)")
_MOST_CELLS = 1 << 20


class MapCell(Record, kw_only=True):
    """One tensor. `nan` means a new NaN or Inf, and `unmeasured` a change with no relative size.

    `shade` is `relativeNorm` as a share of the map's largest.
    """

    path: str
    state: State
    relative_norm: float | None = None
    shade: float | None = None


class MapGrid(Record, kw_only=True):
    """The layers below `path`. `cells[layer][kind]` is null where a layer has no such tensor.

    A layer's experts are one kind, and their cell is that of the most changed.
    """

    path: str
    layers: list[str]
    kinds: list[str]
    cells: list[list[MapCell | None]]


class ChangeMap(Record, kw_only=True):
    """The stacks in which something changed. `others` are changed tensors outside any stack."""

    grids: list[MapGrid]
    others: list[MapCell]
    largest: float


def _severity(cell: MapCell) -> tuple[bool, float]:
    return cell.state == "nan", inf if cell.relative_norm is None else cell.relative_norm


def _place(path: str) -> tuple[str, str, str] | None:
    """A tensor's stack, layer and kind. A layer is named by a number, or else ends in one."""
    names = paths.split(path)
    directories = list(enumerate(names[:-1]))
    depths = [depth for depth, name in directories if name.isdecimal()]
    depths = depths or [depth for depth, name in directories if _NUMBERED.search(name)]
    if not depths:
        return None
    depth = depths[0]
    kind = _EXPERT.sub(r"\1*", "/".join(names[depth + 1 :]))
    return "/".join(names[:depth]) or "/", names[depth], kind


def change_map(cells: Iterable[MapCell]) -> ChangeMap:
    stacks: dict[str, dict[tuple[str, str], MapCell]] = {}
    others, cells = [], list(cells)
    largest = max((cell.relative_norm or 0.0 for cell in cells), default=0.0)
    for cell in cells:
        if cell.relative_norm is not None:
            cell.shade = cell.relative_norm / largest if largest else 0.0
        if place := _place(cell.path):
            stack = stacks.setdefault(place[0], {})
            stack[place[1:]] = max(stack.get(place[1:], cell), cell, key=_severity)
        elif cell.state != "same":
            others.append(cell)
    grids = []
    for path in sorted(stacks, key=tree.natural):
        progress.current().advance()
        stack = stacks[path]
        changed = [cell for cell in stack.values() if cell.state != "same"]
        layers, kinds = (sorted(set(names), key=tree.natural) for names in zip(*stack, strict=True))
        if len(layers) == 1 or len(layers) * len(kinds) > _MOST_CELLS:
            others += changed
        elif changed:
            rows = [[stack.get((layer, kind)) for kind in kinds] for layer in layers]
            grids.append(MapGrid(path=path, layers=layers, kinds=kinds, cells=rows))
    others.sort(key=_severity, reverse=True)
    return ChangeMap(grids=grids, others=others, largest=largest)
