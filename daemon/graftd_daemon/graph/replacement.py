"""What `replace` puts in a node's place: as like the old value as the user's words allow."""

import re
from math import prod

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.edits import literals
from graftd_daemon.core.limits import MAX_RANK
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import Repeated, inline
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape, dense
from graftd_daemon.graph.signals import Dim, Dims, Signal, exact
from graftd_daemon.graph.view import Port
from graftd_protocol.errors import UsageError

_DEFAULT_DTYPES = {bool: "bool", float: "float32", str: "string"}
_MOST_STRINGS = 1 << 20


def parse_shape(text: str) -> Dims:
    dims: list[Dim] = []
    for word in filter(None, re.split(r"[\s,]+", text.strip("[]() "))):
        if word in ("?", "-1", "None"):
            dims.append(None)
        elif re.fullmatch(r"[0-9]{1,18}|[A-Za-z_]\w*", word) and len(dims) < MAX_RANK:
            dims.append(int(word) if word[0].isdigit() else word)
        else:
            raise UsageError(f"{text!r} is not a shape; write it like ?,224,224,3 or batch,384")
    return tuple(dims)


def placeholder(port: Port, old: Signal, given: Signal) -> Signal:
    if not (given.dtype or old.dtype):
        raise UsageError(f"the dtype of {port} is unknown; give --dtype")
    return Signal(given.dtype or old.dtype, old.shape if given.shape is None else given.shape)


def _flattened(value: object) -> tuple[Shape, list[object]]:
    shape, items = list[int](), [value]
    while items and any(isinstance(item, list | tuple) for item in items):
        rows = [item for item in items if isinstance(item, list | tuple)]
        if len(rows) < len(items) or len(set(map(len, rows))) > 1:
            raise UsageError("the lists in that value are not all of one length")
        shape.append(len(rows[0]))
        items = [item for row in rows for item in row]
    return tuple(shape), items


def _filled_shape(port: Port, old: Signal, given: Signal) -> Shape:
    wanted = old.shape if given.shape is None else given.shape
    if (sizes := exact(wanted)) is not None:
        return sizes
    if given.shape is not None:
        raise UsageError("every size of a constant must be a number")
    sizes = tuple(size if isinstance(size, int) else 1 for size in wanted or ())
    progress.notice(
        f"{port} is {old}, so the constant has the shape {list(sizes)}; --shape sets another"
    )
    return sizes


def constant(port: Port, value: object, old: Signal, given: Signal) -> AnyTensor:
    own, items = _flattened(value)
    dtype = given.dtype or old.dtype or _DEFAULT_DTYPES.get(type(next(iter(items), 0)))
    if dtype is None:
        raise UsageError(f"the dtype of {port} is unknown; give --dtype")
    shape = own if own and given.shape is None else _filled_shape(port, old, given)
    if (own and prod(own) != prod(shape)) or prod(shape) >= 2**58:
        raise UsageError(f"that value does not make a constant of shape {list(shape)}")
    if dtype == strings.STRING and prod(shape) <= _MOST_STRINGS:
        texts = [str(item).encode("utf-8", "surrogateescape") for item in items]
        return strings.pack(texts if own else texts * prod(shape), shape)
    raw = literals.encode(value, dtype, own) if dtype in dtypes.ITEM_SIZES else None
    if raw is None:
        raise UsageError(f"{port} is {dtype}, which cannot hold {value!r:.80}")
    return dense(inline(raw) if own else Repeated(len(raw) * prod(shape), raw), dtype, shape)
