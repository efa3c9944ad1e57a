"""Nodes as text, the way Python would print them, without reading any tensor."""

from collections.abc import Callable, Iterator

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container

_BRACKETS = {"list": "[]", "tuple": "()", "set": "{}", "frozenset": "{}"}


def tensor_summary(tensor: AnyTensor) -> str:
    return f"<{tensor.dtype} {list(tensor.shape)}>"


def brief(node: Node, limit: int, show_tensor: Callable[[AnyTensor], str] = tensor_summary) -> str:
    """Like `repr`, cut off at `limit` characters. What lies past the limit is never visited."""
    pieces, length = [], 0
    for piece in _pieces(node, show_tensor):
        pieces.append(piece)
        length += len(piece)
        if length > limit:
            return "".join(pieces)[: limit - 3] + "..."
    return "".join(pieces)


def _pieces(node: Node, show_tensor: Callable[[AnyTensor], str]) -> Iterator[str]:
    value = node.value
    if isinstance(value, Tensor | Encoded):
        yield show_tensor(value)
        return
    if value is not None and not isinstance(value, Container):
        yield value.describe()
        return
    kind = value.kind if value else "dict"
    name = value.type_name.rpartition(".")[2] if value else ""
    if kind in ("object", "module", "call") or (kind == "tuple" and name):
        opening, closing = f"{name}(", ")"
    else:
        brackets = _BRACKETS.get(kind, "{}")
        opening, closing = brackets[0], brackets[1]
    shown = [
        (relative, child)
        for relative, child in tree.entries(node)
        if not child.slot.hidden or (not node.is_directory and not child.slot.role)
    ]
    yield opening
    for index, (relative, child) in enumerate(shown):
        yield ", " if index else ""
        if kind in ("object", "module"):
            yield f"{relative[0]}="
        elif kind == "dict" and child.slot.key:
            yield from _pieces(child.slot.key, tensor_summary)
            yield ": "
        elif kind == "dict":
            yield f"{keys.separator_of(node).join(relative)!r}: "
        yield from _pieces(child, show_tensor)
    yield ",)" if opening == "(" and len(shown) == 1 else closing
