"""Commands that change a tensor's type or shape. None reads more than it must before a save."""

import re
from typing import Annotated, Literal

from graftd_daemon.commands.calling import Call
from graftd_daemon.commands.declaring import Arg, Flag, edit
from graftd_daemon.compute.cast import Cast, notice_overflow
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.edits.reshape import Reshape, Resize, Slice, Transpose
from graftd_daemon.core.tensor.derived import axis_of, require_dense
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy
from graftd_daemon.models.hf import vocabulary
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

Tensors = Annotated[str, Arg("PATH", "path", "a tensor or a pattern")]

_SCAN_AT_ONCE_BYTES = 256 << 20
_CASTABLE = dtypes.FLOATS | dtypes.INTEGERS | {"bool", "complex64", "complex128"}


def tensors_named(root: Node, text: str) -> list[tuple[Path, AnyTensor]]:
    """The tensors that a pattern itself matches, not those in directories that it does."""
    found = select.select(root, text)
    tensors = [(at, node.value) for at, node in found if isinstance(node.value, Tensor | Encoded)]
    if not tensors:
        raise UsageError(f"{paths.spell(found[0][0])} is not a tensor")
    return tensors


def _targets(root: Node, text: str) -> tuple[Path, ...]:
    return tuple(path for path, _ in tensors_named(root, text))


def _numbers(words: list[int | str], what: str) -> tuple[int, ...]:
    """`2 3`, `2,3` and `[2, 3]` are all the same."""
    text = " ".join(map(str, words))
    try:
        return tuple(int(piece) for piece in re.findall(r"[^\s,()\[\]]+", text))
    except ValueError:
        raise UsageError(f"{what} must be whole numbers, not {text!r}") from None


def _range(dtype: str) -> tuple[float, float] | None:
    import ml_dtypes

    if dtype in dtypes.INTEGERS:
        whole = ml_dtypes.iinfo(dtype)
        return whole.min, whole.max
    if dtype not in dtypes.FLOATS:
        return None
    real = ml_dtypes.finfo(dtypes.to_numpy(dtype))
    largest = float(real.max) * (1 + float(real.eps) / 4 if dtype != "float64" else 1)
    return -largest, largest


def _report_overflow(tensors: list[tuple[Path, Tensor]], dtype: str) -> None:
    """At once where that is quick. The conversion itself reports it again, at any size."""
    from graftd_daemon.compute.scans import statistics

    room = _range(dtype)
    spans = {kind: _range(kind) for kind in {tensor.dtype for _, tensor in tensors}}
    if room is None:
        return
    low, high = room
    narrowed = {kind for kind, span in spans.items() if span and (span[0] < low or span[1] > high)}
    risky = [(path, tensor) for path, tensor in tensors if tensor.dtype in narrowed]
    if sum(tensor.nbytes for _, tensor in risky) > _SCAN_AT_ONCE_BYTES:
        if dtype != "bfloat16":  # its range is all but float32's
            progress.notice(
                f"values too large for {dtype} will be reported as they are read or saved"
            )
        return
    found = statistics.moments_of([tensor for _, tensor in risky])
    for (path, _), moments in zip(risky, found, strict=True):
        if moments.finite and (moments.low < low or moments.high > high):
            notice_overflow(paths.spell(path), dtype)


def spared_from_cast(root: Node, matches: list[Path], found: list[Path], dtype: str) -> set[Path]:
    """An optimizer's steps, which bfloat16 cannot count past 256; and moments that would be 0."""
    spared, is_narrow = set(), dtype in ("float16", *dtypes.FLOAT8)
    parts = anatomy.parts_of(root)
    for at in (at for at, node in parts if anatomy.is_optimizer(node) or at[-1:] == ("opt_state",)):
        inside = [path for path in found if path[: len(at)] == at]
        is_named = all(match[: len(at)] == at for match in matches)
        if inside and not is_named and is_narrow:
            progress.notice(f"{paths.spell(at)} is left alone, since its moments would underflow")
            spared.update(inside)
        spared.update(path for path in inside if path[-1] == "step")
    # TensorFlow restores a slot only in its variable's dtype, so those cannot be spared.
    others = (anatomy.optimizer_at(path) for path in found if is_narrow and path not in spared)
    if at_risk := next(filter(None, others), None):
        progress.warn(f"the moments in {paths.spell(at_risk)} may underflow to zero in {dtype}")
    return spared


