"""Counts and summaries."""

from __future__ import annotations

from graftd.render import charts
from graftd.render.browse import ranked_figure
from graftd_protocol.units import counted, format_size, listed, shortened

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json

_BAR_WIDTH = 16
_MANY = 20
_MOST_ENDS = 20


def show_parameters(console: Console, params: Json, result: Json) -> None:
    console.write(f"{result['parameters']:,}")


def show_hash(console: Console, params: Json, result: Json) -> None:
    lines = (
        f"{t['sha256'] or t['denseSha256'] or '-' * 64}  {t['path']}"
        + ("  (of its dense values)" if t["denseSha256"] else "")
        for t in result["tensors"]
    )
    console.lines(lines, wraps=False)


def show_du(console: Console, params: Json, result: Json) -> None:
    total = result["total"]
    rows: list[list[Cell]] = []
    largest = max((usage["bytes"] for usage in result["entries"]), default=0)
    for usage in [*result["entries"], total]:
        has_bar = console.is_terminal and largest and usage is not total
        bar = charts.bar(console, usage["bytes"] / largest, _BAR_WIDTH) if has_bar else ""
        waste = f"+ {format_size(usage['unreachable'])} unreachable" if usage["unreachable"] else ""
        size, style = format_size(usage["bytes"]), "bold" if usage is total else ""
        rows.append([(size, style), (bar, "cyan"), (usage["path"], style)])
        rows[-1] += [ranked_figure(usage, params), (waste, "yellow")]
    if result["omitted"]:
        rows.insert(-1, ["", "", (f"and {result['omitted']:,} more", "dim")])
    console.table(rows, right=[0], spare=[1])
    if console.is_terminal and not params and total["tensors"] > _MANY * len(result["entries"]):
        console.write(console.paint("`du --kinds` ranks the tensors at any depth", "dim"))


def _graph_facts(graph: Json | None) -> dict[str, list[str]]:
    if graph is None:
        return {}
    versions = [f"IR version {graph['irVersion']}"] if graph["irVersion"] else []
    return {
        "graph": [", ".join([counted(graph["nodes"], "node"), *versions])],
        "opsets": [f"{each['domain']} {each['version']}" for each in graph["opsets"]],
        **{
            ends: shortened([f"{end['name']}: {end['type']}" for end in graph[ends]], _MOST_ENDS)
            for ends in ("inputs", "outputs")
        },
    }


def show_info(console: Console, params: Json, result: Json) -> None:
    files = f" in {len(result['files'])} files" if len(result["files"]) > 1 else ""
    unreachable = result["unreachable"]
    waste = f"; {format_size(unreachable)} more is unreachable" if unreachable else ""
    facts = {
        "file": [console.disk_path(result["file"])],
        "format": [f"{result['format']}, {format_size(result['fileBytes'])}{files}"],
        "path": [result["path"]] if result["path"] != "/" else [],
        **_graph_facts(result["graph"]),
        "tensors": [
            f"{result['tensors']:,}, with {counted(result['parameters'], 'parameter')} "
            f"in {format_size(result['bytes'])}{waste}"
        ],
        "values": [f"{result['values']:,}"] if result["values"] else [],
        "dtypes": [
            f"{s['name']}: {counted(s['tensors'], 'tensor')}, {format_size(s['bytes'])}"
            for s in result["dtypes"]
        ],
        "quantized": [
            f"{s['name']}: {counted(s['tensors'], 'weight')}, "
            + (f"{s['bits']:.3g} bits for each value" if s["bits"] else "not all decoded")
            for s in result["schemes"]
        ],
        "devices": [f"{s['name']}: {counted(s['tensors'], 'tensor')}" for s in result["devices"]],
        "ties": [" = ".join(group) for group in result["ties"]],
        "classes": result["classes"],
        "metadata": [f"{key}: {text}" for key, text in result["metadata"]],
        "hidden": [listed(result["hidden"])] if result["hidden"] else [],
        "unsaved": [counted(result["unsaved"], "edit")] if result["unsaved"] else [],
    }
    console.table(
        [
            [(label if n == 0 else "", "dim"), line]
            for label, lines in facts.items()
            for n, line in enumerate(lines)
        ]
    )


RENDERERS: dict[str, Renderer] = {
    "parameters": show_parameters,
    "hash": show_hash,
    "du": show_du,
    "info": show_info,
}
