"""The rule that gives each component of a pipeline the config rule of a model folder."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from graftd_daemon.core.edits.change import Change, Copy, Move, Put, Remove, Rewrite
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.hf import config_rule
from graftd_protocol.paths import Path

INDEX = "__model_index__"
_EMPTY = Node(None)


def _within(name: str, change: Change) -> Iterator[Change]:
    """A change as it looks from inside one component. These are read, and never applied."""

    def is_inside(path: Path) -> bool:
        return len(path) > 1 and path[0] == name

    touched = tuple(path[1:] for path in change.touched() if is_inside(path))
    if isinstance(change, Move | Copy):
        pairs = [(old, new) for old, new in change.pairs if is_inside(old)]
        if isinstance(change, Move):
            yield Remove(tuple(old[1:] for old, new in pairs if not is_inside(new)))
        yield replace(change, pairs=tuple((a[1:], b[1:]) for a, b in pairs if is_inside(b)))
        arrivals = [new for old, new in change.pairs if is_inside(new) and not is_inside(old)]
        if arrivals:
            yield Put(tuple((path[1:], _EMPTY) for path in arrivals))
    elif isinstance(change, Remove | Rewrite):
        yield replace(change, targets=touched)
    else:
        yield Put(tuple((path, _EMPTY) for path in touched))


def _apply_within(name: str, apply: Callable[[Change], Node], change: Change) -> Node:
    assert isinstance(change, Put)
    values = tuple(((name, *path), node) for path, node in change.values)
    return apply(replace(change, values=values)).children[name]


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    for name, node in root.children.items() if INDEX in trail.saved.children else ():
        before = trail.before.children.get(name, node)
        if before is node:
            continue
        inner = Trail(before, trail.saved.children.get(name, before))
        for tree, change in trail.applied:
            inner.applied += [(tree.children.get(name, _EMPTY), c) for c in _within(name, change)]
        config_rule.follow(inner, node, partial(_apply_within, name, apply))
