"""Tensors that hang from another as Python attributes, such as a parameter's master copy.

No path reaches them, yet their bytes are in the file and can be damaged like any others.
"""

from collections.abc import Iterator

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.node import Located
from graftd_protocol.paths import Path

NAME = "__dict__"


def below(path: Path, node: tree.Node) -> Iterator[Located]:
    """The tensors attached to this node, at paths that continue its own with `NAME`."""
    if isinstance(node.value, Tensor | Encoded) and node.value.traits.attributes is not None:
        for inner in tree.walk(node.value.traits.attributes, (*path, NAME), hidden=True):
            if isinstance(inner[1].value, Tensor | Encoded):
                yield inner
                yield from below(*inner)
