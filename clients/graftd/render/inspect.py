"""Statistics, pictures, differences and health."""

from __future__ import annotations

from collections import Counter

from graftd.render import charts, predictions
from graftd.render.charts import number
from graftd.render.console import width_of
from graftd.render.folded_lines import fold
from graftd_protocol.units import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json

_MEASURES = ("min", "max", "mean", "std")
_COUNTS = (("zeros", "zeros", ""), ("nan", "NaN", "magenta"), ("inf", "Inf", "red"))


def _figures(row: Json) -> list[Cell]:
    counts = [(f"{row[key]:,}", style if row[key] else "dim") for key, _, style in _COUNTS]
    return [*(number(row[key]) for key in _MEASURES), *counts]


def _text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell[0]


def _fits(console: Console, rows: list[list[Cell]]) -> bool:
    widths = (max(width_of(_text(cell)) for cell in column) for column in zip(*rows, strict=True))
    return not console.is_terminal or sum(width + 2 for width in widths) - 2 <= console.width


def _kind(console: Console, row: Json) -> str:
    return f"{console.paint(row['dtype'], 'cyan')} {row['shape']}"


def _facts(console: Console, row: Json, keys: tuple[str, ...], indent: str = "") -> list[str]:
    """Format figures as `min -1  max 1 ...`, on as many lines as the terminal needs."""
    titles = {key: (title, style) for key, title, style in _COUNTS}
    lines, used = [indent], len(indent)
    for key in keys:
        title, style = titles.get(key, (key, ""))
        text = f"{row[key]:,}" if key in titles else number(row[key])
        if style and not row[key]:
            continue
        if used + len(title) + len(text) + 1 > console.width and used > len(indent):
            lines, used = [*lines, indent], len(indent)
        lines[-1] += f"{console.paint(title, style or 'dim')} {console.paint(text, style)}  "
        used += len(title) + len(text) + 3
    return [line.rstrip() for line in lines]


def show_stats(console: Console, params: Json, result: Json) -> None:
    tensors, titles = result["tensors"], [*_MEASURES, *(title for _, title, _ in _COUNTS)]
    if len(tensors) == 1:
        [only] = tensors
        figures = [*(number(only[key], 7) for key in _MEASURES), *_figures(only)[4:]]
        console.write(f"{console.paint(only['path'], 'bold')}  {_kind(console, only)}")
        console.table([[(title, "dim"), cell] for title, cell in zip(titles, figures, strict=True)])
        return
    listed = [*tensors, result["total"] | {"path": "total", "dtype": "", "shape": ""}]
    rows: list[list[Cell]] = [[(title, "dim") for title in ("path", "dtype", "shape", *titles)]]
    rows += [[t["path"], (t["dtype"], "cyan"), str(t["shape"]), *_figures(t)] for t in listed]
    rows[-1][0] = "total", "bold"
    if _fits(console, rows):
        console.table(rows, right=range(3, 10))
    elif _fits(console, brief := [[row[0], *row[3:]] for row in rows]):
        console.table(brief, right=range(1, 8))
    else:
        keys = (*_MEASURES, *(key for key, _, _ in _COUNTS))
        console.lines(
            line
            for t in listed
            for line in (console.paint(t["path"], "bold"), *_facts(console, t, keys, "  "))
        )


def show_hist(console: Console, params: Json, result: Json) -> None:
    if result["file"]:
        console.write(f"saved {console.disk_path(result['file'])}")
        return
    figures = result["statistics"]
    what = _kind(console, figures) if figures["dtype"] else counted(result["tensors"], "tensor")
    scale = ", log scale" if params.get("log") else ""
    console.write(f"{console.paint(result['path'], 'bold')}  {what}{scale}")
    charts.histogram(console, result, bool(params.get("log")))
    console.lines(_facts(console, figures, (*_MEASURES, "zeros")))


def show_heatmap(console: Console, params: Json, result: Json) -> None:
    if result["file"]:
        console.write(f"saved {console.disk_path(result['file'])}")
        return
    console.write(f"{console.paint(result['path'], 'bold')}  {_kind(console, result)}")
    charts.heatmap(console, result)


_MARKS = {
    "removed": ("-", "red"),
    "added": ("+", "green"),
    "renamed": (">", "cyan"),
    "changed": ("~", "yellow"),
}


def _aligned(console: Console, rows: list[list[Cell]]) -> None:
    """Print rows of a mark, a path and a remark. If they are too wide, the remark goes below."""
    if not rows or _fits(console, rows):
        console.table(rows)
        return
    import textwrap

    for mark, path, remark in rows:
        console.table([[mark, path]] if _text(path) else [[mark]])
        lines = textwrap.wrap(_text(remark), max(console.width - 5, 20), break_on_hyphens=False)
        console.lines("     " + line for line in lines)


def _label(text: str, group: list[Json]) -> str:
    return text.replace("\n", " -> ") + (f" ({len(group):,})" if len(group) > 1 else "")


