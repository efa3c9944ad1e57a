"""Commands that look at the values of tensors. NumPy is imported when the first one runs."""

from itertools import pairwise
from math import inf, isfinite, prod
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from graftd_daemon.commands.calling import Call
from graftd_daemon.commands.declaring import Arg, Flag, Here, Param, Record, Result, query
from graftd_daemon.core import contents, geometry, selection, task
from graftd_daemon.core.tensors import Encoded, Tensor
from graftd_protocol import colours, paths, wire
from graftd_protocol.errors import UsageError
from graftd_protocol.units import listed

if TYPE_CHECKING:
    from graftd_daemon.compute.scans.statistics import Moments

_MOST_GRID_CELLS = 1 << 18
_SCREEN_CELLS, _PICTURE_CELLS = 128, 800

Side = Annotated[int, Meta(ge=1, le=1024)]
Position = Annotated[int, Meta(ge=0)]
OneTensor = Annotated[str, Arg("PATH", "path", "a tensor, or part of one")]
Picture = Annotated[str | None, Flag("-o --output", "save the picture as a PNG", "FILE", "file")]
Replace = Annotated[bool, Flag("-f --force", "overwrite the picture without asking")]
Least = Annotated[float | None, Flag("--min", "where the scale starts", "X")]
Most = Annotated[float | None, Flag("--max", "where the scale ends", "X")]


class Statistics(Record, kw_only=True):
    """`min`, `max`, `mean` and `std` are of the finite values, and null if there are none.

    `std` is that of the population. Complex numbers count by their magnitude.
    """

    path: str
    dtype: str | None
    shape: list[int] | None
    count: int
    min: int | float | None
    max: int | float | None
    mean: float | None
    std: float | None
    zeros: int
    nan: int
    inf: int


class Measured(Result, kw_only=True):
    """`total` takes all the values together, those of tied tensors once."""

    tensors: list[Statistics]
    total: Statistics


def _statistics(path: str, moments: "Moments", tensor: Tensor | Encoded | None) -> Statistics:
    finite, low, high, mean, std, zeros, nan, infinite = moments
    return Statistics(
        path=path,
        dtype=paths.printable(tensor.dtype) if tensor else None,
        shape=list(tensor.shape) if tensor else None,
        count=finite + nan + infinite,
        min=low + 0 if finite else None,  # adding turns -0.0 into 0.0
        max=high + 0 if finite else None,
        mean=mean if finite else None,
        std=std if finite else None,
        zeros=zeros,
        nan=nan,
        inf=infinite,
    )


def _numbers(call: Call, path: str) -> list[tuple[str, Tensor | Encoded, Tensor]]:
    """Each tensor that a pattern names, with its printed path and its values."""
    from graftd_daemon.compute.scans.widening import numeric

    found, skipped = [], []
    for at, tensor in selection.select_tensors(call.root, path):
        if (values := numeric(tensor)) is None:
            skipped.append(f"{paths.spell(at)} ({getattr(tensor, 'encoding', '')})")
        else:
            found.append((paths.spell(at), tensor, values))
    if not found:
        reason = f"{listed(skipped)} holds no numbers" if skipped else f"{path} holds no tensors"
        raise UsageError(f"{reason}; `cat` shows what is there")
    if skipped:
        task.notice(f"left out, as they hold no numbers: {listed(skipped)}")
    return found


def _single(call: Call, path: str) -> tuple[str, Tensor]:
    from graftd_daemon.compute.scans.widening import numeric

    at, node = selection.only(selection.select_parts(call.root, path), path)
    if not isinstance(node.value, Tensor | Encoded):
        raise UsageError(f"{paths.spell(at)} is not a tensor; `find --type tensor` lists them")
    if (values := numeric(node.value)) is None:
        raise UsageError(f"{paths.spell(at)} holds no numbers; `cat` shows what is there")
    return paths.spell(at), values


