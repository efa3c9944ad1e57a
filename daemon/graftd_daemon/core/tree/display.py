"""Nodes as text, the way Python would print them, without reading any tensor."""

from collections.abc import Callable, Iterable, Iterator

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container

_BRACKETS = {"list": "[]", "tuple": "()", "set": "{}", "frozenset": "{}"}
_INDENT = "  "
_MOST_OF_A_KEY = 1 << 20


def tensor_summary(tensor: AnyTensor) -> str:
    return f"<{tensor.dtype} {list(tensor.shape)}>"


def brief(node: Node, limit: int, show_tensor: Callable[[AnyTensor], str] = tensor_summary) -> str:
    """Like `repr`, cut off at `limit` characters. What lies past the limit is never visited."""
    return _cut(_pieces(node, show_tensor), limit)


def laid_out(node: Node, limit: int, width: int, show_tensor: Callable[[AnyTensor], str]) -> str:
    """Like `brief`, with each entry on a line of its own where a container is over `width`."""
    return _cut(_lines(node, "", 0, width, show_tensor), limit)


def _cut(source: Iterable[str], limit: int) -> str:
    pieces, length = [], 0
    for piece in source:
        pieces.append(piece)
        length += len(piece)
        if length > limit:
            return "".join(pieces)[: limit - 3] + "..."
    return "".join(pieces)


def _is_container(node: Node) -> bool:
    return node.value is None or isinstance(node.value, Container)


def _parts(node: Node) -> tuple[str, Iterator[tuple[str, Node]], str]:
    """A container's opening, its entries each with what is written before it, and its closing."""
    value = node.value if isinstance(node.value, Container) else None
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

    def label(relative: tuple[str, ...], child: Node) -> str:
        if kind in ("object", "module"):
            return f"{relative[0]}="
        if kind == "dict" and child.slot.key:
            return f"{brief(child.slot.key, _MOST_OF_A_KEY)}: "
        return f"{keys.separator_of(node).join(relative)!r}: " if kind == "dict" else ""

    labelled = ((label(relative, child), child) for relative, child in shown)
    return opening, labelled, ",)" if opening == "(" and len(shown) == 1 else closing


def _pieces(node: Node, show_tensor: Callable[[AnyTensor], str]) -> Iterator[str]:
    value = node.value
    if isinstance(value, Tensor | Encoded):
        yield show_tensor(value)
    elif value is not None and not isinstance(value, Container):
        yield value.describe()
    else:
        opening, entries, closing = _parts(node)
        yield opening
        for index, (label, child) in enumerate(entries):
            yield ", " + label if index else label
            yield from _pieces(child, show_tensor)
        yield closing


def _lines(
    node: Node, margin: str, used: int, width: int, show_tensor: Callable[[AnyTensor], str]
) -> Iterator[str]:
    """Lay out a node that starts `used` columns into its line. A list of plain values is filled."""
    room = max(width - used, 4)
    if not (node.children and _is_container(node)) or len(brief(node, room, show_tensor)) < room:
        yield from _pieces(node, show_tensor)
        return
    opening, entries, closing = _parts(node)
    yield opening
    inner, used = margin + _INDENT, width
    for label, child in entries:
        text = "" if label or _is_container(child) else brief(child, width, show_tensor)
        if text and used + len(text) + 2 <= width:
            yield f" {text},"
            used += len(text) + 2
            continue
        yield f"\n{inner}{label}"
        yield from _lines(child, inner, len(inner + label), width, show_tensor)
        yield ","
        used = len(inner + text) + 1 if text else width
    yield f"\n{margin}{closing.lstrip(',')}"
