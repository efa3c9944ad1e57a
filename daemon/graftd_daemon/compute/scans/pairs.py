"""Pair the leaves of two trees: by name, and then tensors by content."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, cast

from graftd_daemon.compute.executor import by_size
from graftd_daemon.compute.scans.tensor_diff import is_untouched, layout, unequal
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.fingerprint import sha256
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.models import anatomy
from graftd_daemon.models.torch import module_metadata
from graftd_protocol.paths import Path

Leaves = dict[Path, Node]
Key = Callable[[Path, Node], Hashable]
Pair = tuple[Path, Node, Path, Node]

_SAMPLE_BYTES = 256


class Side(NamedTuple):
    """One side of a diff. `inner` (directories, hidden parts) counts only if both sides have it."""

    leaves: Leaves
    inner: Leaves


def side_of(top: Node, with_hidden: bool) -> Side:
    side, job = Side({}, {}), progress.current()

    def visit(path: Path, node: Node, into: Leaves) -> None:
        is_directory = node.value is None or (
            isinstance(node.value, Container) and node.is_directory
        )
        if not is_directory:
            into[path] = node
            if isinstance(node.value, Container) or (path and node.value is not None):
                return
        elif node.value is not None:
            is_empty = path and not node.children and not node.slot.hidden
            (into if is_empty else side.inner)[path] = node
        job.advance()
        # The hidden parts of an OmegaConf config repeat its entries.
        is_config = getattr(node.value, "type_name", "").startswith("omegaconf.")
        has_parts = with_hidden and not is_config
        for relative, child in tree.entries(node):
            if not child.slot.hidden:
                visit(path + relative, child, into)
            elif has_parts and relative[-1] not in (module_metadata.NAME, anatomy.LINK):
                visit(
                    path + relative, child, into if child.slot.role == "annotation" else side.inner
                )

    visit((), top, side.leaves)
    return side


def take_pairs(old: Leaves, new: Leaves, key: Key) -> list[Pair]:
    """Pair and remove the leaves that have equal keys, in order. A key of None pairs nothing."""
    waiting: dict[Hashable, list[Path]] = {}
    for path in reversed(old):
        waiting.setdefault(key(path, old[path]), []).append(path)
    waiting.pop(None, None)
    pairs = []
    for path, node in list(new.items()) if waiting else ():
        if candidates := waiting.get(key(path, node)):
            partner = candidates.pop()
            pairs.append((partner, old.pop(partner), path, new.pop(path)))
    return pairs


def _tensors(leaves: Leaves) -> dict[Node, AnyTensor]:
    return {n: n.value for n in leaves.values() if isinstance(n.value, Tensor | Encoded)}


def _by_likeness(
    old: Leaves, new: Leaves, content: dict[Node, Hashable]
) -> list[tuple[Path, Path]]:
    """Pair equal tensors. Where several are equal, the longest shared end of a path decides."""
    renames: list[tuple[Path, Path]] = []
    depth = max((len(path) for path, node in old.items() if node in content), default=-1)
    for length in range(depth, -1, -1):

        def key(path: Path, node: Node, length: int = length) -> Hashable:
            return (content[node], path[::-1][:length]) if node in content else None

        renames += [(before, after) for before, _, after, _ in take_pairs(old, new, key)]
    return renames


def _take_renames(old: Leaves, new: Leaves, context: ReadContext) -> list[tuple[Path, Path]]:
    """Remove the tensors that both sides hold, bit for bit, under different names."""
    before, after = _tensors(old), _tensors(new)
    by_tie = {tensor.tie: tensor for tensor in before.values()}
    moved = {t.tie for t in after.values() if t.tie in by_tie and is_untouched(by_tie[t.tie], t)}
    ties = {node: tensor.tie for node, tensor in (before | after).items() if tensor.tie in moved}
    renames = _by_likeness(old, new, ties)
    before, after = _tensors(old), _tensors(new)
    shared = set(map(layout, before.values())) & set(map(layout, after.values()))
    work = [(node, t) for node, t in (before | after).items() if t.parts and layout(t) in shared]
    progress.current().begin("looking for renames", sum(tensor.nbytes for _, tensor in work))

    parts = [part for _, tensor in work for part in tensor.parts]
    sums = iter(by_size([(p.nbytes, partial(sha256, p, "a tensor")) for p in parts], context))
    digests: dict[Node, Hashable] = {
        node: (layout(tensor), *(next(sums) for _ in tensor.parts)) for node, tensor in work
    }
    return renames + _by_likeness(old, new, digests)


def _sample(node: Node, context: ReadContext) -> Hashable:
    """Return a cheap fingerprint of a tensor, or None if others may share it by chance."""
    if not isinstance(node.value, Tensor):
        return None
    head = readable(node.value, context).read(0, _SAMPLE_BYTES, context)
    return None if head[8:] == head[:-8] else (layout(node.value), head)


def _displaced(old: Leaves, new: Leaves, differing: list[Pair], context: ReadContext) -> list[Pair]:
    """The pairs that seem to hold another name's values, as when layers are renumbered."""
    sides = [old | {p[0]: p[1] for p in differing}, new | {p[2]: p[3] for p in differing}]
    before, after = (
        {path: _sample(node, context) for path, node in side.items()} for side in sides
    )
    shared = set(before.values()) & set(after.values()) - {None}
    return [
        pair
        for pair in differing
        if before[pair[0]] != after[pair[2]] and {before[pair[0]], after[pair[2]]} & shared
    ]


