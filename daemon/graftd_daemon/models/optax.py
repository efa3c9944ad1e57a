"""The trees beside Flax's `params` that go by its names: optax's moments, and `batch_stats`."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Copy, Move, Remove
from graftd_daemon.core.edits.graft import Graft
from graftd_daemon.core.edits.reshape import Resize, Shaping
from graftd_daemon.core.edits.split_concat import Regroup
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.tensor import Shape, Tensor
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.models import anatomy
from graftd_daemon.models.norm_statistics import FLAX_COLLECTION
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_PARAMETERS, _STATE = "params", "opt_state"
_PLACEHOLDER = (1,)  # Adafactor's, for the moments that a parameter does not use


def _is_mirror(node: Node, parameters: Node) -> bool:
    """Whether a tree has the parameters' keys. An empty dict stands for what is masked out."""
    return node.children.keys() == parameters.children.keys() and all(
        _is_mirror(child, parameters.children[name])
        for name, child in node.children.items()
        if child.children or not is_kind(child, "dict")
    )


def _mirrors(node: Node, path: Path, parameters: Node) -> Iterator[Path]:
    if _is_mirror(node, parameters):
        yield path
    else:
        for name, child in node.children.items():
            yield from _mirrors(child, (*path, name), parameters)


def _shape(root: Node, path: Path) -> Shape | None:
    node = tree.find(root, path)
    return node.value.shape if node and isinstance(node.value, Tensor) else None


def _rebased(change: Change, model: tuple[Node, Path], mirror: tuple[Node, Path]) -> Change | None:
    """Translate a change from `model` to `mirror`, each a tree and a place, where it applies."""
    (before, old), (root, new) = model, mirror

    def moved(group: Iterable[Path]) -> tuple[Path, ...]:
        return tuple(new + path[len(old) :] for path in group)

    def is_inside(path: Path) -> bool:
        return path[: len(old)] == old

    def is_there(path: Path) -> bool:
        return is_inside(path) and tree.find(root, *moved([path])) is not None

    def is_alike(path: Path) -> bool:
        return is_inside(path) and _shape(root, *moved([path])) == _shape(before, path)

    if isinstance(change, Remove | Shaping):
        targets = moved(
            filter(is_there if isinstance(change, Remove) else is_alike, change.targets)
        )
        change = replace(change, init="zeros") if isinstance(change, Resize) else change
        return replace(change, targets=targets) if targets else None
    if isinstance(change, Move | Copy):
        pairs = tuple(moved((a, b)) for a, b in change.pairs if is_there(a) and is_inside(b))
        return replace(change, pairs=pairs) if pairs else None
    if isinstance(change, Regroup):
        found = [(a, b) for a, b in change.batches if all([*map(is_alike, a), *map(is_inside, b)])]
        batches = tuple((moved(sources), moved(targets)) for sources, targets in found)
        return replace(change, batches=batches) if batches else None
    return None


def _fits(root: Node, mirror: Path, at: Path, trail: Trail) -> bool:
    return _is_mirror(tree.get(root, mirror), tree.get(root, at)) and all(
        _shape(root, mirror + path[len(at) :]) in (new.shape, None, _PLACEHOLDER)
        for path, _, new in trail.reshaped(root)
        if path[: len(at)] == at
    )


def _follow(home: Path, trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    at, state = (*home, _PARAMETERS), (*home, _STATE)
    old, new = tree.get(trail.before, at), tree.find(root, at)
    old_state, new_state = tree.get(trail.before, state), tree.find(root, state)
    if new is None or new is old or new_state is not old_state:
        return  # the model is gone or untouched, or the command has edited the state itself
    mirrors, followed = list(_mirrors(old_state, state, old)), dict[str, None]()
    for mirror in mirrors:
        for before, change in trail.applied:
            if alike := _rebased(change, (before, at), (root, mirror)):
                root, followed[paths.spell(mirror)] = apply(alike), None
    if followed:
        progress.notice(f"the optimizer follows: {listed(list(followed))}")
    if mirrors:
        is_stale = not all(_fits(root, mirror, at, trail) for mirror in mirrors)
    else:
        has_moments = any(tensor.shape for _, tensor in tree.tensors(old_state))
        is_stale = has_moments and (not _is_mirror(new, old) or bool(trail.reshaped(root)))
    if is_stale:
        progress.warn(f"{paths.spell(state)} no longer matches the parameters, and may not load")


def _follow_statistics(
    home: Path, trail: Trail, root: Node, apply: Callable[[Change], Node]
) -> Node:
    at, mirror = (*home, _PARAMETERS), (*home, FLAX_COLLECTION)
    old = tree.get(trail.before, mirror)
    if tree.find(root, at) is None or tree.find(root, mirror) is not old:
        return root
    norms = {at + path[:-1] for path, _ in tree.tensors(old)}
    left = False
    for before, change in trail.applied:
        if isinstance(change, Remove | Move | Copy):
            if alike := _rebased(change, (before, at), (root, mirror)):
                root = apply(alike)
                progress.notice(f"{paths.spell(mirror)} follows")
        elif isinstance(change, Graft | Shaping):
            reached = set(change.touched())
            left |= any(norm[:n] in reached for norm in norms for n in range(len(norm) + 1))
            left |= any(path[:-1] in norms for path in reached)
    if left:
        progress.warn(f"{paths.spell(mirror)} is left as it is, and may not suit the edited norms")
    return root


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    for home, node in anatomy.parts_of(trail.before):
        parameters = node.children.get(_PARAMETERS)
        if parameters and parameters.children and FLAX_COLLECTION in node.children:
            root = _follow_statistics(home, trail, root, apply)
        if parameters and parameters.children and _STATE in node.children:
            _follow(home, trail, root, apply)
