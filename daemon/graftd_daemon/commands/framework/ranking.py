"""`--sort` and `--top`: a command's rows, with the largest first."""

from collections.abc import Callable, Sequence
from math import inf
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from msgspec import Meta

from graftd_daemon.commands.framework import entries
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.models import quantized

if TYPE_CHECKING:
    from graftd_daemon.compute.scans.statistics import Moments

Row = TypeVar("Row")

NodeKey = Literal["size", "count", "std", "absmax", "nan", "name"]
NodeSort = Annotated[NodeKey | None, Flag("--sort", "put the largest first", "KEY")]
Top = Annotated[
    Annotated[int, Meta(ge=1)] | None, Flag("--top", "only the first N of the ranking", "N")
]


def ranked(rows: Sequence[Row], figure: Callable[[Row], float | None]) -> list[Row]:
    """Sort rows by a figure, largest first. Equal rows keep their order, and None comes last."""

    def key(row: Row) -> tuple[bool, float]:
        value = figure(row)
        return value is not None, value or 0

    return sorted(rows, key=key, reverse=True)


def absmax(moments: "Moments") -> float | None:
    return max(abs(moments.low), abs(moments.high)) if moments.finite else None


def _scanned(call: Call, found: list[Located]) -> list["Moments"]:
    """The moments of all the values at or below each node. Quantized weights are decoded."""
    from graftd_daemon.compute.scans.numbers import numeric
    from graftd_daemon.compute.scans.statistics import merged, moments_of

    logical, groups = quantized.logical(call.root), []
    for at, stored in found:
        tensors = {t.tie: t for _, t in tree.tensors(tree.find(logical, at) or stored)}
        groups.append([values for t in tensors.values() if (values := numeric(t)) is not None])
    moments = iter(moments_of([values for group in groups for values in group], call.context))
    return [merged([next(moments) for _ in group]) for group in groups]


def _totals(node: Node) -> tuple[int, int]:
    progress.current().advance()
    return entries.totals(node)


def ranked_nodes(
    call: Call, found: list[Located], key: NodeKey
) -> list[tuple[Located, float | None]]:
    """Rank nodes by all the tensors at or below each. Give each its figure, if it has one."""
    if key == "name":
        return [(match, None) for match in found]
    figures: list[float | None]
    if key in ("size", "count"):
        totals = [_totals(node) for _, node in found]
        figures = [nbytes if key == "size" else count for count, nbytes in totals]
        return ranked(list(zip(found, figures, strict=True)), lambda row: row[1])
    rows = zip(found, _scanned(call, found), strict=True)
    ordered = ranked(list(rows), lambda row: place(row[1], key))
    return [(match, figure_of(moments, key)) for match, moments in ordered]


def figure_of(moments: "Moments", key: str) -> float | None:
    """One figure of some values, by its name as a key. `nan` counts Inf too."""
    counts = {
        "nan": moments.nan + moments.inf,
        "zeros": moments.zeros,
        "count": moments.finite + moments.nan + moments.inf,
    }
    if key in counts:
        return counts[key]
    measures = {"min": moments.low, "max": moments.high, "mean": moments.mean, "std": moments.std}
    return measures.get(key, absmax(moments)) if moments.finite else None


def place(moments: "Moments", key: str) -> float | None:
    """The figure to rank by. Values that are all NaN or Inf have none, and come first."""
    figure = figure_of(moments, key)
    return inf if figure is None and moments.nan + moments.inf else figure
