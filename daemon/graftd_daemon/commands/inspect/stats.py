"""A tensor's statistics, and pages of its values. NumPy is imported at first need."""

from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from graftd_daemon.commands.framework import ranking, weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Here, Param, Record, Result, query
from graftd_daemon.commands.framework.ranking import Top
from graftd_daemon.commands.framework.weights import Raw
from graftd_daemon.core import progress
from graftd_daemon.core.tensor import elements, geometry
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.models import quantized
from graftd_protocol import paths, wire
from graftd_protocol.errors import UsageError
from graftd_protocol.units import listed

if TYPE_CHECKING:
    from graftd_daemon.compute.scans.statistics import Moments

_MOST_GRID_CELLS = 1 << 18

Position = Annotated[int, Meta(ge=0)]
Key = Literal["size", "count", "std", "absmax", "min", "max", "mean", "zeros", "nan", "name"]


class Statistics(Record, kw_only=True):
    """`min`, `max`, `absmax`, `mean` and `std` are of the finite values, and null if none is.

    `std` is that of the population. Complex numbers count by their magnitude.
    """

    path: str
    dtype: str | None
    shape: list[int] | None
    count: int
    min: int | float | None
    max: int | float | None
    absmax: int | float | None
    mean: float | None
    std: float | None
    zeros: int
    nan: int
    inf: int


class Measured(Result, kw_only=True):
    """`total` takes all the values together, those of tied tensors once.

    `omitted` tensors were cut by `top`, and count in `total`.
    """

    tensors: list[Statistics]
    total: Statistics
    omitted: int


def described(path: str, moments: "Moments", tensor: Tensor | Encoded | None) -> Statistics:
    finite, low, high, mean, std, zeros, nan, infinite = moments
    return Statistics(
        path=path,
        dtype=paths.printable(tensor.dtype) if tensor else None,
        shape=list(tensor.shape) if tensor else None,
        count=finite + nan + infinite,
        min=low + 0 if finite else None,  # adding turns -0.0 into 0.0
        max=high + 0 if finite else None,
        absmax=ranking.absmax(moments),
        mean=mean if finite else None,
        std=std if finite else None,
        zeros=zeros,
        nan=nan,
        inf=infinite,
    )


def numbers_at(
    call: Call, path: str, raw: bool = False
) -> list[tuple[str, Tensor | Encoded, Tensor]]:
    """Each tensor that a pattern names, with its printed path and its values."""
    from graftd_daemon.compute.scans.numbers import numeric

    found, skipped, stuck = [], [], list[quantized.Group]()
    for at, tensor in weights.tensors(call.root, path, raw):
        if (values := numeric(tensor)) is None:
            group = quantized.group_at(call.root, at)
            stuck += [group] if group else []
            skipped.append(f"{paths.spell(at)} ({getattr(tensor, 'encoding', '')})")
        else:
            found.append((paths.spell(at), tensor, values))
    if stuck and not found:
        raise stuck[0].refusal()
    if not found:
        reason = f"{listed(skipped)} holds no numbers" if skipped else f"{path} holds no tensors"
        raise UsageError(f"{reason}; `cat` shows what is there")
    if skipped:
        progress.notice(f"left out, as they hold no numbers: {listed(skipped)}")
    return found


def one_tensor(call: Call, path: str, raw: bool) -> tuple[str, Tensor]:
    from graftd_daemon.compute.scans.numbers import numeric

    at, node = weights.one(call.root, path, raw)
    if not isinstance(node.value, Tensor | Encoded):
        raise UsageError(f"{paths.spell(at)} is not a tensor; `find --type tensor` lists them")
    if (values := numeric(node.value)) is None:
        if group := quantized.group_at(call.root, at):
            raise group.refusal()
        raise UsageError(f"{paths.spell(at)} holds no numbers; `cat` shows what is there")
    return paths.spell(at), values