@edit("cast", "Tensors", "cast / bfloat16", "cast '**/*.weight' float16", follows=True)
def cast(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a tensor, a directory or a pattern")],
    dtype: Annotated[str, Arg("DTYPE", "dtype", "such as bfloat16")],
) -> None:
    """Convert tensors to another dtype, and report values that overflow it.

    In a directory or a pattern, floats become floats and integers become integers; the rest and
    an optimizer's step counts are left alone. So are its moments, in a cast to float16 or float8,
    unless PATH lies in it. A tensor named by itself is converted as told.
    """
    dtype = dtypes.parse(dtype)
    if dtype not in _CASTABLE:
        raise UsageError(f"torch cannot convert values to {dtype}")
    found = select.select_tensors(call.root, path)
    matches = select.select(call.root, path)
    if select.is_pattern(path) or [at for at, _ in found] != [matches[0][0]]:
        kinds = (dtypes.FLOATS, dtypes.INTEGERS, dtypes.COMPLEX_PARTS, _CASTABLE & {"bool"})
        kind = next(kind for kind in kinds if dtype in kind)
        spared = spared_from_cast(
            call.root, [at for at, _ in matches], [at for at, _ in found], dtype
        )
        alike = [(at, t) for at, t in found if t.dtype in kind and at not in spared]
        if not alike:
            raise UsageError(f"there is no tensor like {dtype} at or below {path}")
        if odd := [paths.spell(at) for at, tensor in alike if isinstance(tensor, Encoded)]:
            progress.notice(f"only dense tensors are converted, which leaves {listed(odd)}")
        found = [(at, tensor) for at, tensor in alike if isinstance(tensor, Tensor)]
    changing = [(at, require_dense(tensor, at)) for at, tensor in found if tensor.dtype != dtype]
    if changing:
        call.edit.apply(Cast(tuple(at for at, _ in changing), dtype))
        _report_overflow(changing, dtype)


@edit(
    "slice", "Tensors", "slice fc/weight[:10]", "slice 'layers/*/conv/weight' :,0:3", follows=True
)
def slice_tensors(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a tensor or a pattern, perhaps with its [INDEX]")],
    index: Annotated[str | None, Arg("INDEX", "text", "as in Python, such as 0:10,::2")] = None,
) -> None:
    """Keep part of a tensor. The rest is left out of the saved file."""
    if index is None:
        plain, parsed = select.split_index(path)
        if parsed is None:
            raise UsageError(f"say which part to keep, as in `slice {path}[0:10]`")
        path, index = plain, path[len(plain) :]
    call.edit.apply(Slice(_targets(call.root, path), index.removeprefix("[").removesuffix("]")))


@edit("transpose", "Tensors", "transpose fc/weight", "transpose conv/kernel 3 2 0 1", follows=True)
def transpose(
    call: Call,
    path: Tensors,
    axes: Annotated[
        list[int | str] | None, Arg("AXIS", "text", "two to swap, or all in their new order")
    ] = None,
) -> None:
    """Swap or permute a tensor's axes. A matrix needs none named."""
    call.edit.apply(Transpose(_targets(call.root, path), _numbers(axes or [], "the axes")))


@edit("reshape", "Tensors", "reshape fc/weight 10 -1", "reshape proj/weight 64,3,1,1", follows=True)
def reshape(
    call: Call,
    path: Tensors,
    shape: Annotated[list[int | str], Arg("SIZE", "text", "the new shape; one size may be -1")],
) -> None:
    """Give a tensor another shape with the same elements, in row-major order."""
    call.edit.apply(Reshape(_targets(call.root, path), _numbers(shape, "the shape")))


@edit(
    "resize", "Tensors", "resize transformer/wte 50260", "resize fc 12 --init zeros", follows=True
)
def resize(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a tensor, or the layer whose weight it is")],
    rows: Annotated[int, Arg("ROWS", "text", "the new size of its first axis")],
    init: Annotated[
        Literal["mean", "zeros"], Flag("--init", "what new rows hold; mean by default", "HOW")
    ] = "mean",
    force: Annotated[bool, Flag("-f --force", "go ahead even if rows are dropped")] = False,
) -> None:
    """Add rows to an embedding or a layer, or drop its last ones. Old rows stay bit-exact.

    Its bias follows, and for a table of tokens so do the head and the config's `vocab_size`.
    """
    if rows < 1:
        raise UsageError("ROWS must be 1 or more")
    at, node = select.select_one(call.root, path)
    if not node.is_leaf and "weight" in node.children:
        at = (*at, "weight")
    [(at, tensor)] = tensors_named(call.root, paths.spell(at))
    old = tensor.shape[axis_of(require_dense(tensor, at), 0, at)]
    if rows < old and not force:
        raise UsageError(
            f"this would drop the last {counted(old - rows, 'row')} of {paths.spell(at)}; "
            "add -f to go ahead"
        )
    if rows != old:
        change = Resize((at,), rows, init)
        for each in [change, *(vocabulary.companions(call.root, change) if call.follows else ())]:
            call.edit.apply(each)
