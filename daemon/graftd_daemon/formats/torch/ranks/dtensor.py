"""Files of DTensors, one for each rank. A DTensor says which part of the whole it is."""

import itertools
import re
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.tensor import Shape, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Symbol
from graftd_daemon.formats.api import Candidate
from graftd_daemon.formats.torch.ranks import files
from graftd_daemon.formats.torch.ranks.files import integer, items, literal, sizes
from graftd_daemon.formats.torch.ranks.layout import Home, Layout, Piece, with_node
from graftd_daemon.formats.torch.ranks.names import RankSet
from graftd_protocol.errors import FormatError, UnreadFormatError
from graftd_protocol.paths import Path

Runs = list[range]  # indices along one axis of the whole, in the order that a rank holds them


class Local(NamedTuple):
    """What one rank has of a tensor. A plain tensor is a copy of the whole, and has no mesh."""

    shape: Shape
    pieces: list[Piece]
    mesh: Shape = ()
    place: Shape = ()  # in the mesh


def is_dtensor(node: Node) -> bool:
    if not (isinstance(node.value, Container) and node.value.type_name.endswith("_from_type_v2")):
        return False
    kind = node.children.get("1")
    return kind is not None and isinstance(kind.value, Symbol) and kind.value.name == "DTensor"


def _found(node: Node, path: Path = ()) -> Iterator[tree.Located]:
    """The DTensors, and the plain tensors outside them."""
    if is_dtensor(node) or isinstance(node.value, Tensor):
        yield path, node
    elif isinstance(node.value, Container):
        for at, child in tree.entries(node):
            if not child.slot.hidden:
                yield from _found(child, path + at)


def _mesh_shape(mesh: Node) -> Shape | None:
    """torch has kept it in three ways: a tensor of ranks, a layout, and a layout for each axis."""
    if (ranks := mesh.children.get("mesh")) and isinstance(ranks.value, Tensor):
        return ranks.value.shape
    if axes := items(mesh, "_layout", "axes"):
        return tuple(prod(sizes(axis, "shape") or (0,)) for axis in axes.values())
    axes = items(mesh, "_layout", "shape")
    return tuple(integer(axis) or prod(sizes(axis) or (0,)) for axis in axes.values()) or None


def _chunk(runs: Runs, count: int, number: int) -> Runs:
    """One of the parts that `torch.chunk` would make. The last may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, stop, taken = number * size, (number + 1) * size, []
    for indices in runs:
        taken.append(indices[max(start, 0) : max(stop, 0)])
        start, stop = start - len(indices), stop - len(indices)
    return [indices for indices in taken if indices]


def _placed(axes: list[Runs], placement: Node, count: int, number: int) -> None:
    """Narrow the indices that a rank holds by the placement on one axis of the mesh."""
    assert isinstance(placement.value, Container)
    kind = placement.value.type_name.rpartition(".")[2]
    if kind == "Replicate":
        return
    axis = integer(placement, "dim")
    if kind not in ("Shard", "_StridedShard") or axis is None:
        raise UnreadFormatError(f"is placed as {kind}, which graftd cannot join")
    groups = integer(placement, "split_factor") or integer(placement, "_split_factor") or 1
    if groups > files.MOST_RANKS or (kind == "_StridedShard" and len(placement.children) < 2):
        raise ValueError
    strides = (_chunk(axes[axis], groups, group) for group in range(groups))
    axes[axis] = [indices for stride in strides for indices in _chunk(stride, count, number)]


def _pieces(home: Home, tensor: Tensor, axes: list[Runs]) -> Iterator[Piece]:
    starts = (itertools.accumulate(map(len, runs), initial=0) for runs in axes)
    located = (list(zip(runs, at, strict=False)) for runs, at in zip(axes, starts, strict=True))
    for box in itertools.product(*located):
        corner, shape = tuple(run.start for run, _ in box), tuple(len(run) for run, _ in box)
        yield Piece(home, tensor, tuple(at for _, at in box), corner, shape)


def _attributes(node: Node, path: Path) -> tree.Located:
    """A DTensor's attributes. They are its state, or the second of a pair with its `__dict__`."""
    places = (("3", "1"), ("3",))
    at = next(at for at in places if tree.find(node, (*at, "_local_tensor")))
    return path + at, tree.get(node, at)


def mesh_of(node: Node) -> tuple[Shape, Shape]:
    """The shape of a DTensor's mesh, and this rank's place in it. Empty if they are not there."""
    spec = (tree.find(node, (*at, "_spec", "mesh")) for at in (("3", "1"), ("3",)))
    mesh = next(filter(None, spec), None)
    return (mesh and _mesh_shape(mesh)) or (), sizes(mesh, "_coordinate_on_dim") or ()


