"""The hidden entry in which a session remembers the parameters of an optimizer, or of a list.

No file holds it, so it lasts until the next save.
"""

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.models import anatomy
from graftd_daemon.models.torch.slot_matching import Binding, OptimizerSlot, Shapes, Weights
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted


class LinkSlots(Change, frozen=True, tag="LinkSlots"):
    """Record the parameter of each slot, and whether they are in their architecture's order."""

    holder: Path
    parameters: tuple[Path, ...]
    by_architecture: bool = False

    def apply(self, root: Node) -> Node:
        names = list(map(paths.spell, self.parameters))
        record = from_python({"parameters": names, "by_architecture": self.by_architecture})
        node, draft = tree.get(root, self.holder), Draft(root)
        children = {**node.children, anatomy.LINK: replace(record, rank=fresh(), slot=ANNOTATION)}
        draft.assign(self.holder, replace(node, children=children))
        return draft.finish()

    def touched(self) -> list[Path]:
        return [(*self.holder, anatomy.LINK)]

    def describe(self) -> list[str]:
        return [f"link {paths.spell(self.holder)} to {counted(len(self.parameters), 'parameter')}"]


def _recorded(root: Node, at: Path) -> tuple[list[Path], bool]:
    node = tree.find(root, (*at, anatomy.LINK))
    try:
        record = keys.to_python(node) if node else None
    except keys.NotLiteralError:
        record = None
    if not isinstance(record, dict) or not isinstance(names := record.get("parameters"), list):
        return [], False
    return [paths.parse(str(name)) for name in names], bool(record.get("by_architecture"))


def binding(
    root: Node, at: Path, slots: list[OptimizerSlot], built: Shapes | None = None
) -> Binding | None:
    """The recorded binding, if it still fits. `built` has the shapes that are not as stored."""
    parameters, by_architecture = _recorded(root, at)
    if len(parameters) != len(slots):
        return None
    weights: Weights = {}
    for home in dict.fromkeys(anatomy.home_of(root, path) for path in parameters):
        weights |= anatomy.weights_of(home, tree.get(root, home))
    for slot, path in zip(slots, parameters, strict=True):
        if path not in weights:
            return None
        if slot.shape not in (None, weights[path].shape, (built or {}).get(path)):
            return None
    choices = [[path] for path in parameters]
    return Binding(at, slots, choices, weights, "architecture" if by_architecture else "link")


def renewed(old: Binding, at: Path, parameters: list[Path], root: Node) -> LinkSlots | None:
    """The record for after an edit. An architecture's is kept too, as new names may not be its."""
    new = parameters, old.basis == "architecture"
    if old.basis == "keys" or not old.is_certain or _recorded(root, at) == new:
        return None
    return LinkSlots(at, tuple(parameters), new[1])
