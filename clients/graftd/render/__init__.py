"""Results as text.

Each group in `help` has a module, whose `RENDERERS` maps a command's name to the function that
prints its result. An edit without one is silent, unless it is a dry run.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from graftd.render.console import Console
    from graftd.transport.connection import Json
    from graftd_protocol.table import Command

    Renderer = Callable[[Console, Json, Json], None]  # takes the parameters, then the result


def renderers(group: str | None) -> dict[str, Renderer]:
    """Import one group's renderers and no others, to keep a one-shot call fast."""
    match group:
        case "Browse":
            from graftd.render.browse import RENDERERS
        case "Measure":
            from graftd.render.measure import RENDERERS
        case "Inspect":
            from graftd.render.inspect import RENDERERS
        case "Runs":
            from graftd.render.runs import RENDERERS
        case "Edit":
            from graftd.render.edit import RENDERERS
        case "Tensors":
            from graftd.render.tensors import RENDERERS
        case "Graphs":
            from graftd.render.graphs import RENDERERS
        case "History":
            from graftd.render.history import RENDERERS
        case "Files":
            from graftd.render.files import RENDERERS
        case "Session":
            from graftd.render.session import RENDERERS
        case _:
            return {}
    return RENDERERS


def prepare(console: Console, command: Command, params: Json) -> None:
    """Add the parameters that depend on the terminal."""
    if command.name == "heatmap":
        from graftd.render.charts import heatmap_room

        params["room"] = heatmap_room(console)
    elif command.name == "cat" and console.is_terminal:
        params["width"] = console.width


def show(console: Console, command: Command, params: Json, result: Json) -> None:
    if result.get("dryRun") and "effects" in result:
        console.lines(
            [f"would {effect}" for effect in result["effects"]] or ["would change nothing"]
        )
    elif renderer := renderers(command.group).get(command.name):
        renderer(console, params, result)
