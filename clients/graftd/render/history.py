"""The log and the unsaved changes."""

from __future__ import annotations

import time

from graftd_protocol.paths import printable
from graftd_protocol.units import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Console
    from graftd.transport.connection import Json

_MOST_EFFECTS = 5
_DEPENDENCIES = {
    "copying": "it is being copied",
    "held": "keep it as it is until you save",
    "lost": "it has changed or gone, so `undo` the edit that took them",
}


def show_undo(console: Console, params: Json, result: Json) -> None:
    console.lines(result["effects"])


def show_status(console: Console, params: Json, result: Json) -> None:
    edits = counted(result["unsaved"], "unsaved edit") if result["unsaved"] else "no unsaved edits"
    lines = [f"{console.disk_path(result['file'])}: {edits}"]
    for change in result["changes"]:
        lines.append(f"  {change['command']}  {console.paint('(' + change['author'] + ')', 'dim')}")
        effects = change["effects"] if len(change["effects"]) > 1 else []
        shown = [*effects[:_MOST_EFFECTS], "..."] if len(effects) > _MOST_EFFECTS else effects
        lines += [console.paint(f"    {effect}", "dim") for effect in shown]
    for needed in result["dependencies"]:
        what = f"needs {format_size(needed['bytes'])} of {console.disk_path(needed['file'])}"
        advice = filter(None, [_DEPENDENCIES[needed["state"]], printable(needed["reason"])])
        lines.append(console.paint(f"{what}: {'; '.join(advice)}", "yellow"))
    console.lines(lines)


def show_log(console: Console, params: Json, result: Json) -> None:
    if params.get("script"):
        console.lines(result["script"], wraps=False)
        return
    console.table(
        [
            [
                (str(entry["revision"]), "yellow"),
                (time.strftime("%H:%M:%S", time.localtime(entry["time"])), "dim"),
                (entry["author"], "cyan"),
                entry["command"],
            ]
            for entry in result["entries"]
        ],
        right=[0],
    )


RENDERERS: dict[str, Renderer] = {
    "undo": show_undo,
    "redo": show_undo,
    "revert": show_undo,
    "status": show_status,
    "log": show_log,
}
