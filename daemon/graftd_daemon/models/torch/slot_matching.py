"""Match an optimizer's numbered slots to parameters, by their order and their shapes.

Each group must be a subsequence of the parameters. Matching from the left and from the right gives
the first and the last parameter that a slot could be.
"""

import re
from bisect import bisect_left, bisect_right
from typing import Literal, NamedTuple

from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape
from graftd_daemon.core.tree.node import Node
from graftd_protocol.paths import Path

Weights = dict[Path, AnyTensor]
Shapes = dict[Path, Shape]
SlotKey = int | str

_BUFFER = re.compile(
    r"running_(mean|var)|num_batches_tracked|inv_freq|masked_bias|position_ids|weight_(mask|u)"
)
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa)(?![a-z]).*/.*/")
_TRAINABLE = dtypes.FLOATS | dtypes.COMPLEX_PARTS.keys()


class OptimizerSlot(NamedTuple):
    """One parameter's place in an optimizer."""

    key: SlotKey
    group: int
    name: str | None
    state: Path | None  # below the optimizer's `state`; there is none before a first gradient
    shape: Shape | None


class Binding(NamedTuple):
    """An optimizer's slots, and the `choices` of tensor for each; none if no model fits."""

    optimizer: Path
    slots: list[OptimizerSlot]
    choices: list[list[Path]]
    weights: Weights
    # What gave the order of the parameters: the stored keys, a `link`, a folder's architecture,
    # or in a folder without one, only the numbers of the layers.
    basis: Literal["keys", "link", "architecture", "layers"] = "keys"
    bundles: tuple[list[Path], ...] = ()  # tensors that slots can follow only if they fare alike
    reason: str = ""  # why a folder's architecture did not give the order

    @property
    def is_certain(self) -> bool:
        """Whether each slot's parameter is known."""
        return {*map(len, self.choices)} == {1} and self.basis != "layers"


def is_parameter(root: Node, path: Path, tensor: AnyTensor) -> bool:
    role = tree.get(root, path).slot.role
    if role in ("_parameters", "_buffers"):
        return role == "_parameters"
    return tensor.dtype in _TRAINABLE and not _BUFFER.fullmatch(path[-1])


def parameters_in(root: Node, weights: Weights) -> Weights:
    first: dict[object, Path] = {}
    for path, tensor in weights.items():
        if is_parameter(root, path, tensor):
            first.setdefault(tensor.tie, path)
    # Lightning keeps a running average of the model in the same state dict.
    trained = [path for path in first.values() if not _AVERAGE.search("/".join(path))]
    return {path: weights[path] for path in trained or first.values()}


def shapes_of(weights: Weights) -> Shapes:
    return {path: tensor.shape for path, tensor in weights.items()}


def _earliest(options: list[list[int]]) -> list[int] | None:
    """The first increasing sequence that takes one of each slot's sorted options."""
    chosen = [-1 << 62]
    for positions in options:
        index = bisect_right(positions, chosen[-1])
        if index == len(positions):
            return None
        chosen.append(positions[index])
    return chosen[1:]


def _narrowed(options: list[list[int]]) -> list[list[int]] | None:
    """Drop the options that no increasing sequence uses. None if there is no such sequence."""
    mirrored: dict[int, list[int]] = {}
    for positions in options:  # slots of one shape share one list
        if id(positions) not in mirrored:
            mirrored[id(positions)] = [-n for n in reversed(positions)]
    lows = _earliest(options)
    highs = _earliest([mirrored[id(positions)] for positions in reversed(options)])
    if lows is None or highs is None:
        return None
    return [
        positions[bisect_left(positions, low) : bisect_right(positions, -high)]
        for positions, low, high in zip(options, lows, reversed(highs), strict=True)
    ]


def by_order(slots: list[OptimizerSlot], parameters: Shapes) -> list[list[Path]] | None:
    """The parameters that each slot could be, or None if the slots do not fit them."""
    found, by_shape = list(parameters), dict[Shape | None, list[int]]()
    for position, shape in enumerate(parameters.values()):
        by_shape.setdefault(shape, []).append(position)
    by_shape[None] = list(range(len(found)))
    options = [by_shape.get(slot.shape, []) for slot in slots]
    groups: dict[int, list[int]] = {}
    for number, slot in enumerate(slots):
        groups.setdefault(slot.group, []).append(number)
    while len(slots) <= len(found):
        earlier = list(options)
        for members in groups.values():
            narrowed = _narrowed([options[number] for number in members])
            if narrowed is None:
                return None
            for number, positions in zip(members, narrowed, strict=True):
                options[number] = positions
        taken = [positions[0] for positions in options if len(positions) == 1]
        if len(certain := set(taken)) < len(taken):
            return None
        options = [p if len(p) == 1 else [n for n in p if n not in certain] for p in options]
        if options == earlier:
            return [[found[position] for position in positions] for positions in options]
    return None
