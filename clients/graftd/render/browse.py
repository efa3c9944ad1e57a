"""Listings and values. Without flags, these print what graftr prints."""

from __future__ import annotations

from graftd_protocol import paths
from graftd_protocol.units import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json


def _name(entry: Json, whole_path: bool, label: str = "") -> tuple[str, str]:
    text = label or (entry["path"] if whole_path else paths.split(entry["path"])[-1])
    if entry["directory"]:
        return text if text == "/" else text + "/", "dim" if entry.get("hidden") else "blue"
    return text, "dim" if entry.get("hidden") else ""


def _quantization(weight: Json, is_whole: bool) -> str:
    if weight["bits"] is None:
        return f"{weight['scheme']}, not decoded"
    bits = f"{weight['bits']:.3g} bits"
    return bits if is_whole else f"{weight['scheme']} codes of {weight['shape']}, {bits}"


def details(entry: Json) -> list[Cell]:
    """The cells of a long listing: type, shape, size and remarks, or type and value."""
    remarks = [entry.get("type", "")] if entry["kind"] == "tensor" else []
    if weight := entry.get("quantized"):
        remarks = [_quantization(weight, entry.get("type") == weight["scheme"])]
    remarks += [entry["device"]] if entry.get("device", "cpu") != "cpu" else []
    remarks += [f"resident on {entry['resident']}"] if "resident" in entry else []
    remarks += [f"gives {entry['value']}"] if "value" in entry else []
    remarks += [entry.get("note", "")]
    remark = ", ".join(filter(None, remarks)), "magenta"
    if entry["kind"] == "tensor":
        return [
            (entry["dtype"], "cyan"),
            str(entry["shape"]),
            (format_size(entry["bytes"]), "dim"),
            remark,
        ]
    kind = entry.get("type", "").rpartition(".")[2], "dim"
    if "preview" in entry:
        return [kind, (entry["preview"], "green")]
    size = format_size(entry["bytes"]) if entry.get("bytes") else ""
    return [kind, (counted(entry.get("children", 0), "entry"), "dim"), (size, "dim"), remark]


def ranked_figure(entry: Json, params: Json) -> Cell:
    """The figure by which `--sort` ranked an entry, unless that is its size."""
    if (figure := entry.get("figure")) is None:
        return ""
    text = f"{figure:,}" if isinstance(figure, int) else f"{figure:.4g}"
    return f"{params['sort']} {text}", "bold"


def _entries(console: Console, params: Json, entries: list[Json], whole_paths: bool) -> None:
    is_ranked = params.get("top") or params.get("sort", "name") != "name"
    if not (params.get("long") or (is_ranked and console.is_terminal)):
        console.lines((console.paint(*_name(e, whole_paths)) for e in entries), wraps=False)
        return
    rows: list[list[Cell]] = []
    for entry in entries:
        mark = "*" if entry.get("changed") else ""
        name = _name(entry, whole_paths)
        rows.append([(mark, "yellow"), name, ranked_figure(entry, params), *details(entry)])
    console.table(rows, right=[5], spare=[3])


def show_ls(console: Console, params: Json, result: Json) -> None:
    _entries(console, params, result["entries"], result["directory"] is None)
    if console.is_terminal and (omitted := result["total"] - len(result["entries"])):
        console.write(console.paint(f"and {omitted:,} more", "dim"))


def show_find(console: Console, params: Json, result: Json) -> None:
    _entries(console, params, result["entries"], True)


def show_tree(console: Console, params: Json, result: Json) -> None:
    tee, corner, bar, times = (
        ("├─ ", "└─ ", "│  ", "\u00d7") if console.unicode else ("|- ", "`- ", "|  ", "x")
    )
    rows: list[list[Cell]] = []
    margins: list[str] = []
    for row in result["rows"]:
        entry, depth = row["entry"], row["depth"]
        del margins[max(depth - 1, 0) :]
        name, style = _name(entry, False, row["label"])
        if depth:
            name = "".join(margins) + (corner if row["last"] else tee) + name
            margins.append("   " if row["last"] else bar)
        each = ""
        if row["repeat"] > 1:
            name, each = f"{name} {times}{row['repeat']}", " each"
        if entry["kind"] != "directory" or "preview" in entry:
            rows.append([(name, style), *details(entry)])
        elif entry.get("parameters"):
            rows.append([(name, style), (counted(entry["parameters"], "parameter") + each, "dim")])
        else:
            rows.append([(name, style), ""])
    console.table(rows, right=[3])


def show_pwd(console: Console, params: Json, result: Json) -> None:
    console.write(result["path"])


def show_cat(console: Console, params: Json, result: Json) -> None:
    for node in result["nodes"]:
        if len(result["nodes"]) > 1:
            console.write(console.paint(node["path"] + ":", "bold"))
        console.lines([node["text"]], wraps=False)


def show_shape(console: Console, params: Json, result: Json) -> None:
    tensors = result["tensors"]
    console.lines(
        f"{t['path']} : {t['shape']}" if tensors[1:] else str(t["shape"]) for t in tensors
    )


RENDERERS: dict[str, Renderer] = {
    "ls": show_ls,
    "find": show_find,
    "tree": show_tree,
    "pwd": show_pwd,
    "cat": show_cat,
    "shape": show_shape,
}
