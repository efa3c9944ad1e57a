"""The deltas that an adapter's layers make to stored tensors."""

import struct
from collections.abc import Callable, Iterator
from math import isfinite, prod

from msgspec.structs import replace

from graftd_daemon.compute.merges.low_rank import Delta
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.core.tensor.derived import derived
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.geometry import indexed
from graftd_daemon.core.tensor.tensor import Shape, Tensor, dense
from graftd_daemon.models.adapters.adapter_keys import Located
from graftd_daemon.models.adapters.placement import Placement, Update
from graftd_daemon.models.hf.architecture import Shapes
from graftd_daemon.models.hf.loaded_weights import Piece
from graftd_protocol.errors import FormatError, UsageError

_ALL = slice(None)
_SETTLED_LAYOUT = (0, 22)  # since this PEFT at the latest, a stack's factors follow its module


def _reshaped(tensor: Tensor, *shape: int) -> Tensor:
    return derived(tensor, contents(tensor), tensor.dtype, shape)


def _permuted(tensor: Tensor, *axes: int) -> Tensor:
    shape, strides = (tuple(of[axis] for axis in axes) for of in (tensor.shape, tensor.strides))
    return replace(tensor, shape=shape, strides=strides)


def _transposed(delta: Delta) -> Delta:
    axes = (0, 2, 1) if len(delta.shape) == 3 else (1, 0)
    left, right = _permuted(delta.right, *axes), _permuted(delta.left, *axes)
    magnitude = delta.magnitude and _permuted(delta.magnitude, 1, 0)
    return replace(delta, left=left, right=right, magnitude=magnitude)


def _is_stack(update: Update) -> bool:
    return update.is_parameter and len(update.weight.shape) == 3


def _without_unit_kernel(shape: Shape) -> Shape:
    """Models differ in whether a projection is a linear layer or a convolution of size 1."""
    return shape[:2] if prod(shape[2:]) == 1 else shape


def _fitting_layouts(update: Update) -> set[bool]:
    """Whether the weight is transposed, as far as shapes tell: a square one fits both ways."""
    usual, shape = (update.layer.b[1].shape[0], *update.layer.a[1].shape[1:]), update.weight.shape
    shape = shape[1:] if _is_stack(update) else shape
    fits = {False} if _without_unit_kernel(shape) == _without_unit_kernel(usual) else set()
    fits |= {True} if len(usual) == 2 and shape == usual[::-1] else set()
    if not fits:
        raise UsageError(
            f"{update.weight.pieces[0].key} holds {list(shape)}, and the adapter's update for "
            f"{update.name} is {list(usual)}"
        )
    return fits


def _is_in_a_layer(key: str) -> bool:
    return any(map(str.isdecimal, key.split(".")))


def layouts(placement: Placement, shapes: Shapes) -> Iterator[bool]:
    """Say of each update whether its weight is [inputs, outputs].

    Shapes decide, then the model's code, and then the neighbours: PEFT records one layer's layout.
    """
    config = placement.config
    fitting = [_fitting_layouts(update) for update in placement.updates]
    shown: dict[bool, set[bool]] = {False: set(), True: set()}  # by matrices, and by stacks
    for update, fits in zip(placement.updates, fitting, strict=True):
        is_matrix = len(update.layer.a[1].shape) == 2 and not update.layer.is_embedding
        if len(fits) == 1 and is_matrix and _is_in_a_layer(update.weight.pieces[0].key):
            shown[_is_stack(update)] |= fits
    version = ((config and config.peft_version) or "").split(".")[:2]
    is_settled = tuple(int(part) for part in version if part.isdecimal()) >= _SETTLED_LAYOUT
    for update, fits in zip(placement.updates, fitting, strict=True):
        weight, key, seen = update.weight, update.weight.pieces[0].key, shown[_is_stack(update)]
        fused = shapes.get(".".join([*key.split(".")[:-2], "c_attn", "weight"]), ())
        stated = bool(config and config.fan_in_fan_out)
        if len(fits) == 1:
            yield True in fits
        elif update.layer.is_embedding:
            yield True
        elif weight.kind != "unknown" and (is_settled or not _is_stack(update)):
            yield weight.is_transposed
        elif not _is_in_a_layer(key):
            yield stated
        elif len(fused) == 2:  # GPT-2's is always oblong
            yield fused[0] < fused[1]
        elif len(seen) > 1 or (_is_stack(update) and not seen):
            raise UsageError(f"{key} is square, and its neighbours do not settle its layout")
        else:
            yield next(iter(seen), stated)


