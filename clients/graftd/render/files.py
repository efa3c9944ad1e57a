"""What was written, and where."""

from __future__ import annotations

from graftd_protocol.paths import printable
from graftd_protocol.units import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Console
    from graftd.transport.connection import Json


_FATES = {"written": "write", "kept": "keep", "removed": "remove", "leftBehind": "leave behind"}


def _show_plan(console: Console, result: Json) -> None:
    for field, verb in _FATES.items():
        for path in result[field]:
            slash = "/" if path.endswith("/") else ""
            console.write(f"{verb:<14}{console.disk_path(path).rstrip('/')}{slash}")
    needs = f"{result['format']}, needs {format_size(result['spaceNeeded'])}"
    console.write(f"would save {console.disk_path(result['file'])} ({needs})")


def show_save(console: Console, params: Json, result: Json) -> None:
    if result.get("dryRun"):
        _show_plan(console, result)
        return
    written = f"{result['format']}, {format_size(result['bytes'])} written"
    console.write(f"saved {console.disk_path(result['file'])} ({written})")


def show_reindex(console: Console, params: Json, result: Json) -> None:
    index = console.disk_path(result["file"])
    size = f"{counted(result['tensors'], 'tensor')} in {counted(len(result['shards']), 'shard')}"
    if not result["changed"]:
        console.write(f"{index} is right as it is ({size})")
        return
    changes = (
        f"{len(result['added']):,} added, {len(result['removed']):,} removed, "
        f"{result['moved']:,} moved"
    )
    console.write(f"{'would write' if result['dryRun'] else 'wrote'} {index} ({size}; {changes})")


def show_where(console: Console, params: Json, result: Json) -> None:
    console.write(printable(result["file"]))


RENDERERS: dict[str, Renderer] = {
    "save": show_save,
    "export": show_save,
    "reindex": show_reindex,
    "where": show_where,
}
