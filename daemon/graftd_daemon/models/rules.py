"""What must follow an edit, as one small rule for each convention.

Further changes become part of the same undo step, so no command knows a format, and every command
gets it right. `RULES` keep the file itself valid, and see each change with the trees before and
after it. `DEPENDANTS` keep the model usable: they run once, on what the whole command did, report
in a line each, and are left out by `--no-follow`.
"""

from collections.abc import Callable, Iterable

from graftd_daemon.core.edits import conventions
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import gguf, optax
from graftd_daemon.models.hf import config
from graftd_daemon.models.torch import (
    masks,
    module_metadata,
    module_sizes,
    optimizer_state,
    wrappers,
)

Rule = Callable[[Node, Node, Change], Iterable[Change]]
Dependant = Callable[[Trail, Node, Callable[[Change], Node]], None]

RULES: list[Rule] = [conventions.follow, module_metadata.follow]
DEPENDANTS: list[Dependant] = [
    optimizer_state.follow,
    optax.follow,
    masks.follow,
    module_sizes.follow,
    config.follow,
    gguf.follow,
    wrappers.follow,
    conventions.follow_command,
]