def _likeness(difference: Json) -> tuple[object, ...]:
    """What differences must share to be folded. A new NaN or an all-zero layer stands apart."""
    described = (difference.get(key) for key in ("kind", "before", "after"))
    alarms = (bool(difference.get(key)) for key in ("newNan", "newInf"))
    figures = (key in difference for key in ("maxAbs", "relativeNorm", "cosine"))
    return *described, *alarms, *figures, *difference.get("aspects", ())


def _remark(group: list[Json]) -> Cell:
    """Describe a group of folded differences, by the worst of each figure."""
    first, alarms = group[0], []
    if first["kind"] != "changed":
        return first.get("before") or first.get("after") or "", "dim"
    is_described = not set(first["aspects"]) <= {"values", "attributes"}
    parts = [f"{first['before']} -> {first['after']}"] if is_described else []
    if "attributes" in first["aspects"]:
        parts.append("its attributes differ")
    if "values" in first["aspects"] and "count" not in first:
        parts.append("its contents differ")
    elif "values" in first["aspects"]:
        changed, count = (sum(item[key] for item in group) for key in ("changed", "count"))
        for key, name in (("newNan", "NaN"), ("newInf", "Inf")):
            if first[key]:
                alarms.append(f"{sum(item[key] for item in group):,} new {name}")
        parts += [*alarms, f"{changed:,} of {count:,} differ" if changed < count else "all differ"]
        for key, name, worst, digits in (
            ("maxAbs", "max", max, 3),
            ("relativeNorm", "rel", max, 3),
            ("cosine", "cos", min, 6),
        ):
            if (known := [item[key] for item in group if key in item]) and any(
                item.get("maxAbs", 1) for item in group
            ):
                parts.append(f"{name} {number(worst(known), digits)}")
    return ", ".join(parts), "magenta" if alarms else ""


def show_diff(console: Console, params: Json, result: Json) -> None:
    found, files = result["differences"], result["files"]
    before, after = (console.disk_path(result[side]) for side in ("before", "after"))
    same = counted(result["unchanged"], "tensor")
    if not found and not files:
        console.write(f"no differences from {before} ({same})")
        return
    console.write(console.paint(f"from {before} to {after}", "dim"))
    tally = []
    for kind, mark in _MARKS.items():
        if alike := [difference for difference in found if difference["kind"] == kind]:
            groups = fold(alike, None if params.get("all") else _likeness)
            _aligned(console, [[mark, _label(*each), _remark(each[1])] for each in groups])
            tally.append(f"{len(alike):,} {kind}")
    if files:
        _aligned(console, [[_MARKS[f["kind"]], f["name"], f["summary"]] for f in files])
        tally.append(counted(len(files), "other file"))
    console.write(console.paint(f"{', '.join(tally)}; {same} unchanged", "bold"))


def show_check(console: Console, params: Json, result: Json) -> None:
    findings = result["findings"]
    rows: list[list[Cell]] = []
    for text, group in fold(findings, lambda finding: (finding["severity"], finding["message"])):
        severity = group[0]["severity"]
        mark = severity, "red" if severity == "damage" else "yellow"
        rows.append([mark, _label(text, group), group[0]["message"]])
    _aligned(console, rows)
    if names := result["unusualImports"]:
        console.write(f"an unsafe load would import {counted(len(names), 'other name')}:")
        console.lines(f"  {name}" for name in names)
    damaged = sum(finding["severity"] == "damage" for finding in findings)
    warnings = counted(len(findings) - damaged, "warning")
    verdict = f"damaged: {counted(damaged, 'problem')}" if damaged else "no damage"
    if len(findings) > damaged:
        verdict += f", {warnings}"
    read = f" in {counted(result['tensors'], 'tensor')} ({format_size(result['bytes'])})"
    held = f"; {counted(result['checksums'], 'checksum')} verified" if result["checksums"] else ""
    verdict = console.paint(verdict, "green" if result["ok"] else "red")
    console.write(verdict + (read + held if result["format"] else "; the file does not open"))
    if name := result.get("architecture"):
        kinds = Counter(finding["kind"] for finding in findings)
        words = {"missing": "missing", "shape": "misshapen", "extra": "extra"}
        tally = ", ".join(f"{kinds[kind]:,} {word}" for kind, word in words.items() if kinds[kind])
        console.write(f"against {name}: {tally or 'nothing missing or misshapen'}")
    if result["salvageable"]:
        console.write("`salvage DEST` writes the tensors that are whole to a new file")


def show_salvage(console: Console, params: Json, result: Json) -> None:
    groups = fold(result["lost"], lambda loss: loss["reason"])
    _aligned(console, [[("lost", "red"), _label(*g), (g[1][0]["reason"], "dim")] for g in groups])
    console.write(
        f"rescued {counted(result['rescued'], 'tensor')} to {console.disk_path(result['file'])} "
        f"({result['format']}, {format_size(result['bytes'])}); {len(result['lost']):,} lost"
    )
    if result["unverified"]:
        console.write(f"{result['unverified']:,} of the rescued had no checksum to vouch for them")


RENDERERS: dict[str, Renderer] = {
    "stats": show_stats,
    "hist": show_hist,
    "heatmap": show_heatmap,
    "diff": show_diff,
    "check": show_check,
    "salvage": show_salvage,
    "eval": predictions.show_eval,
}
