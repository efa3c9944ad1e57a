"""The changes that bring a program's own values into the tree."""

from msgspec.structs import replace

from graftd_daemon.core import dtypes, task, tree
from graftd_daemon.core.changes import Change, rewrite_tied, tensor_at
from graftd_daemon.core.fingerprints import fingerprint
from graftd_daemon.core.tensors import AnyTensor, Tensor
from graftd_daemon.core.tree import Node
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError, UsageError
from graftd_protocol.paths import Path


class Premises(Change, frozen=True):
    """Changes nothing. It records what the values that follow were computed from."""

    fingerprints: tuple[tuple[Path, str], ...]

    def apply(self, root: Node) -> Node:
        return root

    def touched(self) -> list[Path]:
        return []

    def describe(self) -> list[str]:
        return []

    def check_replay(self, root: Node) -> None:
        for path, expected in self.fingerprints:
            if fingerprint(tree.get(root, path), path) != expected:
                raise ConflictError(f"it was computed from {paths.spell(path)}, which has changed")


def _in_place_of(old: AnyTensor, new: AnyTensor) -> AnyTensor:
    """New values, with what the file knew of the old tensor and a program does not carry."""
    if (old.traits.family == "numpy") != (new.traits.family == "numpy"):
        return replace(new, traits=replace(new.traits, layout=old.traits.layout))
    differentiable = new.dtype in dtypes.FLOATS or new.dtype in dtypes.COMPLEX_PARTS
    traits = replace(
        old.traits,
        family=new.traits.family,
        conjugate=new.traits.conjugate,
        negative=new.traits.negative,
        requires_grad=old.traits.requires_grad and differentiable,
    )
    device = old.device if old.parts else "cpu"
    parts = tuple(replace(part, storage=replace(part.storage, device=device)) for part in new.parts)
    return replace(
        parts[0] if isinstance(new, Tensor) else replace(new, parts=parts), traits=traits
    )


class Substitute(Change, frozen=True):
    """Replace tensors by others. Whatever is tied to them follows."""

    targets: tuple[Path, ...]
    tensors: tuple[AnyTensor, ...]

    def apply(self, root: Node) -> Node:
        new = dict(zip(self.targets, self.tensors, strict=True))
        first: dict[object, Path] = {}
        for path, tensor in new.items():
            old = tensor_at(root, path)
            other = first.setdefault(old.tie, path)
            if other != path and fingerprint(Node(tensor), path) != fingerprint(
                Node(new[other]), path
            ):
                both = f"{paths.spell(other)} and {paths.spell(path)}"
                raise UsageError(f"{both} are tied, so they cannot be given different values")
            if old.shape != tensor.shape:
                task.notice(
                    f"{paths.spell(path)} was {list(old.shape)} and is now {list(tensor.shape)}"
                )
        return rewrite_tied(root, self.targets, lambda old, path: _in_place_of(old, new[path]))

    def touched(self) -> list[Path]:
        return list(self.targets)

    def describe(self) -> list[str]:
        return [
            f"set {paths.spell(path)} to a {tensor.dtype} tensor of shape {list(tensor.shape)}"
            for path, tensor in zip(self.targets, self.tensors, strict=True)
        ]
