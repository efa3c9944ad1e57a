"""A DeepSpeed ZeRO checkpoint as `/model`, `/optimizer`, and the rest of the engine's state."""

from collections.abc import Iterator
from math import prod

from graftd_daemon.compute.cast import cast
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Shape, Tensor, dense
from graftd_daemon.core.tensor.tiled import Tile
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import Entry, build, from_python, leaf, nested, sequence
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import Renewer
from graftd_daemon.core.values import Container, new_dict
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Copy
from graftd_daemon.formats.torch.ranks import files, names, writer, zero_files
from graftd_daemon.formats.torch.ranks.files import items, literal
from graftd_daemon.formats.torch.ranks.layout import (
    Home,
    Layout,
    Share,
    copies,
    elements_of,
    from_tiles,
    run,
    with_node,
)
from graftd_daemon.formats.torch.ranks.zero_files import Cut, Save
from graftd_daemon.storage import commit
from graftd_protocol.errors import FormatError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_FRAGMENTS = "frozen_param_fragments"
# The entries of the model's file that `/model` and `/optimizer` take the place of.
_REPLACED = (
    *("module", "model", "optimizer", "param_shapes", "buffer_names", "shared_params"),
    *("frozen_param_shapes", _FRAGMENTS),
)

Whole = tuple[Tensor, list[Share]]


def _paths(node: Node | None, *above: str) -> dict[str, Path]:
    """The path of each entry of the container that is at `above`."""
    container = tree.find(node, above) if node else None
    found = tree.entries(container) if container else []
    return {keys.key_text(at, child): above + at for at, child in found if not child.slot.hidden}


def _joined(name: str, shape: Shape, shares: list[Share]) -> Whole:
    if not shares:
        return dense(inline(b""), "float32", shape), []
    sources = [share.tensor for share in shares]
    types = {share.home.file: share.tensor.dtype for share in shares}
    if faults := files.dissenters(types, "dtype"):
        raise files.refusal(faults, [name])
    tiles = [
        Tile((whole.offset,), whole.shape, contents(tensor), local.offset, (1,))
        for _, tensor, local, whole in shares
    ]
    return from_tiles(shape, tiles, sources, (prod(shape),)), shares


def _all_of(home: Home, tensor: Tensor) -> Share:
    return Share(home, tensor, run(0, tensor.count), run(0, tensor.count))


