"""Results as text.

A command's renderer is the function `show_NAME(console, params, result)` in the module named after
its group in `help`. An edit without one is silent, unless it is a dry run.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render.console import Console
    from graftd.transport.connection import Json
    from graftd_protocol.table import Command


def _call(verb: str, command: Command, *arguments: object) -> None:
    module = f"graftd.render.{str(command.group).lower()}"
    __import__(module)
    function = getattr(sys.modules[module], f"{verb}_{command.name.replace('-', '_')}", None)
    if function is not None:
        function(*arguments)


def prepare(console: Console, command: Command, params: Json) -> None:
    """Let a view add what depends on the terminal, by `prepare_NAME(console, params)`."""
    _call("prepare", command, console, params)


def show(console: Console, command: Command, params: Json, result: Json) -> None:
    if result.get("dryRun") and "effects" in result:
        console.lines(
            [f"would {effect}" for effect in result["effects"]] or ["would change nothing"]
        )
        return
    _call("show", command, console, params, result)
