"""Every command, declared once beside its handler.

The protocol's methods, the command line, help, completion, the reference and the Python and
TypeScript bindings all come from these declarations. Run `make generate` after changing one.
"""

import importlib
import pkgutil

from graftd_daemon.commands.framework.declare import COMMANDS, Command


def table() -> dict[str, Command]:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return COMMANDS
