"""Whether two values that are not tensors are the same."""

import hashlib
from math import isfinite

from msgspec.structs import astuple

from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, stream
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Blob, Container, NumpyScalar, Python2String, Scalar


def _essence(value: object) -> object:
    """A form of a value that compares equal across files, without identities."""
    if isinstance(value, Node) and isinstance(value.value, Container):
        parts = [(name, _essence(child)) for name, child in value.children.items()]
        is_set = value.value.kind in ("set", "frozenset")
        return value.value.type_label(), sorted(repr(p[1]) for p in parts) if is_set else parts
    if isinstance(value, Node):
        return _essence(value.value), [(n, _essence(c)) for n, c in value.children.items()]
    if isinstance(value, Data):
        digest = hashlib.sha256()
        for chunk in stream(value, "a value", ReadContext(verify_checksums=False)):
            digest.update(chunk)
        return digest.digest()
    if essence := getattr(value, "essence", None):
        return _essence(essence())
    if isinstance(value, Stored):
        fields = zip(value.__struct_fields__, astuple(value), strict=True)
        return type(value), [_essence(field) for name, field in fields if name != "identity"]
    if isinstance(value, tuple):
        return [_essence(item) for item in value]
    return "nan" if value != value else value


def is_identical(old: Node | None, new: Node | None) -> bool:
    """Whether two nodes and everything below them are the same, bit for bit."""
    return old is new or _essence(old) == _essence(new)


def is_same_value(old: Node, new: Node, atol: float, rtol: float) -> bool:
    before, after = old.value, new.value
    if isinstance(before, Container) and isinstance(after, Container) and before.is_directory:
        return after.is_directory
    plain = Scalar | NumpyScalar | Python2String
    if isinstance(before, plain) and isinstance(after, plain):
        a, b = keys.to_python(old), keys.to_python(new)
        if isinstance(a, float) and isinstance(b, float) and isfinite(a):
            return abs(b - a) <= atol + rtol * abs(a)
        return type(a) is type(b) and (a == b or (a != a and b != b))
    if isinstance(before, Container) or isinstance(after, Container):
        return (before is after and old.children is new.children) or _essence(old) == _essence(new)
    if isinstance(before, Blob) and isinstance(after, Blob) and before.data is after.data:
        return True
    return before is after or (type(before) is type(after) and _essence(before) == _essence(after))
