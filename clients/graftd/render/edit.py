"""Most edits print nothing."""

from __future__ import annotations

from graftd_protocol.units import counted, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Cell, Console
    from graftd.transport.connection import Json

_FIT_FACTS = ("shape", "expected", "sure", "applied", "reason")


def show_device(console: Console, params: Json, result: Json) -> None:
    sign = "->" if "device" in params else ":"
    console.lines(f"{tensor['path']} {sign} {tensor['device']}" for tensor in result["tensors"])


def show_lr(console: Console, params: Json, result: Json) -> None:
    rows: list[list[Cell]] = []
    for group in result["groups"]:
        rate = "none" if group["lr"] is None else f"{group['lr']:g}"
        initial = "" if group["initial"] is None else f"initially {group['initial']:g}"
        rows.append([group["path"], rate, (initial, "dim")])
    console.table(rows)


def show_link(console: Console, params: Json, result: Json) -> None:
    for group in result["groups"]:
        console.write(f"group {group['group']}: {listed(group['parameters'], 4)}")


def _folded(items: list[Json], old: str, new: str = "") -> list[tuple[str, Json]]:
    """Label items by their dotted keys, with repeated layers folded as paths are."""
    from graftd.render.folded_lines import fold

    def as_path(key: str) -> str:
        return key.replace("/", "\1").replace(".", "/")

    fields = {"old": old, "path": new} if new else {"path": old}
    rows = [item | {name: as_path(item[key]) for name, key in fields.items()} for item in items]
    groups = fold(rows, lambda row: str([row.get(name) for name in _FIT_FACTS]))
    return [
        (label.replace("/", ".").replace("\1", "/").replace("\n", " -> "), group[0])
        for label, group in groups
    ]


def _conversions(items: list[Json]) -> list[tuple[str, Json]]:
    """Label conversions. A piece of a tensor, or a join of several, goes by its new name alone."""
    from collections import Counter

    uses = Counter(old for item in items for old in item["old"])
    whole, parts = [], []
    for item in items:
        if len(item["old"]) == uses[item["old"][0]] == 1:
            whole.append(item | {"old": item["old"][0]})
        else:
            parts.append({name: value for name, value in item.items() if name != "old"})
    return [*_folded(whole, "old", "new"), *_folded(parts, "new")]


def show_fit(console: Console, params: Json, result: Json) -> None:
    rows: list[list[Cell]] = []
    for kind, style in (("missing", "red"), ("unexpected", "yellow"), ("misshapen", "magenta")):
        for label, item in _folded(result[kind], "key"):
            shapes = [str(item[side]) for side in ("shape", "expected") if item[side] is not None]
            rows.append([(kind, style), label, (", and the reference has ".join(shapes), "dim")])
    console.table(rows)
    rows, conversions = [], result.get("conversions", [])
    for label, item in _folded(result["renames"], "old", "new"):
        verb = "renamed" if item["applied"] else "rename" if item["sure"] else "perhaps"
        rows.append([(verb, "green" if item["sure"] else "cyan"), label, (item["reason"], "dim")])
    for label, item in _conversions(conversions):
        verb = "converted" if item["applied"] else "convert" if item["sure"] else "perhaps"
        rows.append([(verb, "green" if item["sure"] else "cyan"), label, (item["reason"], "dim")])
    console.table(rows)
    kinds = [kind for kind in ("missing", "unexpected", "misshapen") if result[kind]]
    tally = "".join(f", {len(result[kind]):,} {kind}" for kind in kinds)
    verdict = console.paint(*(("fits", "green") if result["ok"] else ("does not fit", "red")))
    console.write(f"{verdict}: {result['matched']:,} matching{tally}")
    changes, noun = [*result["renames"], *conversions], "change" if conversions else "rename"
    if not params.get("apply") and (sure := sum(item["sure"] for item in changes)):
        console.write(f"--apply makes the {counted(sure, noun)} that it is sure of")
    if not params.get("accept") and not all(item["sure"] for item in changes):
        console.write("--apply --accept also makes those marked perhaps; --pairs FILE names others")


RENDERERS: dict[str, Renderer] = {
    "device": show_device,
    "fit": show_fit,
    "link": show_link,
    "lr": show_lr,
}
