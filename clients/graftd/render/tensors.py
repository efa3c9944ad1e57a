"""What a merge did. The other tensor edits print nothing."""

from __future__ import annotations

from graftd.render.folded_lines import fold
from graftd_protocol.units import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Console
    from graftd.transport.connection import Json


def show_avg(console: Console, params: Json, result: Json) -> None:
    weights = ", ".join(f"{weight:.4g}" for weight in result["weights"])
    kept = f"; kept {counted(result['kept'], 'other')}" if result["kept"] else ""
    console.write(f"averaged {counted(result['averaged'], 'tensor')} with weights {weights}{kept}")


def _gradient(values: list[float]) -> str:
    return ":".join(f"{value:.4g}" for value in values)


def show_merge(console: Console, params: Json, result: Json) -> None:
    settings = [f"{name} {_gradient(result[name])}" for name in ("density", "t") if result[name]]
    if result["weights"]:
        settings.insert(0, f"weights {', '.join(map(_gradient, result['weights']))}")
    if result["seed"] is not None:
        settings.append(f"seed {result['seed']}")
    if result["kept"]:
        settings.append(f"kept {counted(result['kept'], 'other')}")
    merged = f"{counted(result['merged'], 'tensor')} of {len(result['files']) + 1} models"
    console.write("; ".join([f"merged {merged} by {result['method']}", *settings]))


def show_add_tokens(console: Console, params: Json, result: Json) -> None:
    console.table([[str(token["id"]), repr(token["content"])] for token in result["added"]])
    added = counted(len(result["added"]), "token")
    console.write(f"added {added}; the table has {result['rows']:,} rows")


def _recipe(layer: Json) -> str:
    layout = "transposed (inputs by outputs)" if layer["transposed"] else "outputs by inputs"
    kind = "DoRA, " if layer["dora"] else ""
    return f"{kind}rank {layer['rank']}, scale {layer['scale']:.6g}, {layout}"


def show_merge_lora(console: Console, params: Json, result: Json) -> None:
    rows = [[label, _recipe(group[0])] for label, group in fold(result["layers"], _recipe)]
    rows += [[path, counted(len(own), "trained token")] for path, own in result["tokens"].items()]
    taken = fold([{"path": path} for path in result["replaced"]], lambda _: "")
    console.table([[label, "taken from the adapter"] for label, _ in taken] + rows)
    rule = "alpha / sqrt(rank)" if result["rankStabilised"] else "alpha / rank"
    if result["strength"] != 1:
        rule = f"{result['strength']:g} * {rule}"
    console.write(f"merged {counted(len(result['layers']), 'layer')}; the scale is {rule}")


def show_extract_lora(console: Console, params: Json, result: Json) -> None:
    layers = [
        {**layer, "path": "/" + layer["name"].replace(".", "/")} for layer in result["layers"]
    ]
    rows = []
    for label, group in fold(layers, lambda layer: None):
        shares = sorted(layer["captured"] for layer in group)
        span = dict.fromkeys(f"{share:.0%}" for share in (shares[0], shares[-1]))
        rows.append([label, f"{' to '.join(span)} captured"])
    for label, group in fold(result["leftOut"], lambda each: each["reason"]):
        share = sum(each["share"] for each in group)
        rows.append([label, f"left out, {group[0]['reason']}: {share:.1%} of the difference"])
    console.table(rows)
    console.write(
        f"wrote {result['file']} ({format_size(result['bytes'])}); rank {result['rank']} captures "
        f"{result['captured']:.1%} of the squared difference"
    )


RENDERERS: dict[str, Renderer] = {
    "add-tokens": show_add_tokens,
    "avg": show_avg,
    "extract-lora": show_extract_lora,
    "merge": show_merge,
    "merge-lora": show_merge_lora,
}