@query(
    "stats",
    "Inspect",
    "stats model/layers/0",
    "stats 'embed/weight[:100]'",
    "stats --sort absmax --top 5",
)
def statistics(
    call: Call,
    path: Here = "/",
    more: Annotated[tuple[str, ...], Arg("MORE", "path", "further nodes or patterns")] = (),
    raw: Raw = False,
    sort: Annotated[Key | None, Flag("--sort", "put the largest first", "KEY")] = None,
    top: Top = None,
) -> Measured:
    """Show each tensor's range, mean and spread, and count its zeros, NaN and Inf.

    Every element is read. The results are kept until the file changes, so asking again is free.
    --top alone ranks by absmax.
    """
    from graftd_daemon.compute.scans.statistics import merged, moments_of

    by_path = {each[0]: each for text in (path, *more) for each in numbers_at(call, text, raw)}
    found = list(by_path.values())
    results = list(
        zip(found, moments_of([values for _, _, values in found], call.context), strict=True)
    )
    distinct = {tensor.tie: moments for (_, tensor, _), moments in results}
    key = sort or ("absmax" if top else "name")
    if key == "size":
        results = ranking.ranked(results, lambda row: row[0][1].nbytes)
    elif key != "name":
        results = ranking.ranked(results, lambda row: ranking.place(row[1], key))
    return Measured(
        tensors=[described(at, moments, tensor) for (at, tensor, _), moments in results[:top]],
        total=described(" ".join((path, *more)), merged(list(distinct.values())), None),
        omitted=len(results) - len(results[:top]),
    )


class Grid(Result, kw_only=True):
    """A page of the last two axes, as rows of wire values. A vector is one row.

    `row` and `column` are where the page starts, and `indices` select along the other axes.
    """

    path: str
    dtype: str
    shape: list[int]
    indices: list[int]
    row: int
    column: int
    total_rows: int
    total_columns: int
    values: list[list[Any]]
    revision: int


@query("grid", None)
def grid(
    call: Call,
    path: Annotated[str, Param("a tensor, or part of one")],
    indices: Annotated[list[int] | None, Param("one for each leading axis; 0 by default")] = None,
    row: Annotated[Position, Param("the first row")] = 0,
    column: Annotated[Position, Param("the first column")] = 0,
    rows: Annotated[Position, Param("the most rows to return")] = 100,
    columns: Annotated[Position, Param("the most columns to return")] = 100,
    raw: Raw = False,
) -> Grid:
    """Give a page of a tensor's values. Only those are read."""
    import numpy as np

    at, tensor = one_tensor(call, path, raw)
    shape, given = tensor.shape, indices or []
    if len(given) > len(shape[:-2]):
        raise UsageError(
            f"too many indices: shape {list(shape)} has {len(shape[:-2])} leading axes"
        )
    leading = given + [0] * (len(shape[:-2]) - len(given))
    height, width = (1, 1, *shape)[-2:] if tensor.count else (0, 0)
    ys, xs = range(height)[row : row + rows], range(width)[column : column + columns]
    if len(ys) * len(xs) > _MOST_GRID_CELLS:
        raise UsageError(f"a page holds at most {_MOST_GRID_CELLS:,} values; ask for fewer")
    flat: list[Any] = []
    if ys and xs:
        window = (slice(ys.start, ys.stop), slice(xs.start, xs.stop))[2 - len(shape[-2:]) :]
        page = elements.to_array(
            geometry.indexed(tensor, (*leading, *window)), call.context
        ).ravel()
        if tensor.dtype == "complex32":
            page = page.view(np.float16).astype(np.float32).view(np.complex64)
        is_native = page.dtype.type.__module__ == "numpy"
        flat = [wire.encode(v) for v in (page if is_native else page.astype(np.float32)).tolist()]
    return Grid(
        path=at,
        dtype=tensor.dtype,
        shape=list(shape),
        indices=leading,
        row=row,
        column=column,
        total_rows=height,
        total_columns=width,
        values=[flat[a:b] for a, b in pairwise(range(0, len(flat) + 1, len(xs) or 1))],
        revision=call.history.revision,
    )
