"""A state dict's `_metadata` is keyed by module path, so it follows renames and removals.

Modules read their version from it while loading: a quantized Linear fails without its entry.
"""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Copy, Move, Put, Remove
from graftd_daemon.core.edits.graft import Graft
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, nested
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.core.values import Container
from graftd_protocol import paths
from graftd_protocol.paths import Path

NAME = "_metadata"


def table_of(container: Node) -> Node | None:
    table = container.children.get(NAME)
    if table is None or not table.slot.hidden or not is_kind(table, "dict"):
        return None
    return table


def _modules(container: Node) -> dict[Path, str]:
    """Each module's path, with the name of its entry."""
    table = table_of(container)
    if table is None:
        return {}
    texts = {name: keys.key_text((name,), child) for name, child in table.children.items()}
    return {tuple(text.split(".")) if text else (): name for name, text in texts.items()}


def rebased(container: Node, prefix: Path) -> Node | None:
    """The table for the modules below `prefix`, as if that module had been saved alone."""
    table = table_of(container)
    if table is None:
        return None
    assert isinstance(table.value, Container)
    kept = (
        nested(".".join(module[len(prefix) :]), table.children[name])
        for module, name in _modules(container).items()
        if module[: len(prefix)] == prefix
    )
    node = build(replace(table.value, identity=fresh()), kept)
    return replace(node, rank=table.rank, slot=table.slot)


def _with_emptied_parents(before: Node, pairs: dict[Path, Path]) -> dict[Path, Path]:
    """Add a move for each module whose entries all moved, as in `mv module/* /`."""
    pairs, latest = dict(pairs), pairs
    arrivals: Counter[tuple[Path, Path]] = Counter()
    while latest:
        routes = [(s[:-1], t[:-1]) for s, t in latest.items() if s and s[-1:] == t[-1:]]
        arrivals.update(routes)
        latest = {
            parent: new_parent
            for parent, new_parent in dict.fromkeys(routes)
            if parent not in pairs
            and arrivals[parent, new_parent] == len(tree.listing(tree.get(before, parent)))
        }
        pairs |= latest
    return pairs


def _holder(root: Node, directory: Path) -> tuple[Path, Node]:
    return tree.owner(root, (*directory, ""))


def carried(other: Node, pairs: list[tuple[Path, Path]]) -> tuple[tuple[Path, Node], ...]:
    """Another checkpoint's entries for the modules that are copied, by each one's new path."""
    routes, found = dict(pairs), []
    for home, holder in dict(_holder(other, source) for source in routes).items():
        for module, name in _modules(holder).items():
            path = home + module
            for depth in (depth for depth in range(len(path) + 1) if path[:depth] in routes):
                entry = holder.children[NAME].children[name]
                found.append((routes[path[:depth]] + path[depth:], entry))
    return tuple(found)


def _grafted(after: Node, versions: tuple[tuple[Path, Node], ...]) -> Iterator[Change]:
    values = []
    for path, entry in versions:
        home, holder = _holder(after, path)
        if table_of(holder) and path != home:
            values.append(((*home, NAME, ".".join(path[len(home) :])), entry))
    if values:
        yield Put(tuple(values), "its module's version")


def follow(before: Node, after: Node, change: Change) -> Iterator[Change]:
    if isinstance(change, Graft):
        yield from _grafted(after, change.versions)
    if not isinstance(change, Move | Copy | Remove):
        return
    sources = change.targets if isinstance(change, Remove) else [pair[0] for pair in change.pairs]
    holders = dict(tree.owner(before, source) for source in sources)
    holders = {home: node for home, node in holders.items() if table_of(node)}
    if not holders:
        return
    routes = {} if isinstance(change, Remove) else _with_emptied_parents(before, dict(change.pairs))
    if len(routes) <= len(sources) and all(
        not tree.get(before, source).children and tree.find(after, source[:-1])
        for source in sources
    ):
        return  # only tensors moved, and every module is where it was
    removed = set(sources) if isinstance(change, Remove) else set()
    moves: list[tuple[Path, Path]] = []
    copies: list[tuple[Path, Path]] = []
    drops: list[Path] = []
    for home, holder in holders.items():
        now = tree.find(after, home)
        if now is None or table_of(now) is not table_of(holder):
            continue
        for module, name in _modules(holder).items():
            entry, path = (*home, NAME, name), home + module
            prefixes = [path[:depth] for depth in range(len(path), len(home) - 1, -1)]
            source = next((prefix for prefix in prefixes if prefix in routes), None)
            if source is None:
                if not isinstance(change, Copy) and any(
                    prefix in removed
                    or (tree.find(before, prefix) and not tree.find(after, prefix))
                    for prefix in prefixes
                ):
                    drops.append(entry)
                continue
            new_home, new_holder = _holder(after, routes[source])
            new_name = ".".join((routes[source] + path[len(source) :])[len(new_home) :])
            if table_of(new_holder) is None:
                progress.warn(f"{paths.spell(new_home)} has no _metadata to hold module versions")
                drops += [entry] if module and isinstance(change, Move) else []
            elif (target := (*new_home, NAME, new_name or "(empty)")) != entry:
                (moves if module and isinstance(change, Move) else copies).append((entry, target))
    if drops:
        yield Remove(tuple(drops))
    if moves:
        yield Move(tuple(moves), overwrite=True)
    if copies:
        yield Copy(tuple(copies), overwrite=True)


def is_all_that_changes(change: Change) -> bool:
    """Whether a change touches nothing but entries of the table."""
    return all(NAME in path[:-1] for path in change.touched())
