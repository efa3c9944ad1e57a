"""What `diff` found: folded by layer, or ranked."""

from __future__ import annotations

from graftd.render import charts
from graftd.render.charts import number
from graftd.render.folded_lines import fold, label
from graftd_protocol import paths
from graftd_protocol.units import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json

_MARKS = {
    "removed": ("-", "red"),
    "added": ("+", "green"),
    "renamed": (">", "cyan"),
    "changed": ("~", "yellow"),
}
_FIGURES = {"rel": ("relativeNorm", 3), "max": ("maxAbs", 3), "cos": ("cosine", 6)}
_BAR_WIDTH = 10
_MANY = 20


def _likeness(difference: Json) -> tuple[object, ...]:
    """What differences must share to be folded. A new NaN or an all-zero layer stands apart."""
    described = (difference.get(key) for key in ("kind", "before", "after"))
    alarms = (bool(difference.get(key)) for key in ("newNan", "newInf"))
    figures = (key in difference for key, _ in _FIGURES.values())
    return *described, *alarms, *figures, *difference.get("aspects", ())


def _alarms(group: list[Json]) -> list[str]:
    counts = {
        name: sum(item.get(f"new{name.title()}", 0) for item in group) for name in ("NaN", "Inf")
    }
    return [f"{count:,} new {name}" for name, count in counts.items() if count]


def _own_part(item: Json, group: list[Json]) -> str:
    """The part of a path that tells it from the others of its fold, such as `layers/17`."""
    columns = list(zip(*(paths.split(each["path"]) for each in group), strict=True))
    varied = [depth for depth, names in enumerate(columns) if len(set(names)) > 1]
    names = paths.split(item["path"])
    return "/".join(names[varied[0] - 1 : varied[-1] + 1]) if varied else item["path"]


