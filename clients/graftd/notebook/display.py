"""Draw a result, with the terminal's renderer unless a page has a better one."""

from typing import Any

from graftd import render
from graftd.notebook.page import Page, Transcript
from graftd.notebook.pictures import PICTURES
from graftd_protocol.paths import printable
from graftd_protocol.table import Command
from graftd_protocol.units import counted

Json = dict[str, Any]


def _draw(console: Transcript, command: Command, params: Json, result: Json) -> None:
    is_picture_file = command.name in ("hist", "heatmap") and result["file"]
    if command.name == "each":  # the shell prints these as they come
        from graftd.render.runs import show_outcome

        for row in result["rows"]:
            show_outcome(console, row, max(len(each["name"]) for each in result["rows"]))
    if isinstance(console, Page) and command.name in PICTURES and not is_picture_file:
        PICTURES[command.name](console, params, result)
    else:
        render.show(console, command, params | {"long": True}, result)
    if not console.parts and "effects" in result:
        console.write(console.paint(counted(result["unsaved"], "unsaved edit"), "dim"))
    for text in result.get("notices", ()) if console.parts else ():
        console.note(printable(text))


def drawn(command: Command, params: Json, result: Json, as_html: bool) -> str | None:
    """A result as HTML or as text. None means that it is better shown as the dict it is."""
    # A heatmap's cells were chosen before anyone knew the width, and its rows must not wrap.
    console = Page() if as_html else Transcript(200 if command.name == "heatmap" else None)
    try:
        _draw(console, command, params, result)
    except (LookupError, TypeError):  # its owner has changed it
        return None
    if not console.parts:
        return None
    return console.html() if isinstance(console, Page) else "\n".join(console.parts)
