"""The log and the unsaved changes."""

from __future__ import annotations

import time

from graftd_protocol.units import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.connection import Json
    from graftd.render.console import Console

_MOST_EFFECTS = 5


def show_undo(console: Console, params: Json, result: Json) -> None:
    console.lines(result["effects"])


show_redo = show_revert = show_undo


def show_status(console: Console, params: Json, result: Json) -> None:
    edits = counted(result["unsaved"], "unsaved edit") if result["unsaved"] else "no unsaved edits"
    lines = [f"{console.disk_path(result['file'])}: {edits}"]
    for change in result["changes"]:
        lines.append(f"  {change['command']}  {console.paint('(' + change['author'] + ')', 'dim')}")
        effects = change["effects"] if len(change["effects"]) > 1 else []
        shown = effects[:_MOST_EFFECTS] + ["..."] * (len(effects) > _MOST_EFFECTS)
        lines += [console.paint(f"    {effect}", "dim") for effect in shown]
    console.lines(lines)


def show_log(console: Console, params: Json, result: Json) -> None:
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