def _outlier(group: list[Json]) -> str:
    """Name the member of a fold that changed most, beside what is usual."""
    if _alarms(group):
        return f"the first is {_own_part(group[0], group)}"
    name = "rel" if "relativeNorm" in group[0] else "max"
    key = _FIGURES[name][0]
    ordered = sorted(group, key=lambda item: item.get(key, 0))
    worst, usual = ordered[-1], ordered[(len(group) - 1) // 2].get(key, 0)
    if worst.get(key) == ordered[0].get(key):
        return ""
    own = f" ({worst['oldValue']} -> {worst['newValue']})" if "oldValue" in worst else ""
    return f"most in {_own_part(worst, group)}{own}, median {name} {number(usual, 3)}"


def _values(group: list[Json]) -> list[str]:
    """Say how the values of some tensors changed, by the worst of each figure."""
    first = group[0]
    if "count" not in first:
        return ["its contents differ"]
    if (
        len({(item.get("oldValue"), item.get("newValue")) for item in group}) == 1
        and "oldValue" in first
    ):
        return [*_alarms(group), f"{first['oldValue']} -> {first['newValue']}"]
    changed, count = (sum(item[key] for item in group) for key in ("changed", "count"))
    parts = [
        *_alarms(group),
        f"{changed:,} of {count:,} differ" if changed < count else "all differ",
    ]
    for name, worst in (("max", max), ("rel", max), ("cos", min)):
        key, digits = _FIGURES[name]
        if key in first and any(item.get("maxAbs", 1) for item in group):
            parts.append(f"{name} {number(worst(item[key] for item in group), digits)}")
    if group[1:] and (outlier := _outlier(group)):
        parts[-1] += f"; {outlier}"
    return parts


def _remark(group: list[Json]) -> Cell:
    first = group[0]
    if first["kind"] != "changed":
        return first.get("before") or first.get("after") or "", "dim"
    is_described = not set(first["aspects"]) <= {"values", "attributes"}
    parts = [f"{first['before']} -> {first['after']}"] if is_described else []
    if "attributes" in first["aspects"]:
        parts.append("its attributes differ")
    if "values" in first["aspects"]:
        parts += _values(group)
    return ", ".join(parts), "magenta" if _alarms(group) else ""


def _lines(console: Console, found: list[Json], folds: bool) -> None:
    groups = fold(found, _likeness if folds else None)
    console.table([[_MARKS[g[0]["kind"]], label(text, g), _remark(g)] for text, g in groups])


def _ranking(console: Console, found: list[Json], key: str) -> None:
    """A table of the changes that have figures, with a bar for the one that they are ranked by."""
    titles = sorted(_FIGURES, key=lambda name: name != key)
    lengths = [item.get(_FIGURES[key][0], 0) if key in ("rel", "max") else 0 for item in found]
    longest = max(lengths) if console.is_terminal else 0
    rows: list[list[Cell]] = [
        [(t, "dim") for t in ("path", titles[0], "", *titles[1:], "differ", "")]
    ]
    for item, length in zip(found, lengths, strict=True):
        figures = [number(item.get(_FIGURES[t][0]), _FIGURES[t][1]) for t in titles]
        bar = charts.bar(console, length / longest, _BAR_WIDTH) if longest else ""
        remarks = _alarms([item])
        if "oldValue" in item:
            remarks.append(f"{item['oldValue']} -> {item['newValue']}")
        if item["before"] != item["after"]:
            remarks.append(f"{item['before']} -> {item['after']}")
        share = "all" if item["changed"] == item["count"] else f"{item['changed']:,}"
        remark = ", ".join(remarks), "magenta" if _alarms([item]) else ""
        rows.append([item["path"], figures[0], (bar, "cyan"), *figures[1:], share, remark])
    console.table(rows, right=[1, 3, 4, 5], spare=[5, 4, 3, 2])


def _listing(console: Console, params: Json, found: list[Json]) -> None:
    key = params.get("sort") or ("rel" if params.get("top") else "name")
    if key in ("rel", "max", "cos"):
        if measured := [item for item in found if "count" in item]:
            _ranking(console, measured, key)
        _lines(console, [item for item in found if "count" not in item], folds=False)
    elif key != "name":
        _lines(console, found, folds=False)
    else:
        for is_tensor in (True, False):  # the weights come before any settings
            for kind in _MARKS:
                alike = [d for d in found if (d["kind"], d["tensor"]) == (kind, is_tensor)]
                _lines(console, alike, folds=not params.get("all"))


def show_diff(console: Console, params: Json, result: Json) -> None:
    found, files = result["differences"], result["files"]
    before, after = (console.disk_path(result[side]) for side in ("before", "after"))
    same = counted(result["unchanged"], "tensor")
    if result["ok"]:
        console.write(f"no differences from {before} ({same})")
        return
    console.write(console.paint(f"from {before} to {after}", "dim"))
    if result["map"]:
        from graftd.render import change_map

        change_map.draw(console, result["map"])
    if params.get("top") or not result["map"]:
        _listing(console, params, found)
    if not (result["map"] or result["omitted"]):
        console.table([[_MARKS[f["kind"]], f["name"], f["summary"]] for f in files])
    # A map has only tensors, so a removed setting must not be counted as if it were one.
    shown = [item for item in found if item["tensor"]] if result["map"] else found
    counts = {kind: sum(item["kind"] == kind for item in shown) for kind in _MARKS}
    tally = [f"{count:,} {kind}" for kind, count in counts.items() if count]
    if len(shown) < len(found):
        tally.append(counted(len(found) - len(shown), "other difference"))
    if result["omitted"]:
        tally = [f"the top {len(found):,} of {len(found) + result['omitted']:,} differences"]
    if files:
        tally.append(counted(len(files), "other file"))
    console.write(console.paint(f"{', '.join(tally)}; {same} unchanged", "bold"))
    is_plain = not any(params.get(flag) for flag in ("sort", "top", "map", "all"))
    if console.is_terminal and is_plain and sum("count" in item for item in found) > _MANY:
        console.write(console.paint("`--top 10` ranks the changes, and `--map` draws them", "dim"))
