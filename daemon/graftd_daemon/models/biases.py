"""Which axis of a layer's weight its bias goes with."""

import re
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Scalar
from graftd_protocol import paths
from graftd_protocol.paths import Path

_WEIGHTS = ("weight", "kernel")
_TRANSPOSED = re.compile(r"deconv|transp|conv_?t|tconv|upconv|upsampl|(?<![a-z])ups?(?![a-z])")


class Bias(NamedTuple):
    path: Path
    axis: int | None  # of the weight; None if no axis has the bias's length
    is_sure: bool = True


def weight_of(path: Path, node: Node) -> Path:
    """The weight of the layer at `path`. Any other path is returned as it is."""
    names = [name for name in _WEIGHTS if name in node.children and not node.is_leaf]
    return (*path, *names[:1])


def bias_of(root: Node, weight: Path, tensor: AnyTensor) -> Bias | None:
    """Find a weight's bias. Shapes cannot tell a square convolution from a transposed one."""
    beside = tree.get(root, weight[:-1]).children
    bias = beside["bias"].value if weight and weight[-1] in _WEIGHTS and "bias" in beside else None
    if not isinstance(bias, AnyTensor) or len(bias.shape) != 1:
        return None
    path, rank = (*weight[:-1], "bias"), len(tensor.shape)
    stated = beside["transposed"].value if "transposed" in beside else None  # of a pickled module
    if weight[-1] == "kernel":
        choices = [rank - 1, rank - 2]
    else:
        choices = [int(bool(stated.value))] if isinstance(stated, Scalar) else [0, 1]
    axes = [axis for axis in choices if 0 <= axis < rank and tensor.shape[axis] == bias.shape[0]]
    if axes == [0, 1] and rank > 2:
        return Bias(path, int(bool(_TRANSPOSED.search("".join(weight[-2:-1]).lower()))), False)
    return Bias(path, axes[0] if axes else None)


def doubt(weight: Path, bias: Bias) -> str:
    kind = "a transposed" if bias.axis else "an ordinary"
    return (
        f"{paths.spell(weight)} is taken by its name for {kind} convolution, whose bias goes with "
        f"axis {bias.axis}"
    )
