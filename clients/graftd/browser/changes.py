"""A `diff`, as the browser shades the tree by it."""

from math import inf
from typing import Any

from graftd.browser.outline import lineage
from graftd.render.charts import number

Difference = dict[str, Any]

_MOST_LISTED = 8


def _size(difference: Difference) -> float:
    """The relative change. One that cannot be measured, such as a new shape, counts as endless."""
    if difference.get("newNan") or difference.get("newInf"):
        return inf
    if "relativeNorm" in difference:
        return float(difference["relativeNorm"])
    return inf if difference["tensor"] and difference["kind"] != "renamed" else 0.0


def describe(difference: Difference) -> str:
    if difference["kind"] == "renamed":
        return f"was {difference['old']}"
    if difference["kind"] != "changed":
        return str(difference["kind"])
    if "relativeNorm" not in difference:
        return f"{difference['before']} -> {difference['after']}"
    news = [f"{difference[k]:,} new {k[3:]}" for k in ("newNan", "newInf") if difference.get(k)]
    figures = f"rel {number(difference['relativeNorm'], 3)}, max {number(difference['maxAbs'], 3)}"
    return ", ".join([figures, *news]).replace("Nan", "NaN")


def figure(difference: Difference) -> str:
    """A change in a few characters."""
    if difference.get("newNan") or difference.get("newInf"):
        return "NaN" if difference.get("newNan") else "Inf"
    if "relativeNorm" in difference:
        return number(difference["relativeNorm"], 3)
    return str(difference["kind"])


class Changes:
    """`sizes` has the largest change at or below each path that has any.

    `ranking` is the tensors that are here and differ, with the largest change first.
    """

    def __init__(self, result: dict[str, Any]) -> None:
        self.against, self.count = result["before"], len(result["differences"])
        self.sizes: dict[str, float] = {}
        self.largest: dict[str, list[Difference]] = {}
        ranked = sorted(result["differences"], key=_size, reverse=True)
        for difference in ranked:
            for path in lineage(difference["path"]):
                self.sizes.setdefault(path, _size(difference))
                if len(listed := self.largest.setdefault(path, [])) < _MOST_LISTED:
                    listed.append(difference)
        self.ranking = [d["path"] for d in ranked if d["tensor"] and d["kind"] != "removed"]
        self.peak = max((size for size in self.sizes.values() if size < inf), default=0.0)

    def remarks(self, path: str) -> list[tuple[str, str]]:
        """Lines about the change at a path, or the largest ones below it."""
        if not (listed := self.largest.get(path)):
            return [("unchanged", "dim")]
        if listed[0]["path"] == path:
            return [(describe(listed[0]), "bold")]
        start, width = len(path.rstrip("/")) + 1, max(len(figure(each)) for each in listed)
        names = [each["path"][start:] for each in listed]
        if all(name.endswith("/weight") for name in names):
            names = [name.removesuffix("/weight") for name in names]
        lines = (f"{figure(d):{width}}  {name}" for d, name in zip(listed, names, strict=True))
        return [("the largest relative changes", "dim"), *((line, "") for line in lines)]
