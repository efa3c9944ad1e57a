"""What an edit leaves stale in a training checkpoint, and that no rule can bring along."""

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Scalar
from graftd_daemon.models import anatomy, copy_rule, hyperparameters
from graftd_daemon.models.torch import learning_rates
from graftd_protocol import paths
from graftd_protocol.units import listed


def _identities(root: Node) -> dict[paths.Path, int]:
    return {at: id(tensor) for at, tensor in tree.tensors(root)}


def _notice_best(trail: Trail, root: Node) -> None:
    """Warn, at the first edit of the weights, that the Trainer may end on unedited ones."""
    best = tree.find(root, (anatomy.TRAINER_STATE, "best_model_checkpoint"))
    if not best or not isinstance(best.value, Scalar) or not best.value.value:
        return
    if _identities(trail.saved) == _identities(trail.before) != _identities(root):
        name = paths.printable(brief(best, 200))
        progress.warn(
            f"with load_best_model_at_end, the Trainer ends by loading {name} over these weights, "
            f"unless a later step beats it; `set {anatomy.TRAINER_STATE}/best_* None` prevents that"
        )


def review(trail: Trail, root: Node) -> None:
    if not trail.applied:
        return
    copy_rule.review(trail, root)
    hyperparameters.notice_sizes(trail, root)
    _notice_best(trail, root)
    if schedulers := learning_rates.overriders(root, trail.touched):
        progress.warn(
            f"{listed(schedulers)} can undo this at its next step; `undo`, then `lr VALUE`, "
            "changes the schedule too"
        )
