"""Which axis of a layer's weight its bias goes with, and what else has a part for each row."""

import re
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Traits
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Scalar
from graftd_protocol import paths
from graftd_protocol.paths import Path

# The bias beside each name of a weight. Keras 2 adds `:0`, and Keras 3 numbers its variables.
BIASES = {"weight": "bias", "kernel": "bias", "kernel:0": "bias:0", "0": "1"}
# GPT-2 stores these as [inputs, outputs]. Other models have Linears of the same names.
CONV1D_NAMES = frozenset(("c_attn", "q_attn", "c_proj", "c_fc"))
_KERAS_KERNEL_GROUP = re.compile(r"(\w+_)?dense|(depthwise_)?conv[123]d(_transpose)?")
_KERAS_TRANSPOSED = re.compile(r"conv[123]d_transpose")
_TRANSPOSED = re.compile(r"deconv|transp|conv_?t|tconv|upconv|upsampl|(?<![a-z])ups?(?![a-z])")


class Bias(NamedTuple):
    path: Path
    axis: int | None  # of the weight; None if no axis has the bias's length
    is_sure: bool = True


def _is_weight(path: Path) -> bool:
    if path[-2:] == ("vars", "0") and path[2:]:
        return bool(_KERAS_KERNEL_GROUP.fullmatch(re.sub(r"_[0-9]+\Z", "", path[-3])))
    return bool(path) and path[-1] in BIASES and path[-1] != "0"


def weight_of(path: Path, node: Node) -> Path:
    """The weight of the layer at `path`. Any other path is returned as it is."""
    below: list[Path] = [] if node.is_leaf else [*((name,) for name in BIASES), ("vars", "0")]
    return next((path + at for at in below if _is_weight(path + at) and tree.find(node, at)), path)


def bias_of(root: Node, weight: Path, tensor: AnyTensor) -> Bias | None:
    """Find a weight's bias. Shapes cannot tell a square convolution from a transposed one."""
    if not _is_weight(weight):
        return None
    beside, name = tree.get(root, weight[:-1]).children, BIASES[weight[-1]]
    bias = beside[name].value if name in beside else None
    if not isinstance(bias, AnyTensor) or len(bias.shape) != 1:
        return None
    path, rank = (*weight[:-1], name), len(tensor.shape)
    stated = beside["transposed"].value if "transposed" in beside else None  # of a pickled module
    if weight[-1] != "weight":
        is_transposed = any(map(_KERAS_TRANSPOSED.match, weight[-3:]))
        choices = [rank - 2, rank - 1] if is_transposed else [rank - 1, rank - 2]
    else:
        choices = [int(bool(stated.value))] if isinstance(stated, Scalar) else [0, 1]
    axes = [axis for axis in choices if 0 <= axis < rank and tensor.shape[axis] == bias.shape[0]]
    if axes == [0, 1] and rank > 2:
        return Bias(path, int(bool(_TRANSPOSED.search("".join(weight[-2:-1]).lower()))), False)
    if axes == [0, 1] and weight[-1] == "weight":
        return _of_square(root, weight, tensor, path)
    return Bias(path, axes[0] if axes else None)


def _axes_nearby(root: Node, weight: Path) -> set[int]:
    """The axes that biases go with in the layers beside this one, where their shapes tell."""
    found = set()
    for layer in tree.get(root, weight[:-2]).children.values():
        parts = (layer.children.get(name) for name in ("weight", "bias"))
        shapes: list[tuple[int, ...]] = [getattr(p and p.value, "shape", ()) for p in parts]
        matrix, bias = shapes
        if len(matrix) == 2 and len(bias) == 1 and matrix.count(bias[0]) == 1:
            found.add(matrix.index(bias[0]))
    return found


def _of_square(root: Node, weight: Path, tensor: AnyTensor, path: Path) -> Bias:
    """The bias of a square matrix. A graph's and a Conv1D's may be [inputs, outputs]."""
    is_in_graph = type(tensor.traits) is not Traits  # a constant's also hold its operation
    if not is_in_graph and CONV1D_NAMES.isdisjoint(weight[-2:-1]):
        return Bias(path, 0)
    axes = _axes_nearby(root, weight)
    return Bias(path, max(axes, default=0), is_sure=len(axes) == 1 and not is_in_graph)


def alike_beside(root: Node, path: Path, tensor: AnyTensor, axes: list[int]) -> list[Path]:
    """The layer's other tensors that may have a part for each position on these axes."""
    own = path[-1:] + ((BIASES[path[-1]],) if bias_of(root, path, tensor) else ())
    return [
        (*path[:-1], name)
        for name, node in (tree.get(root, path[:-1]).children.items() if path[1:] and axes else ())
        if isinstance(other := node.value, AnyTensor) and name not in own and not node.slot.hidden
        if other.shape == tensor.shape or (0 in axes and other.shape[:1] == tensor.shape[:1])
    ]


def doubt(weight: Path, bias: Bias, rank: int) -> str:
    if rank == 2:
        kind = "[inputs, outputs]" if bias.axis else "[outputs, inputs]"
        return (
            f"{paths.spell(weight)} is square, and is taken for {kind}, so its bias goes with "
            f"axis {bias.axis}"
        )
    kind = "a transposed" if bias.axis else "an ordinary"
    return (
        f"{paths.spell(weight)} is taken by its name for {kind} convolution, whose bias goes with "
        f"axis {bias.axis}"
    )
