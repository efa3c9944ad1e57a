"""From paths back to keys and values, as the framework spells them."""

from graftd_daemon.core import tree
from graftd_daemon.core.limits import MAX_LITERAL_DEPTH
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, NumpyScalar, Python2String, Scalar
from graftd_protocol.paths import Path


class NotLiteralError(Exception):
    """A node holds something that has no literal, such as a tensor or an object."""


def separator_of(node: Node) -> str:
    return (node.value.separator if isinstance(node.value, Container) else None) or "."


def key_text(relative: Path, node: Node, separator: str = ".") -> str:
    """An entry's key as text. `relative` is its path below its container."""
    key = node.slot.key
    if key is not None and isinstance(key.value, Scalar) and isinstance(key.value.value, str):
        return separator.join((*relative[:-1], key.value.value))
    return separator.join(relative)


def key_of(relative: Path, node: Node, container: Node) -> object:
    """An entry's key as a Python value; its name, if the key is no literal."""
    if isinstance(container.value, Container) and container.value.is_sequence:
        return int(relative[0]) if relative[0].isdecimal() else relative[0]
    if node.slot.key is not None:
        try:
            return to_python(node.slot.key)
        except NotLiteralError:
            pass
    return separator_of(container).join(relative)


def keys_along(root: Node, path: Path) -> list[object]:
    """The keys that lead from the root to `path`, one for each container on the way."""
    keys: list[object] = []
    container, node, start = root, root, 0
    for end, name in enumerate(path, 1):
        node = node.children[name]
        if isinstance(node.value, Container) or end == len(path):
            keys.append(key_of(path[start:end], node, container))
            container, start = node, end
    return keys


def label(root: Node, path: Path) -> str:
    """A tensor's name in a message, as its framework would spell it."""
    return separator_of(root).join(path)


def dotted(root: Node, path: Path) -> str:
    """The key that `path` would have if all nesting below `root` were flattened."""
    return ".".join(map(str, keys_along(root, path)))


def to_python(node: Node, levels: int = MAX_LITERAL_DEPTH) -> object:
    """The literal that a node holds. Classes of containers are not kept."""
    value = node.value
    if isinstance(value, Scalar):
        return value.value
    if isinstance(value, Python2String):
        return value.text
    if isinstance(value, NumpyScalar):
        return value.item()
    if value is not None and not (isinstance(value, Container) and value.is_directory):
        raise NotLiteralError(value.type_label())
    if not levels:
        raise NotLiteralError("a value that is nested too deeply")
    items = [entry for entry in tree.entries(node) if not entry[1].slot.hidden]
    if value is not None and value.is_sequence:
        elements = [to_python(child, levels - 1) for _, child in items]
        return elements if value.kind == "list" else tuple(elements)
    try:
        return {
            key_of(relative, child, node): to_python(child, levels - 1) for relative, child in items
        }
    except TypeError:
        raise NotLiteralError("unhashable key") from None


def transient_buffers(node: Node) -> set[object]:
    """The buffers that a pickled module leaves out of its state dict."""
    names = node.children.get("_non_persistent_buffers_set")
    if names is None or not names.slot.hidden:
        return set()
    values = [child.value for _, child in tree.walk(names, hidden=True)]
    return {value.value for value in values if isinstance(value, Scalar)}
