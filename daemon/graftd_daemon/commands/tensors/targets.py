"""The tensors that a command's paths name."""

from graftd_daemon.commands.framework import weights
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


def tensors_named(root: Node, text: str) -> list[tuple[Path, AnyTensor]]:
    """The tensors that a pattern itself matches, not those in directories that it does."""
    found = weights.stored(root, text)
    tensors = [(at, node.value) for at, node in found if isinstance(node.value, Tensor | Encoded)]
    if not tensors:
        raise UsageError(f"{paths.spell(found[0][0])} is not a tensor")
    return tensors
