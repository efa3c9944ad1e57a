"""Statistics, pictures, differences and health."""

from __future__ import annotations

from collections import Counter

from graftd.render import charts, differences, predictions
from graftd.render.charts import number
from graftd.render.folded_lines import fold, label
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


def _ranking(console: Console, result: Json, key: str) -> None:
    """A line for each tensor: the figure that it is ranked by, and as many others as fit."""
    listed = [*result["tensors"], result["total"] | {"path": "total"}]
    alarms = [name for name in ("nan", "inf") if result["total"][name]]
    first = {"size": ["dtype", "count"], "name": []}.get(key, [key])
    keys = list(dict.fromkeys([*first, *alarms, "absmax", "std", "mean", "min", "max", "zeros"]))
    counts = {name: (title, style) for name, title, style in _COUNTS} | {"count": ("count", "")}

    def cell(row: Json, name: str) -> Cell:
        if name in counts:
            return f"{row[name]:,}", counts[name][1] if row[name] else "dim"
        return (row[name] or "", "cyan") if name == "dtype" else number(row[name])

    rows: list[list[Cell]] = [[(counts.get(name, [name])[0], "dim") for name in ("path", *keys)]]
    rows += [[row["path"], *(cell(row, name) for name in keys)] for row in listed]
    everything = len(result["tensors"]) + result["omitted"]
    rows[-1][0] = f"total of {counted(everything, 'tensor')}", "bold"
    spare = range(len(keys), max(len({*first, *alarms}), 1), -1)
    console.table(rows, right=range(1, len(keys) + 1), spare=spare)


def show_stats(console: Console, params: Json, result: Json) -> None:
    tensors, titles = result["tensors"], [*_MEASURES, *(title for _, title, _ in _COUNTS)]
    if params.get("top") or params.get("sort", "name") != "name":
        _ranking(console, result, params.get("sort", "absmax"))
        return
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
    if console.fits(rows):
        console.table(rows, right=range(3, 10))
    elif console.fits(brief := [[row[0], *row[3:]] for row in rows]):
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


def show_check(console: Console, params: Json, result: Json) -> None:
    findings = result["findings"]
    rows: list[list[Cell]] = []
    for text, group in fold(findings, lambda finding: (finding["severity"], finding["message"])):
        severity = group[0]["severity"]
        mark = severity, "red" if severity == "damage" else "yellow"
        rows.append([mark, label(text, group), group[0]["message"]])
    console.table(rows)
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
        kinds = Counter(f["kind"] for f in findings if not f.get("path", "").startswith("/__"))
        words = {"missing": "missing", "shape": "misshapen", "extra": "extra"}
        tally = ", ".join(f"{kinds[kind]:,} {word}" for kind, word in words.items() if kinds[kind])
        console.write(f"against {name}: {tally or 'nothing missing or misshapen'}")
    if result["salvageable"]:
        console.write("`salvage DEST` writes the tensors that are whole to a new file")


def show_salvage(console: Console, params: Json, result: Json) -> None:
    groups = fold(result["lost"], lambda loss: loss["reason"])
    console.table([[("lost", "red"), label(*g), (g[1][0]["reason"], "dim")] for g in groups])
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
    "diff": differences.show_diff,
    "check": show_check,
    "salvage": show_salvage,
    "eval": predictions.show_eval,
}
