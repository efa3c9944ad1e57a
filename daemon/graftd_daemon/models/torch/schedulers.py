"""A learning rate scheduler keeps lists with an entry for each of its optimizer's groups."""

from collections.abc import Iterator

from graftd_daemon.core import progress
from graftd_daemon.core.edits.change import Remove
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.models import anatomy
from graftd_protocol import paths

_LISTS = ("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs")
_MOMENTUM_LISTS = ("base_momentums", "max_momentums")


def without_groups(before: Node, root: Node, groups: int, gone: set[int]) -> Iterator[Remove]:
    """Remove from schedulers the groups `gone`, of an optimizer that had so many `groups`."""
    if not gone:
        return
    optimizers = [node for _, node in anatomy.parts_of(before) if anatomy.is_optimizer(node)]
    rivals = sum(len(node.children["param_groups"].children) == groups for node in optimizers) - 1
    for path, node in anatomy.parts_of(root):
        lists = [
            (*path, name)
            for name in (*_LISTS, *_MOMENTUM_LISTS)
            if is_kind(entry := node.children.get(name), "list")
            and entry
            and len(entry.children) == groups
        ]
        if lists and rivals:
            progress.warn(
                f"if {paths.spell(path)} schedules it, `rm` that group from its lists too"
            )
        elif lists:
            progress.notice(f"{paths.spell(path)} follows: it no longer lists that group")
            yield Remove(tuple((*at, str(number)) for at in lists for number in sorted(gone)))
