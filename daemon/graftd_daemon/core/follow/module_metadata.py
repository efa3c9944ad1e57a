"""A state dict's `_metadata` is keyed by module path, so it follows renames and removals.

Modules read their version from it while loading: a quantized Linear fails without its entry.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from graftd_daemon.core import keys, task, tree
from graftd_daemon.core.building import build, nested
from graftd_daemon.core.changes import Change, Copy, Move, Remove
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree import Node
from graftd_daemon.core.values import Container
from graftd_protocol import paths
from graftd_protocol.paths import Path

NAME = "_metadata"


def table_of(container: Node) -> Node | None:
    table = container.children.get(NAME)
    if table is None or not table.slot.hidden or not isinstance(table.value, Container):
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
    """`mv module/* /` moves the module itself, with its children that have no weights."""
    pairs = dict(pairs)
    arrivals: dict[tuple[Path, Path], int] = {}
    for source, target in pairs.items():
        if source[-1:] == target[-1:]:
            route = source[:-1], target[:-1]
            arrivals[route] = arrivals.get(route, 0) + 1
    for (parent, new_parent), count in arrivals.items():
        if count == len(tree.listing(tree.get(before, parent))):
            pairs[parent] = new_parent
    return pairs


def _holder(root: Node, directory: Path) -> tuple[Path, Node]:
    return tree.owner(root, (*directory, ""))


def follow(before: Node, after: Node, change: Change) -> Iterator[Change]:
    if not isinstance(change, Move | Copy | Remove):
        return
    sources = change.targets if isinstance(change, Remove) else [pair[0] for pair in change.pairs]
    holders = dict(tree.owner(before, source) for source in sources)
    holders = {home: node for home, node in holders.items() if table_of(node)}
    if not holders:
        return
    routes = {} if isinstance(change, Remove) else _with_emptied_parents(before, dict(change.pairs))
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
                task.notice(f"{paths.spell(new_home)} has no _metadata to hold module versions")
                drops += [entry] if module and isinstance(change, Move) else []
            elif (target := (*new_home, NAME, new_name or "(empty)")) != entry:
                (moves if module and isinstance(change, Move) else copies).append((entry, target))
    if drops:
        yield Remove(tuple(drops))
    if moves:
        yield Move(tuple(moves), overwrite=True)
    if copies:
        yield Copy(tuple(copies), overwrite=True)
