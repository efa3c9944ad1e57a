"""`cast`: another dtype. The values are converted as they are saved."""

from functools import cache
from math import inf
from typing import Annotated

from graftd_daemon.commands.framework import weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, edit
from graftd_daemon.compute.cast import Cast
from graftd_daemon.compute.map import notice_overflow
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.graph import size_constants
from graftd_daemon.graph.model import operation_of
from graftd_daemon.models import gguf
from graftd_daemon.models.optimizer_precision import spared_from_cast
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_SCAN_AT_ONCE_BYTES = 256 << 20
_COST_OF_A_READ_BYTES = 8 << 10  # a scan takes as long over this much as to start on a tensor
_CONSTANT_BYTES = 64 << 10
_CASTABLE = dtypes.FLOATS | dtypes.INTEGERS | {"bool", "complex64", "complex128"}


@cache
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


def _extremes(
    tensors: list[tuple[Path, Tensor]], dtype: str, context: ReadContext
) -> dict[Path, tuple[float, float]]:
    """Find the least and greatest finite value of each tensor that `dtype` may not hold.

    If that is slow, only a graph's small constants are read. The conversion reports on the rest.
    """
    from graftd_daemon.compute.scans import statistics

    room = _range(dtype)
    spans = {kind: _range(kind) for kind in {tensor.dtype for _, tensor in tensors}}
    if room is None:
        return {}
    low, high = room
    narrowed = {kind for kind, span in spans.items() if span and (span[0] < low or span[1] > high)}
    risky = [(path, tensor) for path, tensor in tensors if tensor.dtype in narrowed]
    if sum(tensor.nbytes + _COST_OF_A_READ_BYTES for _, tensor in risky) > _SCAN_AT_ONCE_BYTES:
        if dtype != "bfloat16":  # its range is all but float32's
            progress.notice(
                f"values too large for {dtype} will be reported as they are read or saved"
            )
        risky = [(at, t) for at, t in risky if operation_of(t) and t.nbytes <= _CONSTANT_BYTES]
    found = statistics.moments_of([tensor for _, tensor in risky], context)
    return {
        path: (moments.low, moments.high)
        for (path, _), moments in zip(risky, found, strict=True)
        if moments.finite
    }


def _overflowing(extremes: dict[Path, tuple[float, float]], dtype: str) -> list[Path]:
    least, most = _range(dtype) or (-inf, inf)
    return [path for path, (low, high) in extremes.items() if low < least or high > most]


def _spared_constants(extremes: dict[Path, tuple[float, float]], dtype: str) -> list[Path]:
    """Find a graph's constants that `dtype` would ruin, such as a mask's minimum or an epsilon."""
    import ml_dtypes

    spared = _overflowing(extremes, dtype)
    if dtype in dtypes.FLOATS:
        smallest = float(ml_dtypes.finfo(dtypes.to_numpy(dtype)).smallest_subnormal)
        spared += [at for at, ends in extremes.items() if 0 < max(map(abs, ends)) < smallest]
    if spared:
        names = listed([paths.spell(path) for path in spared])
        progress.notice(f"{names} is left alone, since {dtype} cannot hold its values")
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
    unless PATH lies in it; what llama.cpp reads only as float32; and a graph's constants that the
    dtype cannot hold. A tensor named by itself is converted as told.
    """
    dtype = dtypes.parse(dtype)
    if dtype not in _CASTABLE:
        raise UsageError(f"torch cannot convert values to {dtype}")
    matches = weights.stored(call.root, path)
    found = [each for at, node in select.outermost(matches) for each in tree.tensors(node, at)]
    is_named = not select.is_pattern(path) and [at for at, _ in found] == [matches[0][0]]
    if not is_named:
        kinds = (dtypes.FLOATS, dtypes.INTEGERS, dtypes.COMPLEX_PARTS, _CASTABLE & {"bool"})
        kind = next(kind for kind in kinds if dtype in kind)
        spared = spared_from_cast(
            call.root, [at for at, _ in matches], [at for at, _ in found], dtype
        )
        alike = [(at, t) for at, t in found if t.dtype in kind and at not in spared]
        if not alike:
            raise UsageError(f"there is no tensor like {dtype} at or below {path}")
        kept = gguf.spared_from_cast(call.root, alike, dtype)
        kept |= size_constants.spared_from_cast(call.root, [at for at, _ in alike])
        alike = [(at, tensor) for at, tensor in alike if at not in kept]
        if odd := [paths.spell(at) for at, tensor in alike if isinstance(tensor, Encoded)]:
            progress.notice(f"only dense tensors are converted, which leaves {listed(odd)}")
        found = [(at, tensor) for at, tensor in alike if isinstance(tensor, Tensor)]
    changing = [(at, require_dense(tensor, at)) for at, tensor in found if tensor.dtype != dtype]
    extremes = _extremes(changing, dtype, call.context) if changing else {}
    constants = {at for at, tensor in changing if operation_of(tensor) and not is_named}
    ruined = _spared_constants({at: extremes[at] for at in extremes if at in constants}, dtype)
    if targets := tuple(at for at, _ in changing if at not in ruined):
        call.edit.apply(Cast(targets, dtype))
    for at in _overflowing(extremes, dtype):
        if at not in ruined:
            notice_overflow(paths.spell(at), dtype)
