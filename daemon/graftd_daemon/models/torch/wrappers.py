"""Tensor subclasses that wrap their data, such as DTensor, also state a dtype and a shape.

torch pickles one as a call with these arguments, and loads it without comparing the two:

    0  _rebuild_wrapper_subclass
    1  the class
    2  the class, dtype, shape, strides, offset, layout, device and requires_grad
    3  its attributes, which hold the real tensors
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.dtypes import COMPLEX_PARTS, FLOATS
from graftd_daemon.core.edits.change import Change, Put
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.tensor import Encoded, Shape, Tensor, contiguous_strides
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.children import differing, updated
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Scalar, Symbol
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_REBUILD = "_rebuild_wrapper_subclass"
_DTYPE, _SHAPE, _STRIDES, _OFFSET, _GRADIENT = (("2", field) for field in "12347")
_LOCAL = "_local_tensor"


class _Form(NamedTuple):
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def _stated(node: Node) -> _Form | None:
    """What a wrapper says that it is. None for any other node."""
    function = node.children.get("0")
    if function is None or not isinstance(function.value, Symbol):
        return None
    if function.value.name != _REBUILD or "1" not in node.children:
        return None
    dtype, shape = tree.find(node, _DTYPE), tree.find(node, _SHAPE)
    if not (dtype and isinstance(dtype.value, Symbol) and shape):
        return None
    values = (part.value for _, part in tree.walk(shape, hidden=True))
    sizes = (value.value for value in values if isinstance(value, Scalar))
    return _Form(dtype.value.name, tuple(size for size in sizes if isinstance(size, int)))


def _contents(node: Node, path: Path = ()) -> Iterator[tuple[Path, _Form]]:
    """The tensors in a wrapper. Another wrapper counts as one."""
    for name, child in node.children.items():
        value = child.value
        if isinstance(value, Tensor | Encoded):
            yield (*path, name), _Form(value.dtype, value.shape)
        elif form := _stated(child):
            yield (*path, name), form
        elif name != "_spec":  # a DTensor's mesh lists its ranks in a tensor
            yield from _contents(child, (*path, name))


def _distributed_form(stated: _Form, old: _Form, new: _Form) -> _Form | None:
    """A DTensor's new whole form; None if an axis that may be split over ranks changed."""
    if not len(stated.shape) == len(old.shape) == len(new.shape):
        return None
    sizes = list(zip(stated.shape, old.shape, new.shape, strict=True))
    if any(now != was and (was != whole or whole == 1) for whole, was, now in sizes):
        return None
    return _Form(new.dtype, tuple(whole if now == was else now for whole, was, now in sizes))


def _mirrored_form(stated: _Form, pairs: list[tuple[_Form, _Form]]) -> _Form | None:
    """The new form of the tensors that had the wrapper's own, if the others are in step."""
    forms = {new for old, new in pairs if old == stated}
    if len(forms) != 1:
        return None
    [form] = forms
    for old, new in pairs:
        # Any other, such as a mask or a scale, may only be reshaped along with them.
        shape = form.shape if old.shape == stated.shape else old.shape
        is_left_behind = bool(old.shape) and old.shape != stated.shape != form.shape
        if old != stated and (new != (old.dtype, shape) or is_left_behind):
            return None
    return form


def _with(node: Node, path: Path, new: Node) -> Node:
    """`node` with another value at `path`, if it has one there.

    The containers on the way become its own, since wrappers share their specs.
    """
    if not path:
        return replace(node, value=new.value, children=new.children)
    if path[0] not in node.children or not isinstance(node.value, Container):
        return node
    children = {**node.children, path[0]: _with(node.children[path[0]], path[1:], new)}
    return replace(node, value=replace(node.value, identity=fresh()), children=children)


def _restated(node: Node, form: _Form, spec: Path | None) -> Node:
    dtype = Node(Symbol("torch", form.dtype))
    shape, strides = from_python(form.shape), from_python(contiguous_strides(form.shape))
    fields: dict[Path, Node] = {_DTYPE: dtype, _SHAPE: shape, _STRIDES: strides}
    fields[_OFFSET] = from_python(0)
    if form.dtype not in FLOATS and form.dtype not in COMPLEX_PARTS:
        fields[_GRADIENT] = from_python(False)
    if spec is not None:
        meta = (*spec, "tensor_meta")
        is_size = tree.find(node, (*meta, "0", "0", "0")) is not None  # and not a plain tuple
        fields[(*meta, "0", "0") if is_size else (*meta, "0")] = shape
        fields |= {(*meta, "1"): strides, (*meta, "2"): dtype, (*spec, "_hash"): from_python(None)}
    result = node
    for path, value in fields.items():
        result = _with(result, path, value)
    return replace(result, value=node.value)


def _followed(path: Path, stated: _Form, before: Node, after: Node) -> Node:
    """The wrapper `after`, stating what it now holds."""
    old, new = dict(_contents(before)), dict(_contents(after))
    if old == new or _stated(after) != stated:  # the second is an edit of the statement itself
        return after
    kind = before.children["1"].value
    name = kind.name if isinstance(kind, Symbol) else "tensor subclass"
    local = next((at for at in old if at[-1] == _LOCAL), None) if name == "DTensor" else None
    if not old.keys() <= new.keys():
        form = None
    elif local:
        form = _distributed_form(stated, old[local], new[local])
    else:
        form = _mirrored_form(stated, [(old[at], new[at]) for at in old])
    if form is None:
        raise UsageError(
            f"{paths.spell(path)} is a {name} of {stated}, and graftd cannot tell what it would "
            "be with these tensors inside it; leave it out, or export those tensors on their own"
        )
    if form == stated:
        return after
    if local is None:
        progress.warn(
            f"each {name} states its new dtype and shape, but its attributes are as they were"
        )
    elif old[local].shape != stated.shape:
        progress.warn(
            "this is one rank's part of a DTensor; make the same edit in the others' files"
        )
    return _restated(after, form, local and (*local[:-1], "_spec"))


def _identity(node: Node) -> int | None:
    return node.value.identity if isinstance(node.value, Container) else None


def _visit(path: Path, before: Node, after: Node, outermost: list[tuple[Path, Node]]) -> Node:
    """`after`, with the wrappers at or below it restated. They are added to `outermost`."""
    stated = _stated(before) if before.value else None
    changes: dict[str, Node | None] = {}
    for name in differing(before.children, after.children):
        old, new = before.children.get(name), after.children.get(name)
        if old and new and old.children:
            found = _visit((*path, name), old, new, [] if stated else outermost)
            if found is not new:
                changes[name] = found
    result = replace(after, children=updated(after.children, changes)) if changes else after
    # A wrapper that took another's place came whole.
    if stated and _identity(after) == _identity(before):
        result = _followed(path, stated, before, result)
    if stated and result is not after:
        outermost.append((path, result))
    return result


def restated(before: Node, after: Node) -> Node:
    """`after`, whose wrappers state what was done to their tensors since `before`."""
    return _visit((), before, after, [])


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    wrappers: list[tuple[Path, Node]] = []
    _visit((), trail.before, root, wrappers)
    if wrappers:
        apply(Put(tuple(wrappers), "a wrapper of the new dtype and shape"))
