"""`cat` and `shape`: values as Python would print them."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from graftd_daemon.commands.framework import weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Here, Param, Record, Result, query
from graftd_daemon.commands.graphs import node as graph_nodes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.encoding import decoded
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys, select
from graftd_daemon.core.tree.display import brief, laid_out, tensor_summary
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Blob, Python2String, Scalar
from graftd_daemon.models.quantized import guard
from graftd_protocol import paths, wire
from graftd_protocol.errors import NotFoundError, UsageError

_CAT_CHARACTERS = 1 << 20
_FEW_VALUES = 8


def _tensor_text(tensor: AnyTensor, context: ReadContext) -> str:
    from graftd_daemon.core.tensor.text import tensor_text

    values = decoded(tensor)
    if values is None or isinstance(tensor, Tensor):
        return tensor_text(tensor, context)
    return tensor_text(values, context, (f"dtype={tensor.dtype}", tensor.encoding))


def _one_line(tensor: AnyTensor, context: ReadContext) -> str:
    """A tensor inside a layout: its values if they are few, or else its dtype and shape."""
    text = _tensor_text(tensor, context) if tensor.count <= _FEW_VALUES else ""
    return " ".join(line.strip() for line in text.splitlines()) or tensor_summary(tensor)


def _text(node: Node, width: int | None, context: ReadContext) -> str:
    value = node.value
    if isinstance(value, Blob) and value.kind == "str":
        text = value.data.read(0, _CAT_CHARACTERS).decode("utf-8", "ignore") + "..."
    elif isinstance(value, Python2String) or (
        isinstance(value, Scalar) and isinstance(value.value, str)
    ):
        text = str(keys.to_python(node))
    elif width and not isinstance(value, Tensor | Encoded):
        text = laid_out(node, _CAT_CHARACTERS, width, partial(_one_line, context=context))
    else:
        text = brief(node, _CAT_CHARACTERS, partial(_tensor_text, context=context))
    return "\n".join("\t".join(map(paths.printable, line.split("\t"))) for line in text.split("\n"))


class Shown(Record, kw_only=True):
    """`value` is the node as a wire value, if it is a literal or holds only literals."""

    path: str
    text: str
    value: Any = None


class Printed(Result, kw_only=True):
    nodes: list[Shown]


@query("cat", "Browse", "cat optimizer/param_groups/0", "cat 'fc/weight[0, :8]'")
def print_node(
    call: Call,
    path: Here = "/",
    more: Annotated[tuple[str, ...], Arg("MORE", "path", "further nodes or patterns")] = (),
    width: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Param("lay containers out in lines of this width, with large tensors as their shapes"),
    ] = None,
) -> Printed:
    """Print a value as Python would, or a directory as a dict.

    Only the elements that are shown are read.
    """
    nodes = []
    matches = [match for text in (path, *more) for match in select.select_parts(call.root, text)]
    guard.notice_codes(call.root, matches)
    for found, node in matches:
        text = graph_nodes.text(call.root, found) or _text(node, width, call.context)
        shown = Shown(path=paths.spell(found), text=text)
        if len(text) < _CAT_CHARACTERS:
            with suppress(keys.NotLiteralError):
                shown.value = wire.encode(keys.to_python(node))
        nodes.append(shown)
    return Printed(nodes=nodes)


class Shaped(Record, kw_only=True):
    path: str
    shape: list[int]


class Shapes(Result, kw_only=True):
    tensors: list[Shaped]


@query("shape", "Browse", "shape conv1/weight")
def shape_of(
    call: Call, path: Annotated[str, Arg("PATH", "path", "a tensor or a pattern")]
) -> Shapes:
    """Print a tensor's shape."""
    try:
        found = select.select_parts(call.root, path)
    except NotFoundError:
        found = weights.located(call.root, path)
    guard.notice_codes(call.root, found)
    shapes = [
        Shaped(path=paths.spell(at), shape=list(node.value.shape))
        for at, node in found
        if isinstance(node.value, Tensor | Encoded)
    ]
    if not shapes:
        at, node = found[0]
        kind = node.value.type_label() if node.value and node.is_leaf else "directory"
        if operation := graph_nodes.text(call.root, at):
            raise UsageError(f"{paths.spell(at)} is an operation, not a tensor:\n{operation}")
        raise UsageError(
            f"{paths.spell(at)} is not a tensor, so it has no shape: its type is {kind}"
        )
    return Shapes(tensors=shapes)
