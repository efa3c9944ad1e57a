"""GGUF's metadata counts the blocks, and may have a list with an item for each."""

from collections.abc import Callable

from graftd_daemon.core import keys, literals, task, tree
from graftd_daemon.core.changes import Change, Put
from graftd_daemon.core.follow import stacks
from graftd_daemon.core.follow.trail import Trail
from graftd_daemon.core.tree import Node
from graftd_protocol import paths
from graftd_protocol.units import listed

_METADATA = "__metadata__"
_STACK = ("blk",)
# A list of another kind may happen to be as long as the model is deep.
_PER_LAYER = ("head_count", "head_count_kv", "feed_forward_length", "sliding_window_pattern")


def _setting(root: Node, name: str) -> object:
    node = tree.find(root, (_METADATA, name))
    try:
        return node and keys.to_python(node)
    except keys.NotLiteralError:
        return None


def block_count(root: Node) -> tuple[str, int] | None:
    """Its key and its value. None for one file of a split model, which has only some blocks."""
    name = f"{_setting(root, 'general.architecture')}.block_count"
    count, is_whole = _setting(root, name), _setting(root, "split.count") in (None, 0, 1)
    return (name, count) if type(count) is int and is_whole else None


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    table = root.children.get(_METADATA)
    if table is None or table is not trail.before.children.get(_METADATA):
        return
    if not (stated := block_count(root)) or _STACK not in stacks.touched(trail):
        return
    change = stacks.Restack(trail, root, _STACK)
    if not change.has_changed or change.old_count != stated[1]:
        return
    change.notice_gaps()
    settings: dict[str, object] = {stated[0]: change.count}
    for name in table.children:
        items = _setting(root, name) if name.rpartition(".")[2] in _PER_LAYER else None
        if isinstance(items, list) and len(items) == change.old_count:
            settings[name] = change.rearranged(name, items, _setting(trail.saved, name))
    settings = {name: value for name, value in settings.items() if value != _setting(root, name)}
    for name, value in settings.items():
        apply(Put((((_METADATA, name), literals.like(table.children[name], value)),), str(value)))
    if settings:
        said = listed([f"{name} = {value}" for name, value in settings.items()])
        task.notice(f"the metadata follows: {paths.printable(said)}")