@query("stats", "Inspect", "stats model/layers/0", "stats 'embed/weight[:100]'")
def statistics(call: Call, path: Here = "/") -> Measured:
    """Show each tensor's range, mean and spread, and count its zeros, NaN and Inf.

    Every element is read. The results are kept until the file changes, so asking again is free.
    """
    from graftd_daemon.compute.scans.statistics import merged, moments_of

    found = _numbers(call, path)
    results = list(zip(found, moments_of([values for _, _, values in found]), strict=True))
    distinct = {tensor.tie: moments for (_, tensor, _), moments in results}
    return Measured(
        tensors=[_statistics(at, moments, tensor) for (at, tensor, _), moments in results],
        total=_statistics(path, merged(list(distinct.values())), None),
    )


class Histogram(Result, kw_only=True):
    """Bin i holds `edges[i] <= x < edges[i + 1]`, and the last also its upper edge.

    `below` and `above` count finite values outside the edges. With no finite value there are no
    bins. `discrete` says that each bin holds one integer.
    """

    path: str
    tensors: int
    edges: list[float]
    counts: list[int]
    discrete: bool
    below: int
    above: int
    nan: int
    inf: int
    statistics: Statistics
    file: str | None


def _vet_scale(low: float | None, high: float | None) -> None:
    if not all(isfinite(end) for end in (low, high) if end is not None):
        raise UsageError("--min and --max take finite numbers")
    if low is not None and high is not None and low >= high:
        raise UsageError(f"--min {low:g} must be below --max {high:g}")


def _ends(low: float | None, high: float | None, least: float, most: float) -> tuple[float, float]:
    """The ends that were asked for, or else those of the values."""
    start = min(least, inf if high is None else high) if low is None else low
    return float(start), float(max(most, start) if high is None else high)


@query("hist", "Inspect", "hist fc/weight", "hist '**/*.bias' --log -o biases.png")
def histogram(
    call: Call,
    path: Here = "/",
    bins: Annotated[Side | None, Flag("--bins", "how many bins", "N")] = None,
    min: Least = None,
    max: Most = None,
    log: Annotated[bool, Flag("--log", "draw the counts on a logarithmic scale")] = False,
    output: Picture = None,
    force: Replace = False,
) -> Histogram:
    """Draw the distribution of a tensor's values, or of all those in a directory."""
    from graftd_daemon.compute.scans import statistics
    from graftd_daemon.formats.pictures import charts, files

    _vet_scale(min, max)
    if output is not None:
        files.vet(output, force)
    found = _numbers(call, path)
    tensors = list({tensor.tie: values for _, tensor, values in found}.values())
    total, edges, counts = statistics.merged(statistics.moments_of(tensors)), [], [0, 0]
    usual = 100 if output else 20
    is_whole = isinstance(total.low, int) and isinstance(total.high, int)
    is_narrow = total.high - total.low < 2 * usual and abs(total.low) < 2**50
    discrete = is_whole and is_narrow and (bins, min, max) == (None, None, None)
    if discrete:
        edges = [number - 0.5 for number in range(int(total.low), int(total.high) + 2)]
    elif total.finite:
        edges = statistics.even_edges(*_ends(min, max, total.low, total.high), bins or usual)
    if edges:
        counts = statistics.histogram(tensors, edges)
    label = found[0][0] if len(found) == 1 and not path.endswith("]") else path
    if output is not None:
        png = charts.histogram(label, edges, counts[1:-1], total.nan, total.inf, log)
        files.save(output, png, force)
    return Histogram(
        path=paths.printable(label),
        tensors=len(tensors),
        edges=edges,
        counts=counts[1:-1],
        discrete=discrete,
        below=counts[0],
        above=counts[-1],
        nan=total.nan,
        inf=total.inf,
        statistics=_statistics(label, total, found[0][1] if len(found) == 1 else None),
        file=output,
    )


