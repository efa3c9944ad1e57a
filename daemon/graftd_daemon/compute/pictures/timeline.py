"""A run as two grids of layers by checkpoints: each layer's norm, and its change."""

from typing import Any, NamedTuple

import numpy as np

from graftd_daemon.compute.pictures.canvas import INK, LETTER_HEIGHT, Canvas
from graftd_protocol import colours
from graftd_protocol.errors import UsageError

_PANEL, _GAP, _TOP, _BOTTOM, _LINE = 480, 40, 84, 84, 18
_LETTER_WIDTH, _LONGEST_LABEL = 8, 60
_MOST_LANES = 2000
_BLANK = (225, 225, 225)
_MARK = (200, 0, 0)


class Lane(NamedTuple):
    label: str
    norms: list[float | None]
    changes: list[float | None]
    not_finite: list[int]


def _pooled(grid: Any, width: int) -> Any:
    """Fit the columns to a width. Where several share a pixel, the largest shows."""
    return np.fmax.reduceat(grid, np.arange(width) * grid.shape[1] // width, axis=1)


def _panel(canvas: Canvas, left: int, ratios: Any, spoilt: Any, diverging: bool) -> None:
    """Draw ratios on a log scale, with its legend. Zero takes the lowest colour."""
    with np.errstate(all="ignore"):
        logs = np.log10(ratios)
    finite = logs[np.isfinite(logs)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if diverging:  # a norm that moves by a tenth should stay pale
        high = max(-low, high, 0.3)
        low = -high
    palette = np.array([colours.colour(n / 255, diverging) for n in range(256)], np.uint8)
    logs = _pooled(logs, _PANEL)
    along = (np.nan_to_num(logs).clip(low, high) - low) / (high - low or 1)
    image = palette[np.rint(along * 255).astype(np.uint8)]
    image[np.isnan(logs)] = _BLANK
    image[_pooled(spoilt, _PANEL) > 0] = colours.NAN
    image = image.repeat(_LINE, 0)
    image[_LINE - 1 :: _LINE] = 255
    canvas.paste(left, _TOP, image)
    top = _TOP + len(image) + 40
    canvas.paste(left, top, palette[None].repeat(12, 0))
    canvas.write(left, top + 18, f"{10**low:.2g}")
    canvas.write(left + len(palette), top + 18, f"{10 ** min(high, 308):.2g}", 1)
    if spoilt.any():
        canvas.fill(left + len(palette) + 24, top, 12, 12, colours.NAN)
        canvas.write(left + len(palette) + 42, top + 1, "NaN or Inf")


def draw(title: str, steps: list[str], lanes: list[Lane], mark: int | None) -> bytes:
    """Draw the chart. `mark` is the column of the suspect."""
    if len(lanes) > _MOST_LANES:
        raise UsageError(f"a picture holds at most {_MOST_LANES:,} rows; give a narrower PATH")
    labels = [lane.label[-_LONGEST_LABEL:] for lane in lanes]
    margin, bottom = 24 + _LETTER_WIDTH * max(map(len, labels)), _TOP + _LINE * len(lanes)
    canvas = Canvas(margin + 2 * (_PANEL + _GAP), bottom + _BOTTOM)
    canvas.write(margin, 14, title)
    for number, label in enumerate(labels):
        canvas.write(margin - 8, _TOP + number * _LINE + (_LINE - LETTER_HEIGHT) // 2, label, 1)
    norms = np.array([lane.norms for lane in lanes], float)
    changes = np.array([lane.changes for lane in lanes], float)
    spoilt = np.array([lane.not_finite for lane in lanes])
    first = norms[np.arange(len(lanes)), (norms > 0).argmax(1)][:, None]
    with np.errstate(all="ignore"):
        panels = [
            ("norm / its first norm", norms / first),
            ("change / its first norm", changes / first),
        ]
    for number, (heading, ratios) in enumerate(panels):
        left = margin + number * (_PANEL + _GAP)
        canvas.write(left, 44, heading)
        _panel(canvas, left, ratios, spoilt, diverging=not number)
        middles = [left + round((n + 0.5) * _PANEL / len(steps)) for n in range(len(steps))]
        for column in range(0, len(steps), -(-len(steps) // 6)):
            canvas.fill(middles[column], bottom, 1, 5, INK)
            canvas.write(middles[column], bottom + 10, steps[column][:12], 0.5)
        if mark is not None:
            for row in range(8):
                canvas.fill(middles[mark] - 8 + row, _TOP - 12 + row, 17 - 2 * row, 1, _MARK)
    return canvas.png()