def _local(file: str, path: Path, node: Node) -> Local:
    if isinstance(node.value, Tensor):
        shape = node.value.shape
        return Local(shape, [Piece.of(Home(file, path), node.value, (0,) * len(shape))])
    try:
        at, state = _attributes(node, path)
        tensor, whole = state.children["_local_tensor"].value, sizes(node, "2", "2")
        if not isinstance(tensor, Tensor) or whole is None:
            raise UnreadFormatError("is not a dense tensor on each rank")
        home, (mesh, place) = Home(file, (*at, "_local_tensor")), mesh_of(node)
        nothing = Piece(home, tensor, (), (), (0,))
        if literal(state, "_spec", "mesh", "_coordinate_on_dim") is None and not tensor.count:
            return Local(whole, [nothing], mesh)  # this rank is not in its mesh
        axes = [[range(size)] for size in whole]
        placements = items(state, "_spec", "placements").values()
        for placement, count, number in zip(placements, mesh, place, strict=True):
            _placed(axes, placement, count, number)
        held = tuple(sum(map(len, runs)) for runs in axes)
        if held != tensor.shape and (all(held) or tensor.count):
            raise UnreadFormatError(f"is {list(tensor.shape)}, and its place needs {list(held)}")
        return Local(whole, [*_pieces(home, tensor, axes)] or [nothing], mesh, place)
    except UnreadFormatError as error:
        raise UnreadFormatError(f"{'.'.join(path)} in {file} {error}") from None
    except (ArithmeticError, AssertionError, LookupError, StopIteration, ValueError):
        raise UnreadFormatError(
            f"{'.'.join(path)} in {file} is a DTensor in a form that graftd does not know"
        ) from None


def _absent(ranks: RankSet, held: dict[str, dict[Path, Local]]) -> files.Faults:
    """The files that the meshes or the names call for, and that are not there."""
    meshes = (prod(local.mesh) for table in held.values() for local in table.values())
    stated = re.search(r"world_size_(\d{1,5})", ranks.pattern)
    count = min(max(*meshes, int(stated[1]) if stated else 0, 0), files.MOST_RANKS)
    present = set(ranks.members.values())
    first = 1 if 0 not in present and count in present else 0
    absent = (rank for rank in range(first, first + count) if rank not in present)
    return {ranks.name_of(rank): files.MISSING for rank in absent}


def _twins(held: dict[str, dict[Path, Local]], path: Path) -> files.Faults:
    owners: dict[Shape, str] = {}
    return {
        name: f"has the same place in the mesh as {owner}"
        for name, table in held.items()
        if (owner := owners.setdefault(table[path].place, name)) != name
    }


def read(folder: Candidate, ranks: RankSet) -> tuple[Layout, Node]:
    opened, faults = files.read_all(folder, ranks.members)
    if any(name.endswith(".ShardedTensor") for name in progress.current().imports):
        raise UnreadFormatError(
            f"the files {ranks.pattern} hold FSDP 1's ShardedTensors, which graftd cannot join; "
            "load them in their job, and save with torch.distributed.checkpoint or as a "
            "FULL_STATE_DICT"
        )
    held = {
        name: {path: _local(name, path, node) for path, node in _found(file.root)}
        for name, file in opened.items()
    }
    if not held:
        raise files.refusal(faults, ())
    if not any(local.mesh for table in held.values() for local in table.values()):
        raise UnreadFormatError(
            f"the files {ranks.pattern} hold no DTensor, so nothing says how to join them; "
            "open one of them"
        )
    faults |= _absent(ranks, held)
    forms = {
        name: {".".join(path): (local.shape, local.mesh) for path, local in table.items()}
        for name, table in held.items()
    }
    odd, affected = files.strangers(forms)
    if odd := odd or files.differing_steps(opened):
        raise files.refusal(faults | odd, affected or next(iter(forms.values())))
    layout = Layout(folder.path, opened)
    layout.mirror_everything()
    root, broken = next(iter(opened.values())).root, []
    for path, first in next(iter(held.values())).items():
        pieces = [piece for table in held.values() for piece in table[path].pieces]
        if (whole := layout.joined(path, first.shape, pieces)) is None:
            broken.append(path)
        else:
            root = with_node(root, path, Node(whole)) if path else Node(whole)
        if not first.mesh:
            layout.loose.add(path)
            layout.unstated.add(path)
    if broken and (faults := faults or _twins(held, broken[0])):
        raise files.refusal(faults, map(".".join, broken))
    if broken:
        raise FormatError(f"the ranks' parts of {'.'.join(broken[0])} leave a hole")
    if faults:
        layout.problems.append(f"{files.spelled(faults)}; the other ranks hold all the weights")
    return layout, root
