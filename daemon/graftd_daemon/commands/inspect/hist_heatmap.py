"""Histograms and heatmaps: as data for a client to draw, or as a PNG."""

from math import inf, isfinite, prod
from typing import Annotated, Literal

from msgspec import Meta

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Here, Param, Result, query
from graftd_daemon.commands.framework.weights import Raw
from graftd_daemon.commands.inspect import picture_file
from graftd_daemon.commands.inspect.stats import Statistics, described, numbers_at, one_tensor
from graftd_protocol import colours, paths
from graftd_protocol.errors import UsageError

_SCREEN_CELLS, _PICTURE_CELLS = 128, 800

Side = Annotated[int, Meta(ge=1, le=1024)]
OneTensor = Annotated[str, Arg("PATH", "path", "a tensor, or part of one")]
Picture = Annotated[str | None, Flag("-o --output", "save the picture as a PNG", "FILE", "file")]
Replace = Annotated[bool, Flag("-f --force", "overwrite the picture without asking")]
Least = Annotated[float | None, Flag("--min", "where the scale starts", "X")]
Most = Annotated[float | None, Flag("--max", "where the scale ends", "X")]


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
    raw: Raw = False,
) -> Histogram:
    """Draw the distribution of a tensor's values, or of all those in a directory."""
    from graftd_daemon.compute.scans import statistics

    _vet_scale(min, max)
    if output is not None:
        picture_file.vet(output, force)
    found = numbers_at(call, path, raw)
    tensors = list({tensor.tie: values for _, tensor, values in found}.values())
    total = statistics.merged(statistics.moments_of(tensors, call.context))
    edges, counts = [], [0, 0]
    usual = 100 if output else 20
    is_whole = isinstance(total.low, int) and isinstance(total.high, int)
    is_narrow = total.high - total.low < 2 * usual and abs(total.low) < 2**50
    discrete = is_whole and is_narrow and (bins, min, max) == (None, None, None)
    if discrete:
        edges = [number - 0.5 for number in range(int(total.low), int(total.high) + 2)]
    elif total.finite:
        edges = statistics.even_edges(*_ends(min, max, total.low, total.high), bins or usual)
    if edges:
        counts = statistics.histogram(tensors, edges, call.context)
    label = found[0][0] if len(found) == 1 and not path.endswith("]") else path
    if output is not None:
        from graftd_daemon.compute.pictures import charts

        png = charts.histogram(label, edges, counts[1:-1], total.nan, total.inf, log)
        picture_file.save(output, png, force)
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
        statistics=described(label, total, found[0][1] if len(found) == 1 else None),
        file=output,
    )


class Heatmap(Result, kw_only=True):
    """The tensor as a matrix, whose rows are its first `rowAxes` axes, shrunk to cells.

    Cell (i, j) covers rows `rowEdges[i]` up to `rowEdges[i + 1]`, and columns likewise. Its value
    is the `pool` of its finite elements, or null if it has none. `flagged` lists the cells that
    hold NaN or Inf, as [i, j, NaN count, Inf count], and `flaggedAt` has for each the flat index
    of its first NaN, or else of its first Inf. `low` and `high` are the ends of the colour scale.
    If the picture was saved to `file`, `values`, `flagged` and `flaggedAt` are empty.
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
    flagged_at: list[int]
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
        Flag("--pool", "what a cell of several elements shows", "HOW"),
    ] = None,
    min: Least = None,
    max: Most = None,
    output: Picture = None,
    force: Replace = False,
    room: Annotated[
        Annotated[list[Side], Meta(min_length=2, max_length=2)] | None,
        Param("the rows and columns to use if those are not given"),
    ] = None,
    raw: Raw = False,
) -> Heatmap:
    """Draw a tensor of any rank and size as a picture.

    Where it is larger than the picture, a cell shows the root mean square of its elements. A cell
    with even one NaN or Inf is marked.
    """
    import numpy as np

    from graftd_daemon.compute.scans import cell_grid, statistics

    _vet_scale(min, max)
    if output is not None:
        picture_file.vet(output, force)
    at, tensor = one_tensor(call, path, raw)
    if not tensor.count:
        raise UsageError(f"{at} has no elements to draw: its shape is {list(tensor.shape)}")
    label = paths.printable(path) if path.endswith("]") else at
    split = cell_grid.row_axes(tensor.shape)
    size = prod(tensor.shape[:split]), prod(tensor.shape[split:])
    usual = (_PICTURE_CELLS,) * 2 if output else room or (_SCREEN_CELLS,) * 2
    down = cell_grid.edges(size[0], rows or usual[0])
    across = cell_grid.edges(size[1], columns or usual[1])
    is_whole = (len(down) - 1, len(across) - 1) == size
    how: str = pool or ("value" if is_whole else "rms")
    [moments] = statistics.moments_of([tensor], call.context)
    peak = float(np.maximum(-float(moments.low), float(moments.high))) if moments.finite else 0.0
    cells = cell_grid.pool(
        tensor, down, across, "mean" if how == "value" else how, peak, call.context
    )
    shown = cells.values[~np.isnan(cells.values)] if moments.finite else np.zeros(1)
    low, high = _ends(min, max, *colours.scale(float(shown.min()), float(shown.max())))
    values, flagged, flagged_at = [], [], []
    if output is None:
        values = [[v if v == v else None for v in line] for line in cells.values.tolist()]
        ys, xs = np.nonzero(cells.nan + cells.inf)
        flagged = np.stack([ys, xs, cells.nan[ys, xs], cells.inf[ys, xs]], 1).tolist()
        flagged_at = (cells.first[ys, xs] % tensor.count).tolist()
    else:
        from graftd_daemon.compute.pictures import charts

        remark = f"{tensor.dtype} {list(tensor.shape)}, {how} of each cell"
        picture_file.save(output, charts.heatmap(label, remark, size, cells, (low, high)), force)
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
        flagged_at=flagged_at,
        low=low,
        high=high,
        nan=moments.nan,
        inf=moments.inf,
        file=output,
    )
