"""Commands that look through the whole tree: `find` and `tree`."""

from typing import Annotated, Literal

from graftd_daemon.commands.framework import entries, weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag, Here, Param, Record, Result, query
from graftd_daemon.commands.framework.entries import Entry
from graftd_daemon.commands.framework.weights import Raw
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.graph import address
from graftd_daemon.graph.model import operation_of
from graftd_daemon.graph.view import dialect_of, graph_of
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import parse_size

Size = str | int | None


class Matches(Result, kw_only=True):
    entries: list[Entry]
    total: int


@query("find", "Browse", "find --name '*norm*'", "find model --dtype float32 --min-size 10MB")
def find(
    call: Call,
    path: Here = "/",
    name: Annotated[
        str | None,
        Flag(
            "--name -name",
            "a pattern for the name, or for the end of the dotted key",
            "PATTERN",
            "raw",
        ),
    ] = None,
    dtype: Annotated[str | None, Flag("--dtype", "tensors of this type", "DTYPE", "dtype")] = None,
    kind: Annotated[
        Literal["tensor", "directory", "value"] | None,
        Flag("--type -type", "nodes of this kind", "KIND"),
    ] = None,
    min_size: Annotated[Size, Flag("--min-size", "tensors at least this large", "SIZE")] = None,
    max_size: Annotated[Size, Flag("--max-size", "tensors at most this large", "SIZE")] = None,
    long: Annotated[bool, Flag("-l --long", "with type, shape, size and device")] = False,
    limit: Annotated[int | None, Param("the most entries to return")] = None,
) -> Matches:
    """Search at any depth by name, dtype or size.

    In a graph, the name of a value finds the node that gives it.
    """
    task, patterns = progress.current(), []
    for choice in select.expand_braces(name or "*"):
        task.advance()
        patterns.append(select.glob(choice).match)
    wanted = dtype and dtypes.canonical(dtype)
    low = 0 if min_size is None else parse_size(min_size)
    high = float("inf") if max_size is None else parse_size(max_size)
    only_tensors = kind == "tensor" or (dtype, min_size, max_size) != (None, None, None)

    def is_named(at: Path) -> bool:
        task.advance()
        tails = (
            [".".join(at[start:]) for start in range(len(at))] if "." in (name or "") else at[-1:]
        )
        return name is None or any(matches(tail) for matches in patterns for tail in tails)

    def named_value(node: Node) -> str | None:
        """The name of one of an operation's values, if the pattern matches it."""
        operation = operation_of(node.value)
        if operation is None or name is None:
            return None
        values = operation.outputs or ([f"{operation.name}:0"] if ":" in name else [])
        named = (v for v in values if v and any(m(v) or m(v.split("/")[-1]) for m in patterns))
        return next(named, None)

    def is_wanted(node: Node) -> bool:
        if isinstance(value := node.value, Tensor | Encoded):
            is_sized = low <= value.nbytes <= high
            return kind in (None, "tensor") and wanted in (None, value.dtype) and is_sized
        return not only_tensors and kind in (None, "value" if node.is_leaf else "directory")

    is_pattern = select.is_pattern(path)
    if dialect_of(call.root):
        starts = [(at, tree.get(call.root, at)) for at in address.locate(graph_of(call.root), path)]
    else:
        starts = select.select(call.root, path)
    found = [
        (at, node)
        for start in select.outermost(starts)
        for at, node in select.descendants(*start)
        if (at != start[0] or node.is_leaf or is_pattern)
        if is_wanted(node) and (is_named(at) or named_value(node))
    ]
    listed = [entries.describe(call, *match, sizes=long) for match in found[:limit]]
    for entry, (at, node) in zip(listed, found, strict=False):
        if (value := named_value(node)) and not is_named(at):
            entry.value = paths.printable(value)
    return Matches(entries=listed, total=len(found))


class Row(Record, kw_only=True):
    """`repeat` numbered siblings of one structure are shown once, under a label like {0..11}."""

    depth: int
    label: str
    repeat: int
    last: bool
    entry: Entry


class Outline(Result, kw_only=True):
    rows: list[Row]


class _Structures:
    """Numbers the distinct structures of subtrees, so that comparing two is comparing integers."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._of: dict[Node, int] = {}

    def of(self, node: Node) -> int:
        if node not in self._of:
            value = node.value
            own: object = value and value.type_label()
            if isinstance(value, Tensor | Encoded):
                own = value.dtype, value.shape
            shown = [item for item in node.children.items() if not item[1].slot.hidden]
            below = frozenset([(name, self.of(child)) for name, child in shown])
            self._of[node] = self._numbers.setdefault((own, below), len(self._numbers))
        return self._of[node]

    def runs(self, node: Node) -> list[list[str]]:
        """The children's names, with consecutive numbers of one structure grouped."""
        runs: list[list[str]] = []
        for name in tree.listing(node):
            previous = runs[-1][-1] if runs else ""
            stem, number = _numbered(previous)
            child = node.children[name]
            follows = number is not None and name == f"{stem}{number + 1}"
            foldable = (
                child.is_directory
                or isinstance(child.value, Tensor | Encoded)
                or len(node.children) > 16
            )
            if follows and foldable and self.of(child) == self.of(node.children[previous]):
                runs[-1].append(name)
            else:
                runs.append([name])
        return runs


def _numbered(name: str) -> tuple[str, int | None]:
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :]) if 0 < len(name) - len(stem) < 19 else None


@query("tree", "Browse", "tree -L 3")
def outline(
    call: Call,
    path: Here = "/",
    depth: Annotated[int | None, Flag("-L --depth", "how many levels to show", "N")] = None,
    raw: Raw = False,
) -> Outline:
    """Draw the tree, with repeated layers folded into one."""
    structures, rows = _Structures(), []

    def add(at: Path, node: Node, level: int, label: str, repeat: int, last: bool) -> None:
        entry = entries.describe(call, at, node, sizes=True, raw=raw)
        rows.append(Row(depth=level, label=label, repeat=repeat, last=last, entry=entry))
        is_previewed = level and entry.preview and not entry.parameters
        if is_previewed or (depth is not None and level >= depth):
            return
        runs = structures.runs(node)
        for run in runs:
            (stem, first), final = _numbered(run[0]), _numbered(run[-1])[1]
            text = paths.escape(run[0])
            if len(run) > 1:
                text = f"{stem and paths.escape(stem)}{{{first}..{final}}}"
            add((*at, run[0]), node.children[run[0]], level + 1, text, len(run), run is runs[-1])

    for start, node in select.outermost(weights.located(call.root, path, raw)):
        add(start, node, 0, paths.spell(start), 1, True)
    return Outline(rows=rows)
