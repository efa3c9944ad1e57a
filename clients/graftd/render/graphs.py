"""Graphs, their nodes, and what running them gives."""

from __future__ import annotations

from graftd.render import lanes, predictions
from graftd_protocol.units import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from graftd.render import Renderer
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json


def show_node(console: Console, params: Json, result: Json) -> None:
    for line in result["text"].split("\n"):
        title, gap, rest = line.partition(" ")
        console.write(console.paint(title, "dim") + gap + rest)


def _connections(nodes: dict[int, Json]) -> Iterator[str]:
    for index, node in sorted(nodes.items()):
        if node["inside"]:
            yield f"{index} {node['name']} {node['op']}"
            for source in node["inputs"] + node["controls"]:
                yield f"  |-------{source} {nodes[source]['name']}"


def _dot(nodes: dict[int, Json]) -> Iterator[str]:
    yield "digraph {"
    yield '  node [shape=box, style=rounded, fontname="sans-serif"]'
    for index, node in nodes.items():
        lines = (node[field].replace("\\", "\\\\") for field in ("name", "op", "type"))
        label = "\\n".join(filter(None, lines)).replace('"', '\\"')
        style = ", shape=plain" if node["static"] else ""
        if not node["inside"]:
            style = ", style=dashed"
        yield f'  n{index} [label="{label}"{style}]'
        yield from (f"  n{source} -> n{index}" for source in node["inputs"])
        yield from (f"  n{source} -> n{index} [style=dotted]" for source in node["controls"])
    yield "}"


def _shortened(text: str, room: int) -> str:
    return text if len(text) <= room else "..." + text[len(text) - room + 3 :]


def show_graph(console: Console, params: Json, result: Json) -> None:
    nodes = {node["index"]: node for node in result["nodes"]}
    if params.get("connections") or params.get("dot"):
        console.lines(_dot(nodes) if params.get("dot") else _connections(nodes), wraps=False)
        return
    folds = not params.get("all") and any(n["inside"] and not n["static"] for n in nodes.values())
    sources: dict[int, list[int]] = {}
    for index, node in nodes.items():
        if not (folds and node["static"]) or node["path"] == result["focus"]:
            sources[index] = [each for each in node["inputs"] + node["controls"] if each in sources]
    drawn = lanes.draw(sources, console.unicode)
    taken = max(map(len, drawn), default=0) + 6
    taken += sum(max((len(nodes[n][f]) for n in sources), default=0) for f in ("op", "type"))
    room = max(console.width - taken, 24) if console.is_terminal else 1 << 20
    paths = {index: _shortened(nodes[index]["path"], room) for index in sources}
    room -= max(map(len, paths.values()), default=0) + 2
    rows: list[list[Cell]] = []
    for index, picture in zip(sources, drawn, strict=True):
        node = nodes[index]
        style = "bold" if node["path"] == result["focus"] else "" if node["inside"] else "dim"
        constants = ", ".join(nodes[n]["name"] for n in node["inputs"] if n not in sources)
        remark = _shortened(constants, room) if room >= 12 and node["inside"] else ""
        described = (node["op"], "cyan"), node["type"], (remark, "dim")
        rows.append([(picture, "magenta"), (paths[index], style), *described])
    console.table(rows)
    if result["omitted"]:
        console.note(f"{result['omitted']:,} more nodes follow; name a scope, or add --all")


def show_tensorboard(console: Console, params: Json, result: Json) -> None:
    parts = [f"a graph of {counted(result['nodes'], 'node')}"] if result["nodes"] else []
    if result["histograms"]:
        parts.append(counted(result["histograms"], "histogram"))
    folder = console.disk_path(result["file"].rpartition("/")[0])
    console.write(f"wrote {' and '.join(parts)}; to look: tensorboard --logdir {folder}")


def _described(side: Json) -> str:
    return f"{side['dtype']} {side['shape']}"


def _verdict_with_nans(output: Json) -> str:
    """Lead with the places that are NaN or infinite, which the figures leave out."""
    nans = output["edited"]["nans"], output["other"]["nans"]
    if output["nonFinite"]:
        text = f"differs: {output['nonFinite']:,} NaN or Inf differ"
    else:
        text = "NaN in the same places"
    if any(nans):
        text += f" ({nans[0]:,} NaN in the edited, {nans[1]:,} in the other)"
    if output["maxDifference"] is not None:
        text += f"; elsewhere max diff {output['maxDifference']:.6g}"
    return text


def _verdict(output: Json) -> tuple[str, str]:
    ours, theirs = output["edited"], output["other"]
    if not (ours and theirs):
        return f"only in the {'edited' if ours else 'other'} graph", "yellow"
    if ours["shape"] != theirs["shape"]:
        return f"the other is {_described(theirs)}", "red"
    if ours["nans"] or theirs["nans"] or output["nonFinite"]:
        return _verdict_with_nans(output), "red"
    if output["identical"]:
        return "equal", "green"
    labels = {"maxDifference": "max diff", "relativeNorm": "relative", "cosine": "cosine"}
    figures = [f"{label} {output[f]:.6g}" for f, label in labels.items() if output[f] is not None]
    if output["nonFinite"]:
        figures.append(f"{output['nonFinite']:,} NaN or Inf differ")
    if ours["dtype"] != theirs["dtype"]:
        figures.append(f"the other is {theirs['dtype']}")
    word, style = ("close", "green") if output["equal"] else ("differs", "red")
    return ": ".join(filter(None, [word, ", ".join(figures)])), style


def show_compare(console: Console, params: Json, result: Json) -> None:
    if result["perplexity"]:
        predictions.show_predictions(console, params, result)
        return
    rows: list[list[Cell]] = [
        [("input", "dim"), fed["name"], _described(fed), (fed["source"], "dim")]
        for fed in result["inputs"]
    ]
    for output in result["outputs"]:
        side = output["edited"] or output["other"]
        rows.append([("output", "dim"), output["name"], _described(side), _verdict(output)])
    console.table(rows)
    titles = {"edited": "edited", "other": "other" if params.get("other") else "saved"}
    for output in result["outputs"]:
        tops = {titles[key]: output[key]["top"] for key in titles if output[key]}
        if ranks := max(map(len, tops.values())):
            table: list[list[Cell]] = [[(f"top of {output['name']}", "bold")]]
            table += [[str(rank + 1)] for rank in range(ranks)]
            for title, top in tops.items():
                table[0] += [(title, "bold"), ""]
                for row, found in zip(table[1:], top + [None] * ranks, strict=False):
                    name = found and f"{found['index']} {found['label'] or ''}".rstrip()
                    row += [name, f"{found['score']:.6g}"] if found else ["", ""]
            console.write("")
            console.table(table)


RENDERERS: dict[str, Renderer] = {
    "node": show_node,
    "graph": show_graph,
    "tensorboard": show_tensorboard,
    "compare": show_compare,
}
