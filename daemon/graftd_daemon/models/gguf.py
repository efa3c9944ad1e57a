"""GGUF's metadata counts the blocks, and may have a list with an item for each."""

from collections.abc import Callable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import literals
from graftd_daemon.core.edits.change import Change, Put
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import layer_stacks
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_METADATA = "__metadata__"
_COUNTS: dict[Path, str] = {("blk",): "block_count", ("v", "blk"): "vision.block_count"}
_PER_LAYER = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.sliding_window_pattern",
    "feed_forward_length",
)


def _setting(root: Node, name: str) -> object:
    node = tree.find(root, (_METADATA, name))
    try:
        return node and keys.to_python(node)
    except keys.NotLiteralError:
        return None


def block_count(root: Node, stack: Path) -> tuple[str, int] | None:
    """Its key and its value. None for one file of a split model, which has only some blocks."""
    name = f"{_setting(root, 'general.architecture')}.{_COUNTS.get(stack)}"
    count, is_whole = _setting(root, name), _setting(root, "split.count") in (None, 0, 1)
    return (name, count) if type(count) is int and is_whole else None


def _follow(stack: Path, trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    change, stated = layer_stacks.Restack(trail, root, stack), block_count(root, stack)
    if not change.has_changed:
        return
    if stated is None or stated[1] != change.old_count:
        progress.warn(f"the metadata is left as it is; `set` its count of {paths.spell(stack)}")
        return
    table, scope = root.children[_METADATA], stated[0].removesuffix("block_count")
    change.notice_gaps()
    settings: dict[str, object] = {stated[0]: change.count}
    if type(dense := _setting(root, name := f"{scope}leading_dense_block_count")) is int:
        settings[name] = sum(source < dense for source in change.sources)
    for name in (scope + name for name in _PER_LAYER):
        items = _setting(root, name)
        if isinstance(items, list) and len(items) == change.old_count:
            settings[name] = change.rearranged(name, items, _setting(trail.saved, name))
    settings = {name: value for name, value in settings.items() if value != _setting(root, name)}
    for name, value in settings.items():
        apply(Put((((_METADATA, name), literals.like(table.children[name], value)),), str(value)))
    if settings:
        said = listed([f"{name} = {value}" for name, value in settings.items()])
        progress.notice(f"the metadata follows: {paths.printable(said)}")


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    table = root.children.get(_METADATA)
    if table and table is trail.before.children.get(_METADATA):
        for stack in (
            layer_stacks.touched(trail) if "general.architecture" in table.children else ()
        ):
            _follow(stack, trail, root, apply)