class Heatmap(Result, kw_only=True):
    """The tensor as a matrix, whose rows are its first `rowAxes` axes, shrunk to cells.

    Cell (i, j) covers rows `rowEdges[i]` up to `rowEdges[i + 1]`, and columns likewise. Its value
    is the `pool` of its finite elements, or null if it has none. `flagged` lists the cells that
    hold NaN or Inf, as [i, j, NaN count, Inf count]. `low` and `high` are the ends of the colour
    scale. If the picture was saved to `file`, `values` and `flagged` are empty.
    """

    path: str
    dtype: str
    shape: list[int]
    row_axes: int
    row_edges: list[int]
    column_edges: list[int]
    pool: str
    values: list[list[float | None]]
    flagged: list[tuple[int, int, int, int]]
    low: float
    high: float
    nan: int
    inf: int
    file: str | None


@query("heatmap", "Inspect", "heatmap fc/weight", "heatmap 'conv/weight[0]' --pool max -o conv.png")
def heatmap(
    call: Call,
    path: OneTensor,
    rows: Annotated[Side | None, Flag("--rows", "the most cells from top to bottom", "N")] = None,
    columns: Annotated[Side | None, Flag("--columns", "the most cells across", "N")] = None,
    pool: Annotated[
        Literal["rms", "mean", "absmax", "min", "max"] | None,
        Flag("--pool", "what a cell of several elements shows: rms, mean, absmax, min, max", "HOW"),
    ] = None,
    min: Least = None,
    max: Most = None,
    output: Picture = None,
    force: Replace = False,
    room: Annotated[
        Annotated[list[Side], Meta(min_length=2, max_length=2)] | None,
        Param("the rows and columns to use if those are not given"),
    ] = None,
) -> Heatmap:
    """Draw a tensor of any rank and size as a picture.

    Where it is larger than the picture, a cell shows the root mean square of its elements. A cell
    with even one NaN or Inf is marked.
    """
    import numpy as np

    from graftd_daemon.compute.scans import pooling, statistics
    from graftd_daemon.formats.pictures import charts, files

    _vet_scale(min, max)
    if output is not None:
        files.vet(output, force)
    at, tensor = _single(call, path)
    if not tensor.count:
        raise UsageError(f"{at} has no elements to draw: its shape is {list(tensor.shape)}")
    label, split = (
        paths.printable(path) if path.endswith("]") else at,
        pooling.row_axes(tensor.shape),
    )
    size = prod(tensor.shape[:split]), prod(tensor.shape[split:])
    usual = (_PICTURE_CELLS,) * 2 if output else room or (_SCREEN_CELLS,) * 2
    down = pooling.edges(size[0], rows or usual[0])
    across = pooling.edges(size[1], columns or usual[1])
    is_whole = (len(down) - 1, len(across) - 1) == size
    how: str = pool or ("value" if is_whole else "rms")
    [moments] = statistics.moments_of([tensor])
    peak = float(np.maximum(-float(moments.low), float(moments.high))) if moments.finite else 0.0
    cells = pooling.pool(tensor, down, across, "mean" if how == "value" else how, peak)
    shown = cells.values[~np.isnan(cells.values)] if moments.finite else np.zeros(1)
    low, high = _ends(min, max, *colours.scale(float(shown.min()), float(shown.max())))
    values, flagged = [], []
    if output is None:
        values = [[v if v == v else None for v in line] for line in cells.values.tolist()]
        ys, xs = np.nonzero(cells.nan + cells.inf)
        flagged = np.stack([ys, xs, cells.nan[ys, xs], cells.inf[ys, xs]], 1).tolist()
    else:
        remark = f"{tensor.dtype} {list(tensor.shape)}, {how} of each cell"
        files.save(output, charts.heatmap(label, remark, size, cells, (low, high)), force)
    return Heatmap(
        path=label,
        dtype=tensor.dtype,
        shape=list(tensor.shape),
        row_axes=split,
        row_edges=down,
        column_edges=across,
        pool=how,
        values=values,
        flagged=flagged,
        low=low,
        high=high,
        nan=moments.nan,
        inf=moments.inf,
        file=output,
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
) -> Grid:
    """Give a page of a tensor's values. Only those are read."""
    import numpy as np

    at, tensor = _single(call, path)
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
        page = contents.to_array(geometry.indexed(tensor, (*leading, *window))).ravel()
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
