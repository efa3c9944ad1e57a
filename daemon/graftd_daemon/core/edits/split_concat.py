"""The changes that cut a tensor into several, or join several into one."""

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, tensor_at
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.edits.reorder import reordered
from graftd_daemon.core.tensor.derived import (
    axis_of,
    concatenated,
    pieces_of,
    require_dense,
    with_size,
)
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Batch = tuple[tuple[Path, ...], tuple[Path, ...]]  # sources, and the targets made of them


def _spelled(group: tuple[Path, ...]) -> str:
    return ", ".join(map(paths.spell, group))


class Regroup(Change, frozen=True, tag="Regroup"):
    """Make tensors of others, in their place. With `groups`, parts alternate on the axis."""

    batches: tuple[Batch, ...]
    axis: int
    groups: int
    keep: bool

    def regrouped(self, tensors: list[Tensor], batch: Batch) -> list[Tensor]:
        raise NotImplementedError

    def apply(self, root: Node) -> Node:
        draft, arrivals, consumed = Draft(root), [], dict[Path, Tensor]()
        for batch in self.batches:
            sources, targets = batch
            tensors = [require_dense(tensor_at(root, path), path) for path in sources]
            results = self.regrouped(tensors, batch)
            arrivals += [(sources[0], *pair) for pair in zip(targets, results, strict=True)]
            consumed |= {} if self.keep else dict(zip(sources, tensors, strict=True))
        for path in consumed:
            draft.detach_value(path)
        for source, target, tensor in arrivals:
            old = tree.get(root, source)
            home = tree.owner(root, source)[0]
            draft.attach(target, Node(tensor, rank=old.rank, slot=old.slot), came_from=home)
        after = draft.finish()
        ties = {tensor.tie for tensor in consumed.values()}
        if twins := [paths.spell(at) for at, tensor in tree.tensors(after) if tensor.tie in ties]:
            progress.warn(f"{listed(twins)} was tied to a source, and stays as it was")
        return self._in_module_order(after)

    def _in_module_order(self, root: Node) -> Node:
        """Order the results as a model would: q.weight, q.bias, k.weight, k.bias."""
        ranks: dict[Path, dict[Path, tuple[int, int]]] = {}
        starts: dict[tuple[Path, ...], int] = {}
        for _, targets in self.batches:
            modules = tuple(target[:-1] for target in targets)
            for number, target in enumerate(targets):
                home, rank = tree.owner(root, target)[0], tree.get(root, target).rank
                start = starts.setdefault(modules, rank) if len(set(modules)) > 1 else rank
                ranks.setdefault(home, {})[target[len(home) :]] = start, number
        for home, places in ranks.items():
            entries = tree.entries(tree.get(root, home))
            entries.sort(key=lambda entry: places.get(entry[0], (entry[1].rank, -1)))
            root = reordered(root, home, [relative for relative, _ in entries])
        return root

    def touched(self) -> list[Path]:
        return [path for sources, targets in self.batches for path in sources + targets]

    def describe(self) -> list[str]:
        verb = type(self).__name__.lower()
        return [f"{verb} {_spelled(old)} -> {_spelled(new)}" for old, new in self.batches]

    def check_groups(self, size: int, path: Path) -> None:
        if size % self.groups:
            raise UsageError(
                f"{paths.spell(path)}: {size} does not make {self.groups} equal groups"
            )


class Split(Regroup, frozen=True, tag="Split"):
    sizes: tuple[int, ...]  # empty for equal parts

    def regrouped(self, tensors: list[Tensor], batch: Batch) -> list[Tensor]:
        [tensor], ([path], targets) = tensors, batch
        axis = axis_of(tensor, self.axis, path)
        length = tensor.shape[axis]
        sizes = self.sizes or (length // len(targets),) * len(targets)
        if sum(sizes) != length:
            wanted = " + ".join(map(str, self.sizes)) or f"{len(targets)} equal parts"
            raise UsageError(
                f"{paths.spell(path)} has shape {list(tensor.shape)}, and the {length} along axis "
                f"{self.axis} is not {wanted}; check --sizes and --dim"
            )
        for size, target in zip(sizes, targets, strict=True):
            self.check_groups(size, target)
        return pieces_of(tensor, axis, sizes, self.groups)


class Concat(Regroup, frozen=True, tag="Concat"):
    def regrouped(self, tensors: list[Tensor], batch: Batch) -> list[Tensor]:
        first, sources = tensors[0], batch[0]
        axis = axis_of(first, self.axis, sources[0])
        for path, tensor in zip(sources, tensors, strict=True):
            fits = len(tensor.shape) == len(first.shape) and tensor.dtype == first.dtype
            if not fits or with_size(tensor.shape, axis, first.shape[axis]) != first.shape:
                raise UsageError(
                    f"{paths.spell(sources[0])} is {first.dtype} {list(first.shape)} and "
                    f"{paths.spell(path)} is {tensor.dtype} {list(tensor.shape)}, "
                    f"so they cannot be joined along axis {self.axis}"
                )
            self.check_groups(tensor.shape[axis], path)
        return [concatenated(tensors, axis, self.groups)]
