"""The two charts, with their titles and scales."""

from math import log1p

import numpy as np

from graftd_daemon.compute.pictures.canvas import INK, LETTER_HEIGHT, Canvas
from graftd_daemon.compute.scans.cell_grid import Cells
from graftd_protocol import colours

_LEFT, _TOP, _RIGHT, _BOTTOM = 110, 56, 130, 44
_WIDTH, _HEIGHT = 800, 400
_BAR = (36, 84, 150)


def _framed(width: int, height: int, title: str, remark: str, nan: int, inf: int) -> Canvas:
    canvas = Canvas(_LEFT + max(width, _WIDTH) + _RIGHT, _TOP + height + _BOTTOM)
    canvas.fill(_LEFT - 1, _TOP, 1, height + 1, INK)
    canvas.fill(_LEFT, _TOP + height, width, 1, INK)
    canvas.write(_LEFT, 12, title)
    left = canvas.write(_LEFT, 32, remark)
    for count, name, colour in ((nan, "NaN", colours.NAN), (inf, "Inf", colours.INF)):
        if count:
            canvas.fill(left + 24, 32, LETTER_HEIGHT, LETTER_HEIGHT, colour)
            left = canvas.write(left + 40, 32, f"{count:,} {name}")
    return canvas


def histogram(
    title: str, edges: list[float], counts: list[int], nan: int, inf: int, logarithmic: bool
) -> bytes:
    step, most = max(_WIDTH // max(len(counts), 1), 1), max(counts, default=0)
    remark = f"{sum(counts):,} values" + (", log scale" if logarithmic else "")
    canvas = _framed(step * len(counts), _HEIGHT, title, remark, nan, inf)
    for number, count in enumerate(counts):
        if count:
            share = log1p(count) / log1p(most) if logarithmic else count / most
            height = max(round(share * _HEIGHT), 2)
            top = _TOP + _HEIGHT - height
            canvas.fill(_LEFT + number * step, top, step - 1 if step > 3 else step, height, _BAR)
    canvas.write(_LEFT - 6, _TOP, f"{most:,}", 1)
    canvas.write(_LEFT - 6, _TOP + _HEIGHT - LETTER_HEIGHT, "0", 1)
    for number in {len(counts) * quarter // 4 for quarter in range(5)} if counts else ():
        canvas.fill(_LEFT + number * step - 1, _TOP + _HEIGHT, 1, 6, INK)
        canvas.write(_LEFT + number * step, _TOP + _HEIGHT + 12, f"{edges[number]:.5g}", 0.5)
    return canvas.png()


def heatmap(
    title: str,
    remark: str,
    size: tuple[int, int],
    cells: Cells,
    scale: tuple[float, float],
) -> bytes:
    """Draw the cells of a scan as a heatmap, for a matrix of `size` elements."""
    (values, nan, inf, _), (low, high) = cells, scale
    palette = np.array([colours.colour(n / 255, low < 0 < high) for n in range(256)], np.uint8)
    span = high / 2 - low / 2
    along = (np.nan_to_num(values) / 2 - low / 2) / span if span else np.full(values.shape, 0.5)
    image = palette[np.rint(along.clip(0, 1) * 255).astype(np.uint8)]
    zoom = max(min(_WIDTH // max(values.shape), 64), 1)
    tall, wide = (max(zoom, -(-120 // side)) for side in values.shape)
    image = image.repeat(tall, 0).repeat(wide, 1)
    for counts, colour in ((inf, colours.INF), (nan, colours.NAN)):
        marked = (counts > 0).repeat(tall, 0).repeat(wide, 1)
        for _ in range(3 if min(tall, wide) < 4 else 0):  # one pixel would be overlooked
            padded = np.pad(marked, 1)
            marked = (
                marked | padded[2:, 1:-1] | padded[:-2, 1:-1] | padded[1:-1, 2:] | padded[1:-1, :-2]
            )
        image[marked] = colour
    height, width = image.shape[:2]
    canvas = _framed(width, height, title, remark, int(nan.sum()), int(inf.sum()))
    canvas.paste(_LEFT, _TOP, image)
    bottom, bar = _TOP + height - LETTER_HEIGHT, _LEFT + width + 14
    canvas.write(_LEFT - 6, _TOP, "0", 1)
    canvas.write(_LEFT - 6, bottom, str(size[0] - 1), 1)
    canvas.write(_LEFT, _TOP + height + 10, "0")
    canvas.write(_LEFT + width, _TOP + height + 10, str(size[1] - 1), 1)
    shades = palette[np.linspace(255, 0, height).astype(np.uint8)]
    canvas.paste(bar, _TOP, shades[:, None].repeat(14, 1))
    for top, value in ((_TOP, high), ((_TOP + bottom) // 2, low / 2 + high / 2), (bottom, low)):
        canvas.write(bar + 20, top, f"{value:.4g}")
    return canvas.png()
