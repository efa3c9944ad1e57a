"""What `set` makes of a literal: it keeps the old value's type wherever that loses nothing."""

from msgspec.structs import replace

from graftd_daemon.core import dtypes
from graftd_daemon.core.edits.literals import encode
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, NumpyScalar, Python2String, Scalar, Symbol


def like(old: Node | None, value: object) -> Node:
    """A node for `value`, of the old node's type if that type can hold it."""
    kept = old and old.value
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else None
    if isinstance(kept, Scalar) and number is not None:
        if isinstance(kept.value, bool):
            value = bool(number) if number in (0, 1) else number
        elif isinstance(kept.value, float) and abs(number) <= 2**53:
            value = float(number)
        elif isinstance(kept.value, int) and isinstance(number, float) and number.is_integer():
            value = int(number)
    elif isinstance(kept, Scalar) and isinstance(kept.value, bytes) and isinstance(value, str):
        value = value.encode("utf-8", "surrogateescape")
    elif isinstance(kept, NumpyScalar) and (raw := encode(value, kept.dtype)) is not None:
        return Node(replace(kept, raw=raw))
    elif isinstance(kept, Python2String) and isinstance(value, str) and value.isascii():
        return Node(Python2String(value.encode()))
    elif isinstance(kept, Symbol) and isinstance(value, str) and _is_torch_constant(kept, value):
        return Node(Symbol("torch", value.removeprefix("torch.")))
    elif isinstance(kept, Container) and old is not None:
        return _like_container(old, kept, value)
    return from_python(value)


def _like_container(old: Node, kept: Container, value: object) -> Node:
    if kept.kind in ("list", "tuple") and not kept.type_name and isinstance(value, list | tuple):
        return from_python(list(value) if kept.kind == "list" else tuple(value))
    # A path or a device is its class called with strings, and takes one string just as well.
    rebuilt_from_text = kept.type_name.startswith("pathlib.") or kept.type_name == "torch.device"
    if kept.type_name == "torch.Size" and isinstance(value, list | tuple):
        fits, value = all(type(size) is int for size in value), tuple(value)
    else:
        fits = rebuilt_from_text and isinstance(value, str)
    if kept.kind == "call" and fits:
        argument = replace(from_python(value), slot=next(iter(old.children.values()), old).slot)
        return Node(replace(kept, identity=fresh()), {"0": argument})
    return from_python(value)


def _is_torch_constant(old: Symbol, text: str) -> bool:
    return old.module == "torch" and text.removeprefix("torch.") in dtypes.ITEM_SIZES
