"""An optax optimizer keeps each of its moments in a tree with the parameters' names and shapes."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from graftd_daemon.core import task, tree
from graftd_daemon.core.changes import Change, Copy, Move, Remove
from graftd_daemon.core.follow import anatomy
from graftd_daemon.core.follow.trail import Trail
from graftd_daemon.core.regrouping import Regroup
from graftd_daemon.core.shaping import Resize, Shaping
from graftd_daemon.core.tensors import Shape
from graftd_daemon.core.tree import Node
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_PARAMETERS, _STATE = "params", "opt_state"


def _layout(node: Node) -> dict[Path, Shape]:
    return {path: tensor.shape for path, tensor in tree.tensors(node)}


def _mirrors(node: Node, path: Path, parameters: Node) -> Iterator[Path]:
    if node.children.keys() == parameters.children.keys() and _layout(node) == _layout(parameters):
        yield path
    else:
        for name, child in node.children.items():
            yield from _mirrors(child, (*path, name), parameters)


def _rebased(change: Change, old: Path, new: Path) -> Change | None:
    """The same change in another tree. None if it has no meaning there."""

    def moved(group: Iterable[Path]) -> tuple[Path, ...]:
        return tuple(new + path[len(old) :] for path in group)

    def is_inside(path: Path) -> bool:
        return path[: len(old)] == old and path != old

    if isinstance(change, Remove | Shaping):
        change = replace(change, init="zeros") if isinstance(change, Resize) else change
        targets = moved(filter(is_inside, change.targets))
        return replace(change, targets=targets) if targets else None
    if isinstance(change, Move | Copy):
        pairs = tuple(moved(pair) for pair in change.pairs if all(map(is_inside, pair)))
        return replace(change, pairs=pairs) if pairs else None
    if isinstance(change, Regroup):
        inside = [(a, b) for a, b in change.batches if all(map(is_inside, a + b))]
        batches = tuple((moved(sources), moved(targets)) for sources, targets in inside)
        return replace(change, batches=batches) if batches else None
    return None


def _follow(home: Path, trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    at, state = (*home, _PARAMETERS), (*home, _STATE)
    old, new = tree.get(trail.before, at), tree.find(root, at)
    old_state, new_state = tree.get(trail.before, state), tree.find(root, state)
    if new is None or new is old or new_state is None or new_state is not old_state:
        return  # the model is gone or untouched, or the command has edited the state itself
    mirrors, followed = list(_mirrors(old_state, state, old)), dict[str, None]()
    for mirror in mirrors:
        for change in filter(None, (_rebased(change, at, mirror) for change in trail.changes)):
            root, followed[paths.spell(mirror)] = apply(change), None
    if followed:
        task.notice(f"the optimizer follows: {listed(list(followed))}")
    if mirrors:
        is_stale = any(_layout(tree.get(root, mirror)) != _layout(new) for mirror in mirrors)
    else:
        has_moments = any(_layout(old_state).values())
        is_stale = has_moments and _layout(old) != _layout(new)
    if is_stale:
        task.notice(f"{paths.spell(state)} no longer matches the parameters, and may not load")


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    for home, node in anatomy.parts_of(trail.before):
        parameters = node.children.get(_PARAMETERS)
        if parameters and parameters.children and _STATE in node.children:
            _follow(home, trail, root, apply)
