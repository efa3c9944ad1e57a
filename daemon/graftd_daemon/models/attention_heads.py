"""An attention layer's heads: runs of rows in Q, K and V, and of columns in its output."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.edits.reshape import Selection
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_NAMES = (
    *(("q_proj", "k_proj", "v_proj", out) for out in ("o_proj", "out_proj", "dense")),
    ("wq", "wk", "wv", "wo"),
)


class Attention(NamedTuple):
    path: Path
    names: tuple[str, ...]
    query_rows: int
    key_rows: int


def attention_at(root: Node, path: Path) -> Attention | None:
    """Recognise a layer with separate projections, whose values are as wide as its keys."""
    node = tree.find(root, path)
    for names in _NAMES if node and not node.is_leaf else ():
        weights = [tree.find(root, (*path, name, "weight")) for name in names]
        shapes: list[tuple[int, ...]] = [
            getattr(weight and weight.value, "shape", ()) for weight in weights
        ]
        if all(len(shape) == 2 for shape in shapes):
            query, key, value, out = shapes
            if key[0] == value[0] and query[0] == out[1] and key[0] and not query[0] % key[0]:
                return Attention(path, names, query[0], key[0])
    return None


def head_size(settings: Mapping[str, Any]) -> int | None:
    size, width, heads = map(settings.get, ("head_dim", "hidden_size", "num_attention_heads"))
    if type(size) is not int and type(width) is int and type(heads) is int and heads > 0:
        size = width // heads
    return size if type(size) is int and size > 0 else None


def _key_heads(layer: Attention, heads: list[int]) -> list[int]:
    """The key-value heads that the kept heads read. Each must serve as many as every other."""
    share = layer.query_rows // layer.key_rows
    if share == 1:
        return heads
    runs = [(key, len(list(run))) for key, run in groupby(head // share for head in heads)]
    if len({length for _, length in runs}) > 1:
        raise UsageError(
            f"in {paths.spell(layer.path)}, each {share} heads in a row share their keys and "
            "values; keep as many heads from each such group, or drop the group whole"
        )
    return [key for key, _ in runs]


def keeping(root: Node, layer: Attention, heads: list[int], size: int) -> Iterator[Selection]:
    """What each tensor of the layer keeps, if the layer keeps these heads."""
    query, key, value, out = layer.names
    key_heads = _key_heads(layer, heads)
    own, shared = (
        [head * size + row for head in chosen for row in range(size)]
        for chosen in (heads, key_heads)
    )
    # A norm of queries or keys may span all heads, as one vector or with a row for each.
    norms = {
        ("q_norm", (layer.query_rows,)): own,
        ("k_norm", (layer.key_rows,)): shared,
        ("q_norm", (layer.query_rows // size, size)): heads,
        ("k_norm", (layer.key_rows // size, size)): key_heads,
    }
    left = []
    for at, tensor in tree.tensors(tree.get(root, layer.path)):
        rows = {query: own, key: shared, value: shared}.get(at[0])
        if rows and at[1:] in (("weight",), ("bias",)):
            yield layer.path + at, 0, rows
        elif at == (out, "weight"):
            yield layer.path + at, 1, own
        elif at == ("sinks",):
            yield layer.path + at, 0, heads
        elif tensor.count > size and (kept := norms.get((at[0], tensor.shape))):
            yield layer.path + at, 0, kept
            if len(tensor.shape) == 1 and len(kept) != tensor.count:
                progress.warn(f"{at[0]} spans all heads, so those that stay get another scale")
        elif at != (out, "bias") and (tensor.count not in (1, size) or any(map(is_number, at))):
            left.append(paths.spell(layer.path + at))
    if left:
        progress.warn(f"left as it is, though it may have a part for each head: {listed(left, 3)}")
