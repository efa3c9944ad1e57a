"""Commands that move around the tree and show what is in it."""

from typing import Annotated, Any

from msgspec import Meta

from graftd_daemon.commands import entries, graph_nodes
from graftd_daemon.commands.calling import Call
from graftd_daemon.commands.declaring import Arg, Flag, Here, Param, Record, Result, query
from graftd_daemon.commands.entries import Entry
from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys, select
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Blob, Python2String, Scalar
from graftd_daemon.encodings.decode import decoded
from graftd_protocol import paths, wire
from graftd_protocol.errors import UsageError

Count = Annotated[int, Meta(ge=0)]

_CAT_CHARACTERS = 1 << 20


class Directory(Result, kw_only=True):
    path: str


@query("pwd", "Browse")
def working_directory(
    call: Call, path: Annotated[str, Param("the client's directory")] = "/"
) -> Directory:
    """Print the current directory."""
    return Directory(path=paths.spell(select.select_one(call.root, path)[0]))


@query("cd", "Browse", "cd model/layers/0", "cd -")
def change_directory(
    call: Call,
    path: Annotated[
        str, Arg("DIR", "path", "where to go: the root by default, or - to go back")
    ] = "/",
) -> Directory:
    """Change the current directory.

    Each client has its own, which follows the directory if anyone moves it.
    """
    found, node = select.select_one(call.root, path)
    if found and not node.is_directory:
        raise UsageError(f"{paths.spell(found)} is not a directory; `cat` shows it")
    return Directory(path=paths.spell(found))


class Listing(Result, kw_only=True):
    """`directory` is the one whose children are listed, or null if the matches themselves are."""

    entries: list[Entry]
    total: int
    directory: str | None
    revision: int


@query("ls", "Browse", "ls -l model/layers/0", "ls '**/*.bias'")
def list_directory(
    call: Call,
    path: Here = "/",
    long: Annotated[bool, Flag("-l --long", "with type, shape, size and device")] = False,
    all: Annotated[bool, Flag("-a --all", "with hidden entries, such as __metadata__")] = False,
    itself: Annotated[
        bool, Flag("-d --directory", "the directory itself, not its entries")
    ] = False,
    prefix: Annotated[str, Param("only names that start with this")] = "",
    offset: Annotated[Count, Param("entries to skip")] = 0,
    limit: Annotated[Count | None, Param("the most entries to return")] = None,
) -> Listing:
    """List a directory, or what a pattern matches, in natural order."""
    found = select.select_parts(call.root, path)
    (parent, node), page = found[0], slice(offset, None if limit is None else offset + limit)
    has_entries = node.is_directory or (all and node.children)
    if itself or not has_entries or select.is_pattern(path):
        total, found, directory = len(found), found[page], None
    else:
        names = tree.listing(node, all)
        names = [name for name in names if name.startswith(prefix)] if prefix else names
        total, directory = len(names), paths.spell(parent)
        found = [((*parent, name), node.children[name]) for name in names[page]]
    listed = [entries.describe(call, *match, sizes=long) for match in found]
    return Listing(entries=listed, total=total, directory=directory, revision=call.history.revision)


def _tensor_text(tensor: AnyTensor) -> str:
    from graftd_daemon.core.tensor.text import tensor_text

    values = decoded(tensor)
    if values is None or isinstance(tensor, Tensor):
        return tensor_text(tensor)
    return tensor_text(values, (f"dtype={tensor.dtype}", tensor.encoding))


def _text(node: Node) -> str:
    value = node.value
    if isinstance(value, Blob) and value.kind == "str":
        text = value.data.read(0, _CAT_CHARACTERS).decode("utf-8", "ignore") + "..."
    elif isinstance(value, Python2String) or (
        isinstance(value, Scalar) and isinstance(value.value, str)
    ):
        text = str(keys.to_python(node))
    else:
        text = brief(node, _CAT_CHARACTERS, _tensor_text)
    return "\n".join("\t".join(map(paths.printable, line.split("\t"))) for line in text.split("\n"))


class Shown(Record, kw_only=True):
    """`value` is the node as a wire value, if it is a literal or holds only literals."""

    path: str
    text: str
    value: Any = None


class Printed(Result, kw_only=True):
    nodes: list[Shown]


@query("cat", "Browse", "cat optimizer/param_groups/0", "cat 'fc/weight[0, :8]'")
def print_node(call: Call, path: Here = "/") -> Printed:
    """Print a value as Python would, or a directory as a dict.

    Only the elements that are shown are read.
    """
    nodes = []
    for found, node in select.select_parts(call.root, path):
        text = graph_nodes.text(call.root, found) or _text(node)
        shown = Shown(path=paths.spell(found), text=text)
        try:
            shown.value = (
                wire.encode(keys.to_python(node)) if len(shown.text) < _CAT_CHARACTERS else None
            )
        except keys.NotLiteralError:
            shown.value = None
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
    found = select.select_parts(call.root, path)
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
