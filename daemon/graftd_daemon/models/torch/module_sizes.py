"""A pickled Linear, Embedding or convolution states its weight's shape in two attributes."""

from collections.abc import Callable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Put
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.core.values import Scalar
from graftd_protocol import paths
from graftd_protocol.units import listed

_AXES = {"out_features": 0, "in_features": 1, "num_embeddings": 0, "embedding_dim": 1}


def _channel_axes(module: Node) -> dict[str, int]:
    stated = module.children["transposed"].value if "transposed" in module.children else None
    outputs = int(isinstance(stated, Scalar) and bool(stated.value))
    return {"out_channels": outputs, "in_channels": 1 - outputs}


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    sizes = {}
    for path, old, new in trail.reshaped(root):
        module = tree.get(root, path[:-1])
        is_matrix = isinstance(new, Tensor) and len(old.shape) == len(new.shape) >= 2
        if path[-1:] == ("weight",) and is_matrix and is_kind(module, "module"):
            for name, axis in (_AXES | _channel_axes(module)).items():
                stated = module.children[name].value if name in module.children else None
                if (
                    isinstance(stated, Scalar)
                    and stated.value == old.shape[axis] != new.shape[axis]
                ):
                    sizes[(*path[:-1], name)] = from_python(new.shape[axis])
    if sizes:
        apply(Put(tuple(sizes.items()), "its weight's size"))
        progress.notice(f"{listed(list(map(paths.spell, sizes)))} follows")
