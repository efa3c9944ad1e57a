"""The changes that make several names one tensor, or part them."""

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change, tensor_at
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import Renewer
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


class Tie(Change, frozen=True, tag="Tie"):
    """Make the targets names of the source's tensor. One that does not exist is made."""

    source: Path
    targets: tuple[Path, ...]

    def apply(self, root: Node) -> Node:
        tensor, draft = tensor_at(root, self.source), Draft(root)
        for path in self.targets:
            if tree.find(root, path) is None:
                draft.attach(path, Node(tensor))
                continue
            old = tensor_at(root, path)
            if (old.dtype, old.shape) != (tensor.dtype, tensor.shape):
                raise UsageError(
                    f"{paths.spell(self.source)} is {tensor.dtype} {list(tensor.shape)} and "
                    f"{paths.spell(path)} is {old.dtype} {list(old.shape)}, so they cannot be tied"
                )
            draft.assign(path, Node(tensor))
        return draft.finish()

    def touched(self) -> list[Path]:
        return list(self.targets)

    def describe(self) -> list[str]:
        return [f"tie {paths.spell(path)} to {paths.spell(self.source)}" for path in self.targets]


class Untie(Change, frozen=True, tag="Untie"):
    targets: tuple[Path, ...]

    def apply(self, root: Node) -> Node:
        draft = Draft(root)
        for path in self.targets:
            copy = Renewer().copy(Node(tensor_at(root, path)))
            draft.assign(path, replace(tree.get(root, path), value=copy.value))
        return draft.finish()

    def touched(self) -> list[Path]:
        return list(self.targets)

    def describe(self) -> list[str]:
        return [f"untie {paths.spell(path)}" for path in self.targets]
