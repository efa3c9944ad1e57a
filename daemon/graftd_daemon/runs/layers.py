"""Tensors' figures added up by layer, with a column for each checkpoint."""

import sys
from dataclasses import dataclass

from graftd_daemon.compute.scans.drift import length
from graftd_daemon.runs.figures import Figure
from graftd_protocol import paths

_MOST_DIGITS = 7  # the scan's sums are of float32


@dataclass
class Layer:
    path: str
    norms: list[float | None]
    changes: list[float | None]
    not_finite: list[int]


def _tail_length(key: str) -> int:
    """How many names of a tensor's path lie below its layer: a numbered one, or its module."""
    names = paths.split(key)[1:]
    numbered = (n for n, name in enumerate(names[:-1], 1) if name.isdigit())
    return len(names) - next(numbered, max(len(names) - 1, 1))


def _above(path: str, levels: int) -> str:
    return "/".join(paths.split(path)[:-levels]) or "/" if levels else path


def _rounded(value: float) -> float:
    return min(float(f"{value:.{_MOST_DIGITS}g}"), sys.float_info.max)


class Layers:
    """If the first checkpoint has only one layer, each tensor is a row."""

    def __init__(self, columns: int, by_tensor: bool) -> None:
        self.rows: dict[str, Layer] = {}
        self._columns, self._by_tensor = columns, by_tensor
        self._homes: dict[str, tuple[str, str]] = {}  # a layer's key and path, by a tensor's key

    def _home(self, figure: Figure) -> tuple[str, str]:
        if figure.key not in self._homes:
            levels = 0 if self._by_tensor else _tail_length(figure.key)
            self._homes[figure.key] = _above(figure.key, levels), _above(figure.path, levels)
        return self._homes[figure.key]

    def add(self, column: int, figures: list[Figure]) -> None:
        if not self.rows and len(set(map(self._home, figures))) == 1:
            self._by_tensor, self._homes = True, {}
        groups: dict[str, list[Figure]] = {}
        for figure in figures:
            groups.setdefault(self._home(figure)[0], []).append(figure)
        for key, members in groups.items():
            if key not in self.rows:
                blank: list[float | None] = [None] * self._columns
                path = self._home(members[0])[1]
                self.rows[key] = Layer(path, blank, blank.copy(), [0] * self._columns)
            row, drifts = self.rows[key], [figure.drift for figure in members]
            row.norms[column] = _rounded(length(*(drift.norm for drift in drifts)))
            row.not_finite[column] = sum(drift.nan + drift.inf for drift in drifts)
            if distances := [drift.distance for drift in drifts if drift.distance is not None]:
                row.changes[column] = _rounded(length(*distances))
