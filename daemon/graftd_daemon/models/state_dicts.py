"""The shapes in which frameworks keep a model's weights: one flat dict, or nested ones."""

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_protocol.paths import Path


def nested_dicts(root: Node) -> list[Path]:
    """The dicts that hold tensors inside this one. `load_state_dict` finds no key in them."""
    if isinstance(root.value, Container) and root.value.kind == "module":
        return []
    return [
        path
        for path, node in tree.entries(root)
        if isinstance(node.value, Container) and not node.slot.hidden and tree.tensors(node)
    ]


def has_only_tensors(root: Node) -> bool:
    """Whether it is dicts of nothing but tensors, which Flax has in place of a state dict."""
    return all(
        isinstance(node.value, Tensor)
        or (isinstance(node.value, Container) and node.value.kind == "dict" and node.children)
        for _, node in tree.walk(root)
    )
