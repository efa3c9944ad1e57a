"""The changes that bring a program's own values into the tree."""

from msgspec.structs import replace

from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.change import Change, Put, Remove, Rewrite, rewrite_tied, tensor_at
from graftd_daemon.core.edits.edit import Remark
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.geometry import parse_index
from graftd_daemon.core.tensor.patched import patched
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.fingerprint import fingerprint
from graftd_daemon.core.tree.node import NO_CHILDREN, Located, Node, is_kind
from graftd_daemon.core.values import Container
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


class Premises(Remark, frozen=True, tag="Premises"):
    """A record of what an edit's values were computed from, to be checked on replay."""

    fingerprints: tuple[tuple[Path, str], ...]

    def check_replay(self, root: Node) -> None:
        for path, expected in self.fingerprints:
            if fingerprint(tree.get(root, path), path, ReadContext()) != expected:
                raise ConflictError(f"it was computed from {paths.spell(path)}, which has changed")


def _is_differentiable(tensor: AnyTensor) -> bool:
    return tensor.dtype in dtypes.FLOATS or tensor.dtype in dtypes.COMPLEX_PARTS


def _in_place_of(old: AnyTensor, new: AnyTensor) -> AnyTensor:
    """The new tensor, with the old one's traits and device, which a program does not carry."""
    if (old.traits.family == "numpy") != (new.traits.family == "numpy"):
        return replace(new, traits=replace(new.traits, layout=old.traits.layout))
    traits = replace(
        old.traits,
        family=new.traits.family,
        conjugate=new.traits.conjugate,
        negative=new.traits.negative,
        requires_grad=old.traits.requires_grad and _is_differentiable(new),
    )
    device = old.device if old.parts else "cpu"
    parts = tuple(replace(part, storage=replace(part.storage, device=device)) for part in new.parts)
    return replace(
        parts[0] if isinstance(new, Tensor) else replace(new, parts=parts), traits=traits
    )


class Substitute(Change, frozen=True, tag="Substitute"):
    """Replace tensors by others. Whatever is tied to them follows."""

    targets: tuple[Path, ...]
    tensors: tuple[AnyTensor, ...]

    def apply(self, root: Node) -> Node:
        new = dict(zip(self.targets, self.tensors, strict=True))
        first: dict[object, Path] = {}
        for path, tensor in new.items():
            old = tensor_at(root, path)
            other = first.setdefault(old.tie, path)
            if other != path and fingerprint(Node(tensor), path, ReadContext()) != fingerprint(
                Node(new[other]), path, ReadContext()
            ):
                both = f"{paths.spell(other)} and {paths.spell(path)}"
                raise UsageError(f"{both} are tied, so they cannot be given different values")
            if old.shape != tensor.shape:
                progress.warn(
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


class AssignPart(Rewrite, frozen=True, tag="AssignPart"):
    """Replace the elements at an index, such as `[2:4, 0]`."""

    index: str
    values: Tensor

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        return patched(require_dense(tensor, path), parse_index(self.index[1:-1]), self.values)

    def describe(self) -> list[str]:
        return [f"set {paths.spell(path)}{self.index}" for path in self.targets]


class RequireGrad(Rewrite, frozen=True, tag="RequireGrad"):
    flag: bool

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        if self.flag and not _is_differentiable(tensor):
            raise UsageError(f"{paths.spell(path)} is {tensor.dtype}, which has no gradient")
        return replace(tensor, traits=replace(tensor.traits, requires_grad=self.flag))

    def describe(self) -> list[str]:
        return [f"{paths.spell(path)} -> requires_grad={self.flag}" for path in self.targets]


def _by_key(node: Node) -> dict[str, Located]:
    entries = (entry for entry in tree.entries(node) if not entry[1].slot.hidden)
    return {repr(keys.key_of(at, child, node)): (at, child) for at, child in entries}


def _updates_entries(old: Node, new: Node) -> bool:
    """Whether to assign entry by entry, so that a plain dict or list does not replace a class."""
    given, kept = new.value, old.value
    if not isinstance(given, Container) or given.kind not in ("dict", "list", "tuple"):
        return False
    if kept is None or (isinstance(kept, Container) and kept.kind in ("module", "object")):
        return given.kind == "dict"
    if not isinstance(kept, Container) or kept.kind != given.kind:
        return False
    is_plain = given.type_name in ("", kept.type_name, "collections.OrderedDict")
    return is_plain and (kept.kind == "dict" or _by_key(old).keys() == _by_key(new).keys())


def _joins_state_dict(root: Node, path: Path, new: Node) -> bool:
    """Whether a new dict of tensors lands among dotted keys, and so becomes dotted keys too."""
    holder = tree.owner(root, path)[1]
    entries = _by_key(new).values() if is_kind(new, "dict") else ()
    return (
        bool(entries)
        and all(isinstance(child.value, Tensor | Encoded) for _, child in entries)
        and any(child.value is None for child in holder.children.values())
    )


def _is_same_literal(old: Node, new: Node) -> bool:
    try:
        return repr(keys.to_python(old)) == repr(keys.to_python(new))
    except keys.NotLiteralError:
        return False


def assignments(root: Node, values: list[Located], removed: list[Path]) -> list[Change]:
    """The changes that give nodes these values, and keep all that the values do not speak of."""
    tensors, others, gone = dict[Path, AnyTensor](), dict[Path, Node](), list[Path]()

    def update(path: Path, before: dict[str, Located], new: Node) -> None:
        for key, (at, child) in _by_key(new).items():
            below = child.children if isinstance(child.value, Container) else NO_CHILDREN
            entry = Node(child.value, below, slot=child.slot)
            if key not in before:
                add(path + at, entry)
                continue
            at, old = before.pop(key)
            if not _is_same_literal(old, entry):
                assign(path + at, old, entry)
        gone.extend(path + at for at, _ in before.values())

    def add(path: Path, new: Node) -> None:
        if _joins_state_dict(root, path, new):
            update(path, {}, new)
        else:
            others[path] = new

    def assign(path: Path, old: Node, new: Node) -> None:
        if old.value is new.value and old.children == new.children:
            return  # an object that was handed back
        if isinstance(old.value, Tensor | Encoded) and isinstance(new.value, Tensor | Encoded):
            tensors[path] = new.value
        elif _updates_entries(old, new):
            update(path, _by_key(old), new)
        else:
            was, now = (node.value.type_label() if node.value else "" for node in (old, new))
            if isinstance(old.value, Container) and old.value.type_name and was != now:
                progress.warn(f"{paths.spell(path)} was a {was}, and is now a {now}")
            others[path] = new
            replaced.append(path)

    replaced: list[Path] = []
    for path, node in values:
        if old := tree.find(root, path):
            assign(path, old, node)
        else:
            add(path, node)
    if gone:
        progress.warn(
            f"the new value has no {listed(list(map(paths.spell, gone)))}, so that is removed"
        )
    changes: list[Change] = [
        Substitute(tuple(tensors), tuple(tensors.values())),
        Remove(tuple(gone)),
        Put(tuple(others.items()), replaced=tuple(replaced)),
        Remove(tuple(removed)),
    ]
    return [change for change in changes if change.touched()]
