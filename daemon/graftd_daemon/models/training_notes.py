"""What an edit leaves stale in a training checkpoint, and that no rule can bring along."""

from graftd_daemon.core import progress
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import copy_rule, hyperparameters
from graftd_daemon.models.torch import learning_rates
from graftd_protocol.units import listed


def review(trail: Trail, root: Node) -> None:
    if not trail.applied:
        return
    copy_rule.review(trail, root)
    hyperparameters.notice_sizes(trail, root)
    if schedulers := learning_rates.overriders(root, trail.touched):
        progress.warn(
            f"{listed(schedulers)} can undo this at its next step; `undo`, then `lr VALUE`, "
            "changes the schedule too"
        )
