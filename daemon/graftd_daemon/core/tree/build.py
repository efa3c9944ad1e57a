"""Turn a container's keys and values into a node: every reader ends here."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from sys import intern
from typing import cast

from msgspec.structs import replace

from graftd_daemon.core.limits import MAX_KEY_SEGMENTS
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import ITEM, NO_CHILDREN, Node, Slot
from graftd_daemon.core.values import Container, Scalar, Value, new_dict

# A key's spelling, its value, the value's children if it is a container, and its slot.
Entry = tuple[str, Value | None, Mapping[str, Node], Slot]

_EMPTY_KEY = Node(Scalar(""))
_MANY = 32


def key_name(key: Node) -> str:
    """The name that stands for a key which is not a plain string."""
    if isinstance(key.value, Scalar) and isinstance(key.value.value, str):
        return key.value.value or "(empty)"
    return brief(key, 200)


def build(container: Container, given: Iterable[Entry]) -> Node:
    """Split string keys into directories, and give every entry a name of its own."""
    entries = list(given)
    separator = container.separator
    # `n.x` cannot go below `n` if `n` is itself a container: its entries are already there.
    closed = {entry[0] for entry in entries if type(entry[1]) is Container and not entry[3].key}
    top: dict[str, Node] = {}
    directories: dict[str, dict[str, Node]] = {}
    late: list[tuple[int, Entry]] = []
    irregular = False
    all_split = _all_split([entry[0] for entry in entries], separator, closed)

    def directory(prefix: str) -> dict[str, Node]:
        assert separator
        above, found, name = prefix.rpartition(separator)
        siblings = (directories.get(above) or directory(above)) if found else top
        return directories.setdefault(prefix, _below(siblings, name))

    for rank, entry in enumerate(entries):
        key, value, children, slot = entry
        if not key or (slot is not ITEM and (slot.key or slot.hidden or (slot.role and separator))):
            late.append((rank, entry))
            continue
        siblings, name = top, key
        if separator and separator in key:
            if all_split or _splits(key, separator, closed):
                # Most modules have a key or two, so only the directories above them are noted.
                pieces = key.rsplit(separator, 2)
                if len(pieces) == 3:
                    siblings = directories.get(pieces[0]) or directory(pieces[0])
                siblings, name = _below(siblings, pieces[-2]), pieces[-1]
            else:
                irregular = True
        if children and type(value) is not Container:
            children = dict(children)  # longer keys may join them
        if siblings and (earlier := siblings.get(name)) is not None:
            if earlier.value is not None and earlier.slot.role != slot.role:
                late.append((rank, entry))
                continue
            if earlier.value is not None:
                rank = earlier.rank  # a repeated key keeps its place and takes the last value
            if earlier.children and type(earlier.value) is not Container:
                children = earlier.children
        siblings[intern(name)] = Node(value, children, rank, slot)

    # String keys own their names. Everything else takes a suffix if its name is in use.
    for rank, (key, value, children, slot) in late:
        if not key and not slot.key:
            slot = replace(slot, key=_EMPTY_KEY)
        name = plain = key_name(slot.key) if slot.key else key
        if name in top:
            irregular = True
            label = slot.key.value.type_label() if slot.key and slot.key.value else slot.role
            name = f"{plain}~{label}"
            if name in top:
                name = f"{name}{rank}"
            while name in top:
                name += "~"
            slot = replace(slot, key=slot.key or Node(Scalar(key)))
        top[name] = Node(value, children, rank, slot)
    return Node(replace(container, irregular=True) if irregular else container, top)


def _below(siblings: dict[str, Node], name: str) -> dict[str, Node]:
    """The children of a directory that `build` is filling, which is made if need be."""
    node = siblings.get(name)
    if node is not None and node.children:
        return cast("dict[str, Node]", node.children)
    children: dict[str, Node] = {}
    node = Node(None, children) if node is None else replace(node, children=children)
    siblings[intern(name)] = node  # each layer repeats the same few names
    return children


def _all_split(keys: list[str], separator: str | None, closed: set[str]) -> bool:
    """Whether `_splits` holds for every one of many keys, found in a few passes over their text."""
    if not separator or len(keys) < _MANY or len(closed) > _MANY:
        return False
    text = "\0".join(["", *keys, ""])
    signs = (separator * 2, separator + "\0", *(f"\0{start}{separator}" for start in ("", *closed)))
    deepest = max(map(str.count, keys, repeat(separator)))
    return deepest < MAX_KEY_SEGMENTS and not any(sign in text for sign in signs)


def _splits(key: str, separator: str, closed: set[str]) -> bool:
    if key.startswith(separator) or key.endswith(separator) or separator * 2 in key:
        return False
    if len(key) > MAX_KEY_SEGMENTS and key.count(separator) >= MAX_KEY_SEGMENTS:
        return False
    while closed and key:
        key = key.rpartition(separator)[0]
        if key and key in closed:
            return False
    return True


def leaf(key: str, value: Value, slot: Slot = ITEM) -> Entry:
    return key, value, NO_CHILDREN, slot


def nested(key: str, node: Node, slot: Slot = ITEM) -> Entry:
    return key, node.value, node.children, slot


def sequence(container: Container, items: Iterable[Node], slot: Slot = ITEM) -> Node:
    children = {
        str(rank): Node(item.value, item.children, rank, slot) for rank, item in enumerate(items)
    }
    return Node(container, children)


def from_python(value: object, separator: str | None = ".") -> Node:
    """The tree of a literal: scalars, and lists, tuples and dicts of them."""
    if isinstance(value, dict):
        return build(
            new_dict(separator),
            (
                nested(key, from_python(item, separator))
                if isinstance(key, str)
                else nested("", from_python(item, separator), Slot(key=from_python(key)))
                for key, item in value.items()
            ),
        )
    if isinstance(value, list | tuple):
        container = Container(type(value).__name__, fresh())
        return sequence(container, (from_python(item, separator) for item in value))
    if isinstance(value, set | frozenset):
        container = Container(type(value).__name__, fresh())
        return sequence(container, map(from_python, value), Slot(hidden=True))
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        return Node(Scalar(value))
    raise TypeError(f"{type(value).__name__} is not a literal")
