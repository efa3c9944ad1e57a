"""A tensor as torch or NumPy prints it, reading only the elements that are shown.

Asking torch would cost the seconds that it takes to import. A test holds the two to one output.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import to_array
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor

_ABBREVIATE_ABOVE = 1000
_EDGE = 3
_WIDTH = 80
_MOST_SHOWN = 1 << 20
_PREFIX = "tensor("


def _shown(tensor: Tensor, context: ReadContext) -> tuple[NDArray[Any], list[bool]]:
    """The elements to print, and along which axes a middle was left out."""
    cut = [tensor.count > _ABBREVIATE_ABOVE and size > 2 * _EDGE for size in tensor.shape]
    shape: list[int] = []
    strides: list[int] = []
    for size, stride, is_cut in zip(tensor.shape, tensor.strides, cut, strict=True):
        shape += (2, _EDGE) if is_cut else (size,)
        strides += ((size - _EDGE) * stride, stride) if is_cut else (stride,)
    array = to_array(replace(tensor, shape=tuple(shape), strides=tuple(strides)), context)
    kept = [2 * _EDGE if is_cut else size for size, is_cut in zip(tensor.shape, cut, strict=True)]
    return array.reshape(kept), cut


def _column(numbers: NDArray[Any]) -> tuple[Callable[[Any], str], int]:
    """How to spell each of these numbers, and the width that they line up to."""
    if numbers.dtype.kind in "biu":
        return str, max(len(str(number)) for number in numbers.ravel().tolist())
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    spell: Callable[[Any], str] = "{:.4f}".format
    if sizes.size and (
        float(sizes.max()) / float(sizes.min()) > 1e3 or sizes.max() > 1e8 or sizes.min() < 1e-4
    ):
        spell = "{:.4e}".format
    elif (sizes == np.ceil(sizes)).all():
        spell = lambda number: f"{number:#.0f}"  # noqa: E731
    measured = numbers[np.isfinite(numbers) & (numbers != 0)].tolist()
    return spell, max((len(spell(number)) for number in measured), default=1)


def _cells(array: NDArray[Any], dtype: str) -> tuple[list[str], int]:
    if dtype == "complex32":
        array = np.ascontiguousarray(array).view(np.float16).astype(np.float32).view(np.complex64)
    if array.dtype.kind != "c":
        numbers = array.astype(np.float64) if dtype in dtypes.FLOATS else array
        spell, width = _column(numbers)
        return [spell(number).rjust(width) for number in numbers.ravel().tolist()], width
    (real, width), (imaginary, extra) = (
        _column(part.astype(np.float64)) for part in (array.real, array.imag)
    )
    cells = []
    for number in array.ravel().tolist():
        second = imaginary(number.imag)
        cells.append(f"{real(number.real):>{width}}{'' if second[0] == '-' else '+'}{second}j")
    return cells, width + extra + 1


def _layout(
    cells: list[str], shape: tuple[int, ...], cut: list[bool], indent: int, width: int
) -> str:
    if not shape:
        return cells[0]
    margin = " " * (indent + 1)
    if len(shape) == 1:
        items = [*cells[:_EDGE], " ...", *cells[_EDGE:]] if cut[0] else cells
        across = max(1, (_WIDTH - indent) // (width + 2))
        lines = [", ".join(items[at : at + across]) for at in range(0, len(items), across)]
        return "[" + f",\n{margin}".join(lines) + "]"
    step = len(cells) // shape[0]
    blocks = [
        _layout(cells[at : at + step], shape[1:], cut[1:], indent + 1, width)
        for at in range(0, len(cells), step)
    ]
    if cut[0]:
        blocks.insert(_EDGE, "...")
    return "[" + ("," + "\n" * (len(shape) - 1) + margin).join(blocks) + "]"


def _numpy_text(tensor: Tensor, context: ReadContext) -> str:
    array, cut = _shown(tensor, context)
    for axis in np.flatnonzero(cut):  # give NumPy a middle of its own to leave out
        array = np.insert(array, _EDGE, array.take(0, axis), axis)
    return np.array2string(array, threshold=0 if any(cut) else _ABBREVIATE_ABOVE)


def tensor_text(tensor: AnyTensor, context: ReadContext, notes: tuple[str, ...] = ()) -> str:
    """Print a tensor. `notes` come after the values, in the place of the dtype."""
    if not isinstance(tensor, Tensor) and (array := strings.small_array(tensor)) is not None:
        return np.array2string(array)
    shown = math.prod(min(size, 2 * _EDGE) for size in tensor.shape)
    if not isinstance(tensor, Tensor) or shown > _MOST_SHOWN:
        device = "" if tensor.device == "cpu" else f"device={tensor.device!r}, "
        return f"tensor(..., {device}size={tensor.shape}, dtype={tensor.dtype})"
    if tensor.traits.family == "numpy":
        return _numpy_text(tensor, context)
    suffixes = [] if tensor.device == "cpu" else [f"device={tensor.device!r}"]
    implied = ["float32"]
    if tensor.count:
        array, cut = _shown(tensor, context)
        cells, width = _cells(array, tensor.dtype)
        text = _PREFIX + _layout(cells, array.shape, cut, len(_PREFIX), width)
        implied += "complex64", "int64", "bool"
    else:
        text = _PREFIX + "[]"
        suffixes += [f"size={tensor.shape}"] if len(tensor.shape) != 1 else []
    suffixes += notes or ([] if tensor.dtype in implied else [f"dtype=torch.{tensor.dtype}"])
    suffixes += ["requires_grad=True"] if tensor.traits.requires_grad else []
    column = len(text) - text.rfind("\n") + 1
    for suffix in suffixes:
        wraps = column + len(suffix) + 2 > _WIDTH
        text += ",\n" + " " * len(_PREFIX) + suffix if wraps else ", " + suffix
        column = len(suffix) + (len(_PREFIX) if wraps else column + 2)
    return ("Parameter containing:\n" if tensor.traits.parameter else "") + text + ")"
