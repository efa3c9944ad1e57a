"""`du` and `info`: what takes the space, and a summary of the whole."""

from collections.abc import Callable
from typing import Annotated

from msgspec.structs import asdict

from graftd_daemon.commands.framework import ranking, weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag, Here, Record, Result, query
from graftd_daemon.commands.framework.ranking import NodeSort, Top
from graftd_daemon.commands.framework.weights import Raw
from graftd_daemon.commands.graphs.node import GraphSummary, graph_summary
from graftd_daemon.core import tree
from graftd_daemon.core.tensor.compaction import by_storage, compact
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.core.values import Container, Symbol
from graftd_daemon.models import quantized
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


class Usage(Record, kw_only=True):
    """`unreachable` bytes are in these tensors' storages, and no tensor of the tree sees them.

    `figure` is what `--sort` ranked it by, if that is not `bytes`.
    """

    path: str
    bytes: int
    unreachable: int
    tensors: int
    figure: int | float | None = None


class DiskUsage(Result, kw_only=True):
    """`omitted` entries were cut by `top`, and count in `total`."""

    entries: list[Usage]
    total: Usage
    omitted: int


class _Storages:
    def __init__(self, root: Node) -> None:
        self._all = by_storage(
            [part for _, t in tree.tensors(root, hidden=True) for part in t.parts]
        )

    def usage(self, path: str, tensors: list[AnyTensor]) -> Usage:
        reached = unreachable = 0
        for identity, views in by_storage([part for t in tensors for part in t.parts]).items():
            own, everyone = compact(views).reachable, self._all.get(identity, views)
            whole = own if len(everyone) == len(views) else compact(everyone).reachable
            reached, unreachable = reached + own, unreachable + views[0].storage.data.nbytes - whole
        return Usage(path=path, bytes=reached, unreachable=unreachable, tensors=len(tensors))


def _by_kind(matches: list[Located], storages: _Storages) -> list[Usage]:
    """The usage of the tensors whose paths differ only in numbers, under a pattern for them."""
    kinds: dict[str, list[tuple[Path, AnyTensor]]] = {}
    for start, node in matches:
        above = paths.spell(start).rstrip("/")
        for at, tensor in tree.tensors(node):
            names = ("/*" if name.isdecimal() else paths.spell((name,)) for name in at)
            kinds.setdefault(above + "".join(names), []).append(((*start, *at), tensor))
    return [
        storages.usage(kind if found[1:] else paths.spell(found[0][0]), [t for _, t in found])
        for kind, found in kinds.items()
    ]


@query("du", "Measure", "du model", "du --kinds --top 10", "du '**/weight' --top 5")
def disk_usage(
    call: Call,
    path: Here = "/",
    sort: NodeSort = None,
    top: Top = None,
    kinds: Annotated[
        bool, Flag("-k --kinds", "tensors at any depth, with numbered layers taken together")
    ] = False,
) -> DiskUsage:
    """Show the bytes that each entry's tensors take, with shared bytes counted once.

    Unreachable bytes are the rest of a storage of which only a slice was saved. A save leaves
    them out. --top and --kinds alone rank by size.
    """
    matches, storages = select.outermost(select.select(call.root, path)), _Storages(call.root)
    parts, label = matches, path
    if len(matches) == 1:
        (at, node), label = matches[0], paths.spell(matches[0][0])
        parts = [((*at, name), node.children[name]) for name in tree.listing(node)]
    key, usages = sort or ("size" if top or kinds else "name"), []
    if kinds:
        if key not in ("size", "name"):
            raise UsageError("--kinds is sorted by size or by name")
        parts, usages = [], _by_kind(matches, storages)
        usages.sort(key=lambda usage: tree.natural(usage.path))
    # Sizes are ranked afterwards, since shared bytes count once here.
    for (at, node), figure in ranking.ranked_nodes(call, parts, "name" if key == "size" else key):
        if tensors := [tensor for _, tensor in tree.tensors(node)]:
            usages.append(usage := storages.usage(paths.spell(at), tensors))
            usage.figure = figure
    if key == "size":
        usages = ranking.ranked(usages, lambda usage: usage.bytes)
    everything = [tensor for _, node in matches for _, tensor in tree.tensors(node)]
    total, shown = storages.usage(label, everything), usages[:top]
    return DiskUsage(entries=shown, total=total, omitted=len(usages) - len(shown))