class _Reader:
    def __init__(self, save: Save, folder: str) -> None:
        self.save = save
        # A loader starts from the model's first file, so a save publishes it last.
        self.layout = Layout(folder, save.optimizers | dict(reversed(save.models.items())))
        self.layout.problems += save.problems
        self.main, first = next(iter(save.models.items()))
        self.model = first.root
        self.is_stage_3 = save.partitions[0].is_stage_3
        self.flats = [list(partition.flats) for partition in save.partitions]
        self.states = [partition.states() for partition in save.partitions]

    def _cut(self, name: str, places: list[Path]) -> Whole | None:
        """A parameter's elements from flat tensors, one for each cut. None if one is not flat."""
        shares = []
        for cut, at in zip(self.save.cuts[name], places, strict=True):
            partition = self.save.partitions[cut.rank]
            tensor = self.layout.tensor(home := Home(partition.file, at))
            needed = partition.flats[self.flats[cut.rank][cut.flat]].count
            if tensor is None or len(tensor.shape) != 1 or tensor.count < needed:
                return None
            shares.append(Share(home, tensor, run(cut.start, cut.size), run(cut.first, cut.size)))
        return _joined(name, self.save.shapes[name], shares)

    def _trained(self, name: str) -> Whole:
        whole = self._cut(name, [self.flats[cut.rank][cut.flat] for cut in self.save.cuts[name]])
        if whole is None:
            raise FormatError(f"the optimizer's copy of {name} is not in a flat tensor")
        return whole

    def _frozen(self, name: str, shape: Shape, at: Path) -> Whole:
        shares, size = [], prod(shape)
        room = -(-size // len(self.save.models))
        for rank, file in enumerate(self.save.models):
            tensor = self.layout.tensor(home := Home(file, at))
            if tensor is None or tensor.count != room:
                raise files.refusal({file: "lacks its part of a frozen parameter"}, [name])
            if (count := min(room, size - rank * room)) > 0:
                shares.append(Share(home, tensor, run(0, count), run(rank * room, count)))
        return _joined(name, shape, shares)

    def _whole_copies(self, at: Path, shape: Shape) -> list[Share]:
        """The copies in the model's files. Stage 3 has empty tensors in the place of most."""
        found = ((Home(file, at), self.layout.tensor(Home(file, at))) for file in self.save.models)
        return [_all_of(home, tensor) for home, tensor in found if tensor and tensor.shape == shape]

    def _ties(self, module: dict[str, Path], known: dict[str, Whole]) -> dict[str, str]:
        """The further names of parameters. Old files do not list them, but share their bytes."""
        held = {name: self.layout.tensor(Home(self.main, at)) for name, at in module.items()}
        owners = {tensor.tie: name for name, tensor in held.items() if tensor and name in known}
        ties = {name: owners[t.tie] for name, t in held.items() if t and t.tie in owners}
        for name, other in items(self.model, "shared_params").items():
            ties[name] = str(literal(other))
        return {name: other for name, other in ties.items() if other in known and name not in known}

    def weights(self) -> Node:
        module, fragments = _paths(self.model, "module"), _paths(self.model, _FRAGMENTS)
        found = {name: self._trained(name) for name in self.save.shapes}
        frozen = zero_files.shapes_in(self.model.children.get("frozen_param_shapes"))
        for name, shape in frozen.items():
            found[name] = self._frozen(name, shape, fragments.get(name, (_FRAGMENTS,)))
        found |= {name: found[other] for name, other in self._ties(module, found).items()}
        buffers = [literal(node) for node in items(self.model, "buffer_names").values()]
        others, absent = [], []
        for name, at in module.items():
            tensor = self.layout.tensor(Home(self.main, at))
            if name in found or tensor is None:
                continue
            if self.is_stage_3 and tensor.shape == (0,) and name not in buffers:
                absent.append(name)
                continue
            is_widened = name in buffers and tensor.dtype in dtypes.FLOATS
            found[name] = cast(tensor, "float32", name) if is_widened else tensor, []
            others.append(name)
        if absent:
            self.layout.problems.append(
                f"no file has values for {listed(absent)}, so it is missing"
            )
        order = [name for name in {**module, **found} if name in found]
        root = build(new_dict(), [leaf(name, found[name][0]) for name in order])
        for name, at in _paths(root).items():
            tensor, shares = found[name]
            whole = self._whole_copies(module[name], tensor.shape) if name in module else []
            self.layout.shares["model", *at] = shares + whole
            if name in others:
                self.layout.loose.add(("model", *at))
        return root

    def _state(self, name: str, cuts: list[Cut], above: Path) -> Iterator[Entry]:
        """A parameter's moments, and what it has in common with its flat tensor, such as `step`."""
        partitions, first = self.save.partitions, cuts[0]
        own = self.states[first.rank][first.flat]
        for key, node in items(partitions[first.rank].root, *own).items():
            value, at = node.value, (*above, key)
            if isinstance(value, Tensor) and value.shape:
                whole = self._cut(name, [(*self.states[cut.rank][cut.flat], key) for cut in cuts])
                if whole is None:
                    progress.notice(f"the optimizer's {key} is not by element, and is not shown")
                    continue
                self.layout.shares[at] = whole[1]
                yield leaf(key, whole[0])
                continue
            self.layout.mirrors[at] = [
                Home(partition.file, (*states[first.flat], key))
                for partition, states in zip(partitions, self.states, strict=True)
            ]
            yield nested(key, Renewer().copy(node))

    def _groups(self) -> Iterator[Node]:
        first, taken = self.save.partitions[0], 0
        where = (*first.optimizer, "param_groups")
        for number, group in items(first.root, *where).items():
            flats = range(taken, taken := taken + len(items(group, "params")))
            members = [n for n, cuts in self.save.cuts.items() if cuts and cuts[0].flat in flats]
            at = "optimizer", "param_groups", number
            self.layout.mirrors[at] = [Home(p.file, (*where, number)) for p in self.save.partitions]
            self.layout.mirrors[*at, "params"] = []
            yield with_node(group, ("params",), from_python(members))

    def optimizer(self) -> Node:
        is_usual = all(len(a) == len(b) for a, b in zip(self.states, self.flats, strict=True))
        if not is_usual:
            progress.notice("the optimizer's state is not by partition, and is not shown")
        cuts = {name: runs for name, runs in self.save.cuts.items() if runs and is_usual}
        table = build(new_dict(), [leaf(name, new_dict()) for name in cuts])
        states = {
            name: build(new_dict(), self._state(name, cuts[name], ("optimizer", "state", *at)))
            for name, at in _paths(table).items()
        }
        state = build(new_dict(), [nested(*item) for item in states.items() if item[1].children])
        groups = sequence(Container("list", fresh()), self._groups())
        return build(new_dict(), [nested("state", state), nested("param_groups", groups)])

    def root(self) -> Node:
        mirrors = self.layout.mirrors
        mirrors[()] = [Home(file, ()) for file in self.save.models]
        mirrors |= {(name,): [] for name in _REPLACED}
        parts = nested("model", self.weights()), nested("optimizer", self.optimizer())
        rest = (nested(*item) for item in items(self.model).items() if item[0] not in _REPLACED)
        return build(new_dict(), [*parts, *rest])


def read(candidate: Candidate) -> Checkpoint:
    folder, pointers = candidate, []
    if not any(map(names.ZERO_FILE.fullmatch, candidate.names)):
        pointers.append(names.child(candidate, names.LATEST).file)
        folder = names.child(candidate, tag := names.latest_tag(candidate) or "")
        if not folder.is_folder:
            raise FormatError(f"{names.LATEST} names {tag}, which is missing; open another step")
        if type(folder) is Candidate:
            commit.finish_interrupted(folder.path)
    reader = _Reader(zero_files.read(folder), folder.path)
    return reader.layout.checkpoint(reader.root(), "zero", candidate.path, *pointers)


def _copies(checkpoint: Checkpoint) -> Iterator[Copy]:
    """Stages 1 and 2 also keep the weights rounded, which shows a partition of another run."""
    yield from copies(checkpoint)
    layout = checkpoint.details
    assert isinstance(layout, Layout)
    for path, shares in layout.shares.items():
        rounded = next((share for share in shares if share.home.file == names.ZERO_MODEL), None)
        for share in shares:
            if rounded and share.home.file != rounded.home.file:
                expected = cast(share.values(), rounded.tensor.dtype, ".".join(path))
                tensors = expected, elements_of(rounded.tensor, share.whole)
                yield Copy(path, (share.home.file, rounded.home.file), tensors, is_loose=True)


CODEC = Codec(read, writer.plan_zero, writer.convert, copies=_copies)
