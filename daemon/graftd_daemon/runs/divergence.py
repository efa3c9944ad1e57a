"""Where a run first went wrong: a NaN, an Inf, or a tensor that jumped.

A jump must be both large and sudden. Large is measured against the tensor's own size, or against
the model's typical weight if that is more, so that one that starts at zero may grow. Sudden is
measured against the most that the tensor has moved before, so that a warm-up is not sudden.
"""

import re
from dataclasses import dataclass
from math import inf, sqrt
from statistics import median_high, median_low
from typing import Literal, NamedTuple

from graftd_daemon.runs.figures import Figure
from graftd_protocol.units import counted

# They follow the data, not the gradient, and may rightly go anywhere.
_STATISTIC = re.compile(r"running_|moving_|batch_stats|amax|(min|max)_val|(^|/)(mean|var)$")

# A jump's least share of the tensor's size, and least multiple of its earlier changes.
_LARGE, _SUDDEN = 0.25, 10
# When most tensors speed up together the rate has risen, as it does at the end of a warm-up. Only
# matrices count then, and they must move further: most of all in a run's first checkpoints.
_TOGETHER, _LARGE_TOGETHER, _LARGE_EARLY, _ENOUGH_CHANGES = 3, 1, 5, 3
# A blow-up that builds over several checkpoints is not sudden at any of them.
_RUNAWAY, _ACCELERATING = 3, 2
# With no earlier change, a matrix is held against the other tensors. Anything else must explode.
_LARGE_AT_FIRST, _EXPLODED = 3, 50


class Event(NamedTuple):
    kind: Literal["nan", "inf", "jump"]
    path: str
    message: str


@dataclass
class _Past:
    """A tensor so far. Sizes and changes are root mean squares, so that tensors compare."""

    size: float = 0.0
    changes: int = 0
    most: float = 0.0
    most_per_step: float = 0.0

    def expected(self, steps: int | None) -> float:
        return max(self.most, self.most_per_step * (steps or 0))

    def record(self, size: float, change: float | None, steps: int | None) -> None:
        self.size = size
        if change:
            self.changes, self.most = self.changes + 1, max(self.most, change)
            if steps:
                self.most_per_step = max(self.most_per_step, change / steps)


def not_finite(figures: list[Figure]) -> Event | None:
    """The first tensor that holds NaN or Inf."""
    spoilt = [figure for figure in figures if figure.drift.nan or figure.drift.inf]
    if not spoilt:
        return None
    first = spoilt[0]
    nan, inf = first.drift.nan, first.drift.inf
    message = f"{nan or inf:,} {'NaN' if nan else 'Inf'} among {counted(first.size, 'value')}"
    if spoilt[1:]:
        message += f", and some in {counted(len(spoilt) - 1, 'more tensor')}"
    return Event("nan" if nan else "inf", first.path, message)


class Jumps:
    """Is shown each checkpoint in turn, and names the tensor that jumped most in it, if any did."""

    def __init__(self) -> None:
        self._pasts: dict[str, _Past] = {}
        self._typical = 0.0  # weight, in the checkpoint before

    def _jumped(self, changes: dict[Figure, float], steps: int | None) -> list[Figure]:
        ratios = {
            figure: change / past.expected(steps)
            for figure, change in changes.items()
            if (past := self._pasts[figure.key]).changes
        }
        is_together = len(ratios) > 1 and median_low(ratios.values()) > _TOGETHER
        usual = median_low(changes.values()) if changes else 0.0

        def is_jump(figure: Figure) -> bool:
            past, change = self._pasts[figure.key], changes[figure]
            share = change / (max(past.size, self._typical) or inf)
            is_weight = (
                figure.is_matrix and past.size > self._typical / 4
            )  # not one that began at 0
            if figure not in ratios:
                stands_out = is_weight and share > _LARGE_AT_FIRST and change > _SUDDEN * usual
                return stands_out or share > _EXPLODED
            ratio, is_early = ratios[figure], past.changes < _ENOUGH_CHANGES
            if is_weight and not is_early and share > _RUNAWAY and ratio > _ACCELERATING:
                return True
            least = _LARGE
            if is_together:
                least = _LARGE_EARLY if is_early else _LARGE_TOGETHER
            return ratio > _SUDDEN and share > (
                _EXPLODED if is_together and not is_weight else least
            )

        return list(filter(is_jump, changes))

    def look(self, figures: list[Figure], steps: int | None) -> Event | None:
        """`steps` is how many lie between this checkpoint and the one before, if that is known."""
        figures = [f for f in figures if f.size > 1 and not _STATISTIC.search(f.key)]
        changes = {
            figure: figure.drift.distance / sqrt(figure.size)
            for figure in figures
            if figure.drift.distance is not None and figure.key in self._pasts
        }
        jumped = self._jumped(changes, steps)
        event = self._describe(jumped, changes) if jumped else None
        for figure in figures:
            past = self._pasts.setdefault(figure.key, _Past())
            past.record(figure.drift.norm / sqrt(figure.size), changes.get(figure), steps)
        weights = [figure for figure in figures if figure.is_matrix] or figures
        self._typical = median_high([self._pasts[figure.key].size for figure in weights] or [0.0])
        return event

    def _describe(self, jumped: list[Figure], changes: dict[Figure, float]) -> Event:
        worst = max(jumped, key=lambda f: changes[f] / max(self._pasts[f.key].size, self._typical))
        past, root = self._pasts[worst.key], sqrt(worst.size)
        message = f"its norm went from {past.size * root:.3g} to {worst.drift.norm:.3g}"
        if past.most:
            message += (
                f", and it moved {changes[worst] / past.most:,.0f} times as far as ever before"
            )
        if jumped[1:]:
            message += f"; {counted(len(jumped) - 1, 'more tensor')} jumped"
        return Event("jump", worst.path, message)
