"""Results as text.

A command's renderer is the function `show_NAME(console, params, result)` in the module named after
its group in `help`. An edit without one is silent, unless it is a dry run.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.connection import Json
    from graftd.render.console import Console
    from graftd_protocol.table import Command


def show(console: Console, command: Command, params: Json, result: Json) -> None:
    if result.get("dryRun"):
        console.lines(
            [f"would {effect}" for effect in result["effects"]] or ["would change nothing"]
        )
        return
    module = f"graftd.render.{str(command.group).lower()}"
    __import__(module)
    renderer = getattr(sys.modules[module], "show_" + command.name.replace("-", "_"), None)
    if renderer is not None:
        renderer(console, params, result)
