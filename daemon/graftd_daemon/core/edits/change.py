"""The primitive changes that every edit is made of.

A change names nodes by path and is a pure function of the tree, so the same record serves for
preview, the journal, follow-up rules, and replay on a file that has since been rewritten.
"""

from collections.abc import Callable

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.stored import Stored, fresh
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import Renewer, map_tensors
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Pairs = tuple[tuple[Path, Path], ...]


class Change(Stored, frozen=True, tag="Change"):
    def apply(self, root: Node) -> Node:
        raise NotImplementedError

    def touched(self) -> list[Path]:
        raise NotImplementedError

    def describe(self) -> list[str]:
        """A line for each effect."""
        raise NotImplementedError

    def is_bookkeeping(self) -> bool:
        """Whether it only keeps a file's own records in step, which is not worth showing."""
        return False

    def check_replay(self, root: Node) -> None:
        """Raise if this change must not be made on a newer version of the file."""


class Move(Change, frozen=True, tag="Move"):
    """Move nodes. All sources leave before any arrives, so names may swap or shift."""

    pairs: Pairs
    overwrite: bool = False
    values_only: bool = False  # move `kernel` and leave `kernel/Adam`

    def apply(self, root: Node) -> Node:
        draft = Draft(root)
        detach = draft.detach_value if self.values_only else draft.detach
        deepest_first = sorted((source for source, _ in self.pairs), key=len, reverse=True)
        nodes = {source: detach(source) for source in deepest_first}
        # Entries that change container arrive in the order in which they were stored.
        for source, target in sorted(self.pairs, key=lambda pair: _first_rank(nodes[pair[0]])):
            home = tree.owner(root, source)[0]
            draft.attach(target, nodes[source], self.overwrite, home, joins=self.values_only)
        return draft.finish()

    def touched(self) -> list[Path]:
        return [path for pair in self.pairs for path in pair]

    def describe(self) -> list[str]:
        return [f"move {paths.spell(old)} -> {paths.spell(new)}" for old, new in self.pairs]


def _first_rank(node: Node) -> int:
    while node.value is None and node.children:
        node = next(iter(node.children.values()))
    return node.rank


class Copy(Change, frozen=True, tag="Copy"):
    """Copy nodes. Copies share bytes with their sources, but are not tied to them."""

    pairs: Pairs
    overwrite: bool = False

    def apply(self, root: Node) -> Node:
        draft, renewer = Draft(root), Renewer()
        nodes = [(tree.get(root, source), target) for source, target in self.pairs]
        for node, target in sorted(nodes, key=lambda pair: _first_rank(pair[0])):
            draft.attach(target, renewer.copy(node), self.overwrite)
        return draft.finish()

    def touched(self) -> list[Path]:
        return [target for _, target in self.pairs]

    def describe(self) -> list[str]:
        return [f"copy {paths.spell(old)} -> {paths.spell(new)}" for old, new in self.pairs]


class Remove(Change, frozen=True, tag="Remove"):
    targets: tuple[Path, ...]

    def apply(self, root: Node) -> Node:
        draft = Draft(root)
        for path in self.targets:
            draft.detach(path)
        return draft.finish()

    def touched(self) -> list[Path]:
        return list(self.targets)

    def describe(self) -> list[str]:
        return [f"remove {paths.spell(path)}" for path in self.targets]


class Put(Change, frozen=True, tag="Put"):
    """Set values, as new entries or in the place of those at the `replaced` paths."""

    values: tuple[tuple[Path, Node], ...]
    summary: str = "a new value"
    replaced: tuple[Path, ...] = ()

    def apply(self, root: Node) -> Node:
        draft = Draft(root)
        for path, node in self.values:
            if tree.find(root, path) is None:
                draft.attach(path, node)
            else:
                draft.assign(path, node)
        return draft.finish()

    def touched(self) -> list[Path]:
        return [path for path, _ in self.values]

    def describe(self) -> list[str]:
        return [f"set {paths.spell(path)} to {self.summary}" for path, _ in self.values]

    def check_replay(self, root: Node) -> None:
        for path in self.replaced:
            tree.get(root, path)


class Rewrite(Change, frozen=True, tag="Rewrite"):
    """Replace tensors by a function of themselves. Whatever is tied to them follows."""

    targets: tuple[Path, ...]

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        raise NotImplementedError

    def apply(self, root: Node) -> Node:
        return rewrite_tied(root, self.targets, self.rewrite)

    def touched(self) -> list[Path]:
        return list(self.targets)


def tensor_at(root: Node, path: Path) -> AnyTensor:
    value = tree.get(root, path).value
    if not isinstance(value, AnyTensor):
        raise UsageError(f"{paths.spell(path)} is not a tensor")
    return value


def rewrite_tied(
    root: Node, targets: tuple[Path, ...], rewrite: Callable[[AnyTensor, Path], AnyTensor]
) -> Node:
    results: dict[object, AnyTensor] = {}
    for path in targets:
        tensor = tensor_at(root, path)
        if (tie := tensor.tie) not in results:
            results[tie] = rewrite(tensor, path)
    named, followers = set(targets), []
    identities: dict[int, int] = {}

    def swap(tensor: AnyTensor, path: Path | None) -> AnyTensor:
        new = results.get(tensor.tie)
        if new is None:
            return tensor
        if path is not None and path not in named:
            followers.append(paths.spell(path))
        return replace(new, identity=identities.setdefault(tensor.identity, fresh()))

    root = map_tensors(root, swap)
    if followers:
        progress.notice(f"the tie is kept, so this also changes {listed(followers)}")
    return root


class Retag(Change, frozen=True, tag="Retag"):
    """Set the device that is saved. It belongs to the storage, so all its views follow."""

    targets: tuple[Path, ...]
    device: str

    def apply(self, root: Node) -> Node:
        chosen = {
            part.storage.identity for path in self.targets for part in tensor_at(root, path).parts
        }
        named, followers = set(self.targets), []

        def retag(tensor: Tensor) -> Tensor:
            if tensor.storage.identity not in chosen or tensor.device == self.device:
                return tensor
            return replace(tensor, storage=replace(tensor.storage, device=self.device))

        def swap(tensor: AnyTensor, path: Path | None) -> AnyTensor:
            parts = tuple(map(retag, tensor.parts))
            if parts == tensor.parts:
                return tensor
            if path is not None and path not in named:
                followers.append(paths.spell(path))
            return parts[0] if isinstance(tensor, Tensor) else replace(tensor, parts=parts)

        root = map_tensors(root, swap)
        if followers:
            progress.notice(f"a storage has one device, so this also retags {listed(followers)}")
        return root

    def touched(self) -> list[Path]:
        return list(self.targets)

    def describe(self) -> list[str]:
        return [f"{paths.spell(path)} -> {self.device}" for path in self.targets]


class Restore(Change, frozen=True, tag="Restore"):
    """Go back to a whole tree that was read from an earlier version of the file."""

    root: Node

    def apply(self, root: Node) -> Node:
        return self.root

    def touched(self) -> list[Path]:
        return [()]

    def describe(self) -> list[str]:
        return ["return to the state before the last save"]

    def check_replay(self, root: Node) -> None:
        raise ConflictError("it returns to an earlier version of the whole file")
