"""What must follow an edit, as one small rule for each convention.

No command knows a framework, and so every command gets these right. The rules that run once for
each command report in a line each, and `--no-follow` leaves them out.
"""

from graftd_daemon.core.edits import conventions
from graftd_daemon.core.edits.edit import Rules
from graftd_daemon.models import copy_rule, gguf, optax
from graftd_daemon.models.hf import components, config_rule
from graftd_daemon.models.quantized import guard, torchao_notes
from graftd_daemon.models.torch import (
    average_lists,
    masks,
    module_metadata,
    module_sizes,
    optimizer_state,
    wrappers,
)

RULES = Rules(
    per_change=[conventions.follow, module_metadata.follow],
    extensions=[copy_rule.follow],
    per_command=[
        guard.follow,
        torchao_notes.follow,
        optimizer_state.follow,
        average_lists.follow,
        optax.follow,
        masks.follow,
        module_sizes.follow,
        config_rule.follow,
        components.follow,
        optimizer_state.follow_in_folder,
        gguf.follow,
        wrappers.follow,
        conventions.follow_command,
    ],
)
