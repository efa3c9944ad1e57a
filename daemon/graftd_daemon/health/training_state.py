"""Findings in a folder's training state: whether its parts fit the weights, and each other."""

from collections import Counter
from collections.abc import Iterator

from graftd_daemon.core import tree
from graftd_daemon.core.tree.node import Node
from graftd_daemon.health.findings import Finding
from graftd_daemon.models import anatomy
from graftd_daemon.models.torch import folder_links, optimizer_links
from graftd_protocol import paths
from graftd_protocol.units import counted


def _slots(root: Node) -> Iterator[Finding]:
    # Accelerate's further optimizers may train other models, whose files are not in the tree.
    node = root.children.get(entry := anatomy.FOLDER_OPTIMIZERS[0])
    slots = optimizer_links.slots_of(node) if node and anatomy.is_optimizer(node) else None
    if not slots:
        return
    shapes = folder_links.lineup(root).shapes
    spare = Counter(s.shape for s in slots if s.shape is not None) - Counter(shapes.values())
    if len(slots) > len(shapes):
        text = f"it has {counted(len(slots), 'slot')} for {counted(len(shapes), 'parameter')}"
    elif spare:
        shape = list(next(iter(spare)))
        text = f"{counted(spare.total(), 'slot')}, such as one of {shape}, fit no parameter"
    else:
        return
    yield Finding("warning", "shape", f"{text}, so it may not resume", paths.spell((entry,)))


def _groups(root: Node) -> Iterator[Finding]:
    groups = tree.find(root, ("__optimizer__", "param_groups"))
    rates = tree.find(root, at := ("__scheduler__", "base_lrs"))
    if groups and rates and len(groups.children) != len(rates.children):
        text = (
            f"it has {counted(len(rates.children), 'rate')}, and the optimizer has "
            f"{counted(len(groups.children), 'group')}"
        )
        yield Finding("warning", "shape", text, paths.spell(at))


def examine(root: Node) -> list[Finding]:
    return [*_slots(root), *_groups(root)]