class Share(Record, kw_only=True):
    name: str
    tensors: int
    parameters: int
    bytes: int


class Scheme(Share, kw_only=True):
    """`bits` is for each value, with its share of the scales, and null if it cannot be decoded."""

    bits: float | None


class Summary(Result, kw_only=True):
    """`classes` are the classes and functions that a pickle names, apart from tensors' own."""

    file: str
    format: str
    file_bytes: int
    files: list[str]
    path: str
    tensors: int
    parameters: int
    bytes: int
    unreachable: int
    values: int
    dtypes: list[Share]
    devices: list[Share]
    schemes: list[Scheme]
    ties: list[list[str]]
    classes: list[str]
    metadata: list[tuple[str, str]]
    hidden: list[str]
    problems: list[str]
    unsaved: int
    graph: GraphSummary | None


def _shares(tensors: list[AnyTensor], name_of: Callable[[AnyTensor], str]) -> list[Share]:
    shares: dict[str, Share] = {}
    for tensor in tensors:
        name = name_of(tensor)
        if name not in shares:
            shares[name] = Share(name=paths.printable(name), tensors=0, parameters=0, bytes=0)
        share = shares[name]
        share.tensors += 1
        share.parameters += tensor.count
        share.bytes += tensor.nbytes
    return sorted(shares.values(), key=lambda share: -share.bytes)


def _schemes(groups: list[quantized.Group]) -> list[Scheme]:
    stuck = {paths.printable(group.scheme) for group in groups if group.problem}
    return [
        Scheme(
            **asdict(share),
            bits=None if share.name in stuck else 8 * share.bytes / max(share.parameters, 1),
        )
        for share in _shares([group.tensor for group in groups], lambda tensor: tensor.dtype)
    ]


def _classes(node: Node) -> list[str]:
    names: set[str] = set()
    for _, child in tree.walk(node, hidden=True):
        value = child.value
        if isinstance(value, Container | Symbol):
            names.add(value.type_name if isinstance(value, Container) else value.describe())
        elif isinstance(value, Tensor) and value.traits.subclass:
            names.add(value.traits.subclass.describe())
    return sorted(paths.printable(name) for name in names if name)


@query("info", "Measure", "info")
def summarise(call: Call, path: Here = "/", raw: Raw = False) -> Summary:
    """Summarise the checkpoint: format, sizes, dtypes, devices, ties, classes and metadata.

    Of a graph, it also shows the inputs, outputs, operator sets and IR version.
    """
    at, node = weights.one(call.root, path, raw)
    found, checkpoint = tree.tensors(node, at), call.session.checkpoint
    tensors = [tensor for _, tensor in found]
    usage = _Storages(call.root).usage(path, tensors)
    ties: dict[object, list[Path]] = {}
    for tensor_path, tensor in found:
        ties.setdefault(tensor.tie, []).append(tensor_path)
    metadata = node.children.get("__metadata__")
    return Summary(
        file=checkpoint.path,
        format=checkpoint.format,
        file_bytes=checkpoint.size,
        files=[source.name for source in checkpoint.sources],
        path=paths.spell(at),
        tensors=len(tensors),
        parameters=sum(tensor.count for tensor in tensors),
        bytes=usage.bytes,
        unreachable=usage.unreachable,
        values=sum(child.is_leaf for _, child in tree.walk(node)) - len(tensors),
        dtypes=_shares(tensors, lambda tensor: tensor.dtype),
        devices=_shares(tensors, lambda tensor: tensor.device),
        schemes=[] if raw else _schemes(quantized.groups_under(call.root, at)),
        ties=[list(map(paths.spell, group)) for group in ties.values() if len(group) > 1],
        classes=_classes(node),
        metadata=[
            (paths.printable(name), paths.printable(brief(child, 200)))
            for name, child in (metadata.children.items() if metadata else ())
        ],
        hidden=[
            paths.spell((*at, name))
            for name, child in node.children.items()
            if child.slot.hidden and child.children
        ],
        problems=list(checkpoint.problems),
        unsaved=call.history.state.unsaved_count,
        graph=None if at else graph_summary(call.root),
    )
