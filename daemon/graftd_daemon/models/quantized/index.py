"""The groups of a tree, found once for each root.

An edit shares most nodes with the root before it, so only what differs is looked at again.
"""

from collections.abc import Iterable
from functools import cached_property

from msgspec.structs import replace

from graftd_daemon.core.tree.children import differing, updated
from graftd_daemon.core.tree.node import NO_CHILDREN, Node
from graftd_daemon.core.values import Container
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.recognition import recognise, stem_of
from graftd_daemon.models.quantized.settings import METADATA, Settings, settings_at
from graftd_daemon.models.quantized.site import Site
from graftd_protocol.paths import Path

_ROOTS_KEPT = 6
_NO_SETTINGS = Settings()


class _Index:
    """What a directory holds. Only those with some sign of quantization below them have one."""

    def __init__(
        self, node: Node, stems: list[str], own: list[Group], below: dict[str, "_Index"]
    ) -> None:
        self.node, self.stems, self.own, self.below = node, stems, own, below

    def collect(self, found: dict[Path, Group]) -> dict[Path, Group]:
        found.update((group.path, group) for group in self.own)
        for index in self.below.values():
            index.collect(found)
        return found

    @cached_property
    def groups(self) -> dict[Path, Group]:
        return self.collect({})

    @cached_property
    def logical(self) -> Node:
        children = self.node.children
        changes: dict[str, Node | None] = {
            name: index.logical
            for name, index in self.below.items()
            if index.logical is not children[name]
        }
        for group in self.own:
            codes = children[group.names[0]]
            changes |= dict.fromkeys(group.names)
            changes[group.path[-1]] = replace(codes, value=group.tensor, children=NO_CHILDREN)
        return replace(self.node, children=updated(children, changes)) if changes else self.node


def _scan(
    node: Node, path: Path, settings: Settings, before: Node | None, old: _Index | None
) -> _Index | None:
    """Index a directory. `old` is the index of `before`, which was there until an edit."""
    children = node.children
    if CONFIG in children or METADATA in children or before is not None:
        outer, settings = settings, settings_at(node, settings)
        if before is not None and settings != settings_at(before, outer):
            before = old = None
    stems = dict.fromkeys(old.stems) if old else {}
    below = dict(old.below) if old else {}
    for name in children if before is None else differing(before.children, children):
        child, earlier = children.get(name), below.pop(name, None) if below else None
        if child is None or child.slot.hidden:
            continue
        if stem := stem_of(name, child, settings):
            stems[stem] = None
        if child.children and stem != name:
            was = before and before.children.get(name)
            if was and (was.slot.hidden or stem_of(name, was, settings) == name):
                was = None  # it was not looked into
            if index := _scan(child, (*path, name), settings, was, earlier):
                below[name] = index
    if not stems and not below:
        return None
    own, taken = [], set[str]()
    for stem in sorted(stems, key=lambda stem: stem != "weight"):
        group = recognise(Site(path, node, stem, settings))
        if group and taken.isdisjoint(group.names):
            own.append(group)
            taken.update(group.names)
    return _Index(node, list(stems), own, below)


_recent: list[tuple[Node, _Index | None]] = []  # the latest first


def _identity(root: Node) -> int | None:
    return root.value.identity if isinstance(root.value, Container) else None


def _index(root: Node) -> _Index | None:
    recent = list(_recent)
    for known, index in recent:
        if known is root:
            return index
    relatives = (entry for entry in recent if _identity(entry[0]) == _identity(root))
    index = _scan(root, (), _NO_SETTINGS, *next(relatives, (None, None)))
    _recent[:] = [(root, index), *recent[: _ROOTS_KEPT - 1]]
    return index


def forget() -> None:
    """Drop what is cached, which would keep the files of a closed checkpoint open."""
    _recent.clear()


def keep_only(roots: Iterable[Node]) -> None:
    """Drop the trees that are no version of these, such as one that `diff` read."""
    identities = set(map(_identity, roots))
    _recent[:] = [entry for entry in list(_recent) if _identity(entry[0]) in identities]


def groups(root: Node) -> dict[Path, Group]:
    """Every quantized weight, by its logical path. The dict is shared: do not change it."""
    index = _index(root)
    return index.groups if index else {}


def group_at(root: Node, path: Path) -> Group | None:
    """The group that has this logical path, or that the stored entry at this path is a part of."""
    index = _index(root)
    for name in path:
        if index is None:
            break
        for group in index.own:
            if name == group.path[-1] or name in group.names:
                return group
        index = index.below.get(name)
    return None


def groups_under(root: Node, path: Path) -> list[Group]:
    """The groups in a directory, or the one that `path` names or is a part of."""
    if group := group_at(root, path):
        return [group]
    index = _index(root)
    for name in path:
        index = index and index.below.get(name)
    return list(index.collect({}).values()) if index else []


def logical(root: Node) -> Node:
    """The tree with each group as one `Encoded` leaf. It is `root` itself if there are none."""
    index = _index(root)
    return index.logical if index else root


def unknown_method(root: Node) -> str | None:
    """The scheme that the config names, if graftd cannot decode it."""
    settings = settings_at(root, _NO_SETTINGS)
    return settings.method if settings.is_unknown else None
