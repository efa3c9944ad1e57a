"""Counts and summaries."""

from __future__ import annotations

from graftd_protocol.units import counted, format_size, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json

_BAR_WIDTH = 16


def show_parameters(console: Console, params: Json, result: Json) -> None:
    console.write(f"{result['parameters']:,}")


def show_hash(console: Console, params: Json, result: Json) -> None:
    for_dense = "  (of its dense values)"
    console.lines(
        f"{t['sha256'] or t['denseSha256'] or '-' * 64}  {t['path']}"
        + for_dense * bool(t["denseSha256"])
        for t in result["tensors"]
    )


def show_du(console: Console, params: Json, result: Json) -> None:
    total = result["total"]
    rows: list[list[Cell]] = []
    for usage in [*result["entries"], total]:
        share = round(_BAR_WIDTH * usage["bytes"] / max(total["bytes"], 1))
        bar = "█" * share * (console.is_terminal and console.unicode and usage is not total)
        waste = f"+ {format_size(usage['unreachable'])} unreachable" * bool(usage["unreachable"])
        style = "bold" * (usage is total)
        rows.append(
            [
                (format_size(usage["bytes"]), style),
                (bar, "cyan"),
                (usage["path"], style),
                (waste, "yellow"),
            ]
        )
    console.table(rows, right=[0])


def show_info(console: Console, params: Json, result: Json) -> None:
    files = f" in {len(result['files'])} files" * (len(result["files"]) > 1)
    waste = f"; {format_size(result['unreachable'])} more is unreachable" * bool(
        result["unreachable"]
    )
    facts = {
        "file": [console.disk_path(result["file"])],
        "format": [f"{result['format']}, {format_size(result['fileBytes'])}{files}"],
        "path": [result["path"]] * (result["path"] != "/"),
        "tensors": [
            f"{result['tensors']:,}, with {counted(result['parameters'], 'parameter')} "
            f"in {format_size(result['bytes'])}{waste}"
        ],
        "values": [f"{result['values']:,}"] * bool(result["values"]),
        "dtypes": [
            f"{s['name']}: {counted(s['tensors'], 'tensor')}, {format_size(s['bytes'])}"
            for s in result["dtypes"]
        ],
        "devices": [f"{s['name']}: {counted(s['tensors'], 'tensor')}" for s in result["devices"]],
        "ties": [" = ".join(group) for group in result["ties"]],
        "classes": result["classes"],
        "metadata": [f"{key}: {text}" for key, text in result["metadata"]],
        "hidden": [listed(result["hidden"])] * bool(result["hidden"]),
        "unsaved": [counted(result["unsaved"], "edit")] * bool(result["unsaved"]),
    }
    console.table(
        [
            [(label * (n == 0), "dim"), line]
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
