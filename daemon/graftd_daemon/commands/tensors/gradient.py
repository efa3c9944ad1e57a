"""`Gradient`: a setting of a merge that may vary from the first layer to the last."""

from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy, layer_stacks
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_LARGEST = 1e15  # so that products and sums of settings stay far inside float32

Setting = float | str  # a number, or several with colons between them


class Gradient:
    """Values that are spread evenly over a stack of layers, with straight lines between them."""

    def __init__(self, flag: str, given: Setting | list[Setting]) -> None:
        words = [
            word
            for part in (given if isinstance(given, list) else [given])
            for word in str(part).split(":")
        ]
        try:
            self.values = [float(word) for word in words]
        except ValueError:
            self.values = []
        if not self.values or not all(abs(value) <= _LARGEST for value in self.values):
            raise UsageError(
                f"{flag} takes a finite number up to {_LARGEST:g}, or several such as 0:0.5:1 to "
                f"vary by layer, not {':'.join(words)[:100]!r}"
            )

    def at(self, depth: float) -> float:
        place = depth * (len(self.values) - 1)
        low, high, *_ = *self.values[int(place) :], self.values[-1]
        return low + (high - low) * (place % 1)


def depths(root: Node, places: list[Path]) -> dict[Path, float]:
    """How deep each tensor that is in a layer lies: from 0 in a stack's first to 1 in its last."""
    found: dict[Path, float] = {}
    stacks: dict[Path, dict[int, int]] = {}
    for path in places:
        ends = (n for n in range(1, len(path)) if path[n - 1] in anatomy.STACKS)
        if end := next((n for n in ends if is_number(path[n])), None):
            if path[:end] not in stacks:
                numbers = layer_stacks.layers(root, path[:end])
                stacks[path[:end]] = {number: rank for rank, number in enumerate(numbers)}
            ranks = stacks[path[:end]]
            found[path] = ranks[int(path[end])] / (len(ranks) - 1) if len(ranks) > 1 else 1
    return found