def _moved_with_siblings(
    old: Leaves, identical: dict[Path, Pair], renames: list[tuple[Path, Path]], context: ReadContext
) -> list[tuple[Path, Path]]:
    """A norm of all ones looks unchanged in every layer, and yet moved where its layer did."""
    routes, found = {}, []
    for source, target in renames:
        while source and target and source[-1] == target[-1]:
            source, target = source[:-1], target[:-1]
        routes[source] = target
    for path in (pending := list(old) if routes else []):
        depth = next((n for n in range(len(path), 0, -1) if path[:n] in routes), 0)
        pair = identical.get(routes[path[:depth]] + path[depth:]) if depth else None
        was, now = old[path].value, pair[3].value if pair else None
        if (
            pair
            and isinstance(was, Tensor)
            and isinstance(now, Tensor)
            and not unequal([(was, now)], context)
        ):
            del old[path], identical[pair[2]]
            old[pair[0]] = pair[1]
            pending.append(pair[0])
            found.append((path, pair[2]))
    return found


class Matched(NamedTuple):
    """How two sides' tensors correspond. `differing` have one name and other bytes."""

    identical: list[Pair]
    differing: list[Pair]
    renames: list[tuple[Path, Path]]


def match_tensors(old: Leaves, new: Leaves, pairs: list[Pair], context: ReadContext) -> Matched:
    """Find changed and renamed tensors, given the `pairs` that have one name on both sides."""
    numbers = unequal(
        [cast("tuple[AnyTensor, AnyTensor]", (p[1].value, p[3].value)) for p in pairs], context
    )
    differing = [pair for number, pair in enumerate(pairs) if number in numbers]
    displaced = _displaced(old, new, differing, context) if differing else []
    old |= {pair[0]: pair[1] for pair in displaced}
    new |= {pair[2]: pair[3] for pair in displaced}
    renames, parted = _take_renames(old, new, context), set()
    for before, _, after, _ in displaced:
        if before in old and after in new:
            del old[before], new[after]
        else:
            parted.add(after)
    identical = {pair[2]: pair for number, pair in enumerate(pairs) if number not in numbers}
    renames += _moved_with_siblings(old, identical, renames, context)
    return Matched(
        list(identical.values()),
        [pair for pair in differing if pair[2] not in parted],
        renames,
    )