def _delta(update: Update, strength: float, borrow: Callable[[Located], Tensor]) -> Delta:
    """A layer's update, as [outputs, inputs]."""
    layer, rank = update.layer, update.rank
    a, b, scale = borrow(layer.a), borrow(layer.b), update.scale * strength
    if not isfinite(scale):
        raise FormatError(f"the scale of {update.name} is {scale}")
    if _is_stack(update):  # A has each matrix's rows together, and B deals its columns out in turn
        count = update.weight.shape[0]
        left = _permuted(_reshaped(b, b.shape[0], rank, count), 2, 0, 1)
        return Delta(left, _reshaped(a, count, rank, a.shape[1]), scale)
    for part in (layer.magnitude, layer.bias):
        if part and part[1].count != b.shape[0]:
            raise FormatError(
                f"{update.name} has {b.shape[0]} outputs, and the adapter's "
                f"{'.'.join(part[0][-2:])} for it is {list(part[1].shape)}"
            )
    magnitude = _reshaped(borrow(layer.magnitude), b.shape[0], 1) if layer.magnitude else None
    left, right = _reshaped(b, b.shape[0], rank), _reshaped(a, rank, a.count // rank)
    return Delta(left, right, scale, (), magnitude)


def _cut(delta: Delta, piece: Piece, name: str) -> Delta:
    """The part of a loaded weight's update that falls in one stored tensor."""
    if not piece.spans:
        return delta
    refusal = UsageError(f"graftd cannot follow {name} into {piece.key}, where it is stored")
    if len(piece.spans) != len(delta.shape):
        raise refusal
    *stack, rows, columns = piece.spans
    if rows.axis is None or columns.axis is None or any(span.axis for span in stack):
        raise refusal
    which = [span.start if span.axis is None else span.loaded for span in stack]
    magnitude = delta.magnitude
    if magnitude:
        by_row = magnitude.shape[1] == 1
        if (columns.length != delta.shape[1]) if by_row else (rows.length != delta.shape[0]):
            raise refusal  # its norms would span several tensors
        magnitude = indexed(magnitude, (rows.loaded, _ALL) if by_row else (_ALL, columns.loaded))
    starts = {span.axis: span.stored_start for span in piece.spans if span.axis is not None}
    part = Delta(
        indexed(delta.left, (*which, rows.loaded, _ALL)),
        indexed(delta.right, (*which, _ALL, columns.loaded)),
        delta.scale,
        tuple(starts[axis] for axis in sorted(starts)),
        magnitude,
    )
    return _transposed(part) if rows.axis > columns.axis else part


def deltas(
    update: Update, is_transposed: bool, strength: float, borrow: Callable[[Located], Tensor]
) -> Iterator[tuple[str, Delta]]:
    """Yield each stored key that a layer changes, with its delta."""
    weight, bias = update.weight, update.layer.bias
    if weight.obstacle:
        raise UsageError(
            f"transformers loads {update.name} from {weight.pieces[0].key} by {weight.obstacle}, "
            "which graftd cannot undo"
        )
    delta = _delta(update, strength, borrow)
    for piece in weight.pieces:
        yield piece.key, _cut(_transposed(delta) if is_transposed else delta, piece, update.name)
    if bias:
        if weight.pieces[0].spans:
            raise UsageError(f"graftd cannot follow the lora_bias of {update.name} to its place")
        one = dense(inline(struct.pack("<f", 1)), "float32", (1, 1))
        column = _reshaped(borrow(bias), bias[1].count, 1)
        yield weight.pieces[0].key.removesuffix("weight") + "bias", Delta(column, one, delta.scale)
