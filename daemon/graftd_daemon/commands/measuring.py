"""Commands that count and summarise."""

from collections import Counter
from typing import Annotated, Any

from graftd_daemon.commands.calling import Call
from graftd_daemon.commands.declaring import Flag, Here, Record, Result, query
from graftd_daemon.compute.executor import in_parallel
from graftd_daemon.core import patterns, progress, tree
from graftd_daemon.core.edits import conventions
from graftd_daemon.core.tensor.compaction import by_storage, compact
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys, select
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.fingerprint import sha256
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Symbol
from graftd_daemon.encodings.decode import decoded
from graftd_protocol import paths, wire
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


def _matching(regex: str, places: list[Path]) -> list[bool]:
    """Whether a regular expression occurs in each path, or in its dotted key."""
    spellings = [text for at in places for text in ("/" + "/".join(at), ".".join(at))]
    try:
        hits = patterns.search(regex, spellings)
    except patterns.PatternError as error:
        raise UsageError(f"{regex!r} is not a regular expression that can run: {error}") from None
    return [path or key for path, key in zip(hits[::2], hits[1::2], strict=True)]


class Parameters(Result, kw_only=True):
    parameters: int
    tensors: int


@query("parameters", "Measure", "parameters model --exclude 'running_|num_batches'")
def count_parameters(
    call: Call,
    path: Here = "/",
    exclude: Annotated[
        str | None,
        Flag("--exclude", "skip tensors whose path or dotted key matches", "REGEX", "raw"),
    ] = None,
    unique: Annotated[bool, Flag("--unique", "count tied tensors once")] = False,
) -> Parameters:
    """Count the elements of every tensor below, buffers included."""
    found = select.select_tensors(call.root, path)
    if exclude:
        excluded = _matching(exclude, [at for at, _ in found])
        found = [match for match, skip in zip(found, excluded, strict=True) if not skip]
    tensors = [tensor for _, tensor in found]
    tensors = list({tensor.tie: tensor for tensor in tensors}.values()) if unique else tensors
    return Parameters(parameters=sum(tensor.count for tensor in tensors), tensors=len(tensors))


class Usage(Record, kw_only=True):
    """`unreachable` bytes are in these tensors' storages, and no tensor of the tree sees them."""

    path: str
    bytes: int
    unreachable: int
    tensors: int


class DiskUsage(Result, kw_only=True):
    entries: list[Usage]
    total: Usage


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


@query("du", "Measure", "du model")
def disk_usage(call: Call, path: Here = "/") -> DiskUsage:
    """Show the bytes that each entry's tensors take, with shared bytes counted once.

    Unreachable bytes are the rest of a storage of which only a slice was saved. A save leaves
    them out.
    """
    matches, storages = select.outermost(select.select(call.root, path)), _Storages(call.root)
    parts, label = matches, path
    if len(matches) == 1:
        (at, node), label = matches[0], paths.spell(matches[0][0])
        parts = [((*at, name), node.children[name]) for name in tree.listing(node)]
    groups = ((at, [tensor for _, tensor in tree.tensors(node)]) for at, node in parts)
    usages = [storages.usage(paths.spell(at), tensors) for at, tensors in groups if tensors]
    everything = [tensor for _, node in matches for _, tensor in tree.tensors(node)]
    return DiskUsage(entries=usages, total=storages.usage(label, everything))


class Share(Record, kw_only=True):
    name: str
    tensors: int
    parameters: int
    bytes: int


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
    ties: list[list[str]]
    classes: list[str]
    metadata: list[tuple[str, str]]
    hidden: list[str]
    problems: list[str]
    unsaved: int


def _shares(tensors: list[AnyTensor], attribute: str) -> list[Share]:
    shares: dict[str, Share] = {}
    for tensor in tensors:
        name = getattr(tensor, attribute)
        if name not in shares:
            shares[name] = Share(name=paths.printable(name), tensors=0, parameters=0, bytes=0)
        share = shares[name]
        share.tensors += 1
        share.parameters += tensor.count
        share.bytes += tensor.nbytes
    return sorted(shares.values(), key=lambda share: -share.bytes)


def _classes(node: Node) -> list[str]:
    names: Counter[str] = Counter()
    for _, child in tree.walk(node, hidden=True):
        value = child.value
        if isinstance(value, Container | Symbol):
            names[value.type_name if isinstance(value, Container) else value.describe()] += 1
        elif isinstance(value, Tensor) and value.traits.subclass:
            names[value.traits.subclass.describe()] += 1
    return sorted(paths.printable(name) for name in names if name)


@query("info", "Measure", "info")
def summarise(call: Call, path: Here = "/") -> Summary:
    """Summarise the checkpoint: format, sizes, dtypes, devices, ties, classes and metadata."""
    at, node = select.select_one(call.root, path)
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
        dtypes=_shares(tensors, "dtype"),
        devices=_shares(tensors, "device"),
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
    )


class Digest(Record, kw_only=True):
    """`key` is the container keys from the root. A sparse or quantized tensor has `denseSha256`."""

    path: str
    key: list[Any]
    dtype: str
    shape: list[int] | None  # None for an HDF5 dataset that has no dataspace
    sha256: str | None
    dense_sha256: str | None = None


class Digests(Result, kw_only=True):
    tensors: list[Digest]


@query("hash", "Measure", "hash model/fc")
def hash_tensors(call: Call, path: Here = "/") -> Digests:
    """Print each tensor's SHA-256, which does not depend on the format or the layout.

    It is taken over the elements in row-major order, little-endian.
    """
    found = select.select_tensors(call.root, path)
    if path == "/":  # a format's own tensors, such as TensorFlow's object graph
        extras = (item for item in call.root.children.items() if item[1].slot.role == "annotation")
        found += [((name,), n.value) for name, n in extras if isinstance(n.value, Encoded)]
    stored_keys = conventions.of(call.root).stored_keys
    distinct = {tensor.tie: (keys.label(call.root, at), decoded(tensor)) for at, tensor in found}
    work = {tie: (tensor, label) for tie, (label, tensor) in distinct.items() if tensor}
    progress.current().begin("hashing", sum(tensor.nbytes for tensor, _ in work.values()))
    digests = dict(
        zip(work, in_parallel(lambda item: sha256(*item), list(work.values())), strict=True)
    )
    return Digests(
        tensors=[
            Digest(
                path=paths.spell(at),
                key=[wire.encode(key) for key in stored_keys(keys.keys_along(call.root, at))],
                dtype=paths.printable(tensor.dtype),
                shape=None if getattr(tensor, "encoding", "") == "null" else list(tensor.shape),
                sha256=digests[tensor.tie] if isinstance(tensor, Tensor) else None,
                dense_sha256=None if isinstance(tensor, Tensor) else digests.get(tensor.tie),
            )
            for at, tensor in found
        ]
    )
