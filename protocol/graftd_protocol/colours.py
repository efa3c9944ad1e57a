"""The colours of a heatmap, which are the same in a terminal and in a saved picture."""

Colour = tuple[int, int, int]

# Neither scale comes near these two.
NAN: Colour = (255, 0, 255)
INF: Colour = (0, 255, 0)

_SEQUENTIAL = ((10, 14, 48), (36, 84, 150), (120, 150, 170), (232, 196, 110), (255, 250, 214))
_DIVERGING = ((24, 72, 160), (120, 168, 216), (244, 244, 240), (232, 144, 104), (168, 24, 32))


def scale(low: float, high: float) -> tuple[float, float]:
    """The values at the two ends of the colour scale. With both signs, zero is in the middle."""
    peak = max(-low, high)
    return (-peak, peak) if low < 0 < high else (low, high)


def position(value: float, low: float, high: float) -> float:
    """A value's place from 0 at `low` to 1 at `high`. Halving avoids float64 overflow."""
    span = high / 2 - low / 2
    return min(max((value / 2 - low / 2) / span, 0.0), 1.0) if span else 0.5


def colour(fraction: float, diverging: bool) -> Colour:
    stops = _DIVERGING if diverging else _SEQUENTIAL
    along = fraction * (len(stops) - 1)
    index = min(int(along), len(stops) - 2)
    red, green, blue = (
        round(near + (far - near) * (along - index))
        for near, far in zip(stops[index], stops[index + 1], strict=True)
    )
    return red, green, blue
