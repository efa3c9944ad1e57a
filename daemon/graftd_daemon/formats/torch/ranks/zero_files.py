"""What DeepSpeed's ZeRO files say, and whether they are all of one save.

The weights that count are the float32 ones in the optimizer's files, flattened. Stages 1 and 2
cut each group of parameters into one run for each rank. Stage 3 cuts each parameter.
"""

import re
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import Shape, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Candidate, Checkpoint
from graftd_daemon.formats.torch.ranks import files, names
from graftd_daemon.formats.torch.ranks.files import Faults, integer, items, literal, sizes
from graftd_protocol.errors import FormatError, UnreadFormatError
from graftd_protocol.paths import Path

STATE = "optimizer_state_dict"
_FLAT = {"fp32_flat_groups": STATE, "single_partition_of_fp32_groups": "base_optimizer_state"}
_OTHER_CUTS = re.compile(r"(layer|expp_rank)_\d+.*_states\.pt")


class Partition(NamedTuple):
    """One rank's file of the optimizer."""

    file: str
    root: Node
    flats: dict[Path, Tensor]
    optimizer: Path  # of the state dict of the optimizer that DeepSpeed wraps

    @property
    def is_stage_3(self) -> bool:
        return self.optimizer[-1] == STATE

    def states(self) -> list[Path]:
        """Where the state of each flat tensor is. An elastic checkpoint has only a list of them."""
        if (groups := tree.find(self.root, (*self.optimizer, "param_groups"))) is None:
            return [(*self.optimizer, str(number)) for number in range(len(self.flats))]
        slots = (slot for group in items(groups).values() for slot in sizes(group, "params") or ())
        return [(*self.optimizer, "state", str(slot)) for slot in slots]

    def step(self) -> object:
        places = *self.states()[:1], (*self.optimizer, "param_groups", "0")
        steps = (literal(self.root, *place, "step") for place in places)
        return next((step for step in steps if isinstance(step, int | float)), None)


class Cut(NamedTuple):
    """A run of a parameter's elements, from `first` on, in one flat tensor of a rank."""

    rank: int
    flat: int
    start: int
    size: int
    first: int


class Save(NamedTuple):
    models: dict[str, Checkpoint]
    optimizers: dict[str, Checkpoint]
    partitions: list[Partition]
    shapes: dict[str, Shape]  # of the trained parameters
    cuts: dict[str, list[Cut]]
    problems: list[str]


def shapes_in(node: Node | None) -> dict[str, Shape]:
    found = {name: sizes(child) for name, child in items(node).items()}
    return {name: shape for name, shape in found.items() if shape is not None}


def _groups(model: Node) -> list[dict[str, Shape]]:
    return [shapes_in(group) for group in items(model, "param_shapes").values()]


def _partition(name: str, root: Node) -> Partition | None:
    for key, optimizer in _FLAT.items():
        if flats := tree.find(root, (STATE, key)):
            found = tree.tensors(flats, (STATE, key))
            dense = {at: tensor for at, tensor in found if isinstance(tensor, Tensor)}
            return Partition(name, root, dense, (STATE, optimizer))
    return None


def _ranks_of(partition: Partition) -> int:
    counts = sizes(partition.root, STATE, "partition_count")
    return max(counts) if counts else integer(partition.root, STATE, "partition_count") or 0


def _starts(shapes: dict[str, Shape], paddings: Shape | None) -> Iterator[tuple[str, int, int]]:
    """Each parameter of a group, with where it starts in the flattened group, and its size."""
    start = 0
    for number, (name, shape) in enumerate(shapes.items()):
        yield name, start, prod(shape)
        start += prod(shape) + sum((paddings or ())[number : number + 1])


def _paddings(partitions: list[Partition], group: int) -> Shape | None:
    root = partitions[0].root if partitions else None
    return sizes(root, STATE, "param_alignment_paddings", str(group))


def _run_size(shapes: dict[str, Shape], paddings: Shape | None, ranks: int) -> tuple[int, int]:
    """The elements of a group of stage 1 or 2, and how many of them each rank has room for."""
    total = sum(map(prod, shapes.values())) + sum(paddings or ())
    return total, -(-total // (2 * ranks)) * 2


def _along(lengths: list[int], start: int, count: int) -> Iterator[tuple[int, int, int, int]]:
    """Find a run in tensors that are laid end to end: which, where, how many, and how far in."""
    done = 0
    for number, length in enumerate(lengths):
        if start < length and done < count:
            taken = min(length - start, count - done)
            yield number, start, taken, done
            done += taken
        start = max(start - length, 0)


def _lengths(partition: Partition) -> list[int]:
    return [tensor.count for tensor in partition.flats.values()]


def _cuts_by_parameter(shapes: dict[str, Shape], ranks: list[Partition]) -> dict[str, list[Cut]]:
    cuts: dict[str, list[Cut]] = {name: [] for name in shapes}
    for rank, partition in enumerate(ranks):
        start, lengths = 0, _lengths(partition)
        for name, shape in shapes.items():
            room = -(-prod(shape) // len(ranks))
            for flat, at, count, done in _along(
                lengths, start, min(room, prod(shape) - rank * room)
            ):
                cuts[name].append(Cut(rank, flat, at, count, rank * room + done))
            start += room
    return cuts


def _cuts_by_group(groups: list[dict[str, Shape]], ranks: list[Partition]) -> dict[str, list[Cut]]:
    cuts = {}
    for flat, shapes in enumerate(groups):
        lengths = [_lengths(partition)[flat] for partition in ranks]
        for name, start, size in _starts(shapes, _paddings(ranks, flat)):
            runs = _along(lengths, start, size)
            cuts[name] = [Cut(rank, flat, at, count, done) for rank, at, count, done in runs]
    return cuts


def _misfits(groups: list[dict[str, Shape]], ranks: list[Partition], model: str) -> Faults:
    """The partitions whose sizes are not those that the parameters need."""
    count, reason = len(ranks), f"does not fit the parameters that {model} lists"
    if ranks[0].is_stage_3:
        room = sum(-(-prod(shape) // count) for group in groups for shape in group.values())
        return {each.file: reason for each in ranks if sum(_lengths(each)) != room}
    odd = [each.file for each in ranks if len(each.flats) != len(groups)]
    for flat, shapes in enumerate([] if odd else groups):
        total, room = _run_size(shapes, _paddings(ranks, flat), count)
        lengths = [_lengths(each)[flat] for each in ranks]
        if not total <= sum(lengths) <= room * count:
            odd += [
                each.file
                for rank, (each, length) in enumerate(zip(ranks, lengths, strict=True))
                if not min(room, total - rank * room) <= length <= room
            ]
    return dict.fromkeys(odd, reason)


def _undealt(shapes: dict[str, Shape], ranks: int) -> dict[str, Shape]:
    """A group in the model's order, before `round_robin_gradients` dealt it out to the ranks."""
    places = (place for rank in range(ranks) for place in range(rank, len(shapes), ranks))
    return dict(item for _, item in sorted(zip(places, shapes.items(), strict=True)))


def _misplaced(ranks: list[Partition], cuts: dict[str, list[Cut]]) -> Faults:
    """The partitions of stage 1 or 2 whose own account of their contents is another."""
    expected = {(name, *cut[:4]) for name, runs in cuts.items() for cut in runs}
    for rank, partition in enumerate(ranks):
        for flat, listing in enumerate(
            items(partition.root, STATE, "param_slice_mappings").values()
        ):
            for name, place in items(listing).items():
                start, count = integer(place, "start"), integer(place, "numel")
                if count and (name, rank, flat, start, count) not in expected:
                    return {partition.file: f"has another part of {name} than rank {rank} should"}
    return {}


def _affected(
    groups: list[dict[str, Shape]], present: list[Partition], lost: list[int], ranks: int
) -> Iterator[str]:
    """The parameters of stage 1 or 2 that have elements on some ranks."""
    for flat, shapes in enumerate(groups):
        paddings = _paddings(present, flat)
        room = _run_size(shapes, paddings, ranks)[1]
        for name, start, size in _starts(shapes, paddings):
            if any(start < (rank + 1) * room and rank * room < start + size for rank in lost):
                yield name


def _refuse_other_cuts(folder: Candidate, found: list[re.Match[str]]) -> None:
    if any(int(match[3]) for match in found) or "mp_rank_01_model_states.pt" in folder.names:
        raise UnreadFormatError(
            "cannot join ZeRO's partitions of a model that is also tensor- or pipeline-parallel; "
            "'mp_rank_*_model_states.pt' in this folder, if there, opens its 16-bit weights"
        )
    if other := next(filter(_OTHER_CUTS.fullmatch, folder.names), None):
        raise UnreadFormatError(
            f"cannot join a ZeRO checkpoint with pipeline stages or parallel experts ({other}); "
            "convert it with DeepSpeed's ds_to_universal.py"
        )


def _model_name(rank: int) -> str:
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def read(folder: Candidate) -> Save:
    found = [match for name in folder.names if (match := names.ZERO_FILE.fullmatch(name))]
    _refuse_other_cuts(folder, found)
    is_stage_3 = any(match[4] == "model" for match in found)
    main = _model_name(0) if is_stage_3 else names.ZERO_MODEL
    present = sorted((m[0] for m in found if m[4] == "optim"), key=tree.natural)
    model_names = sorted({main, *(m[0] for m in found if m[4] == "model")}, key=tree.natural)
    models, model_faults = files.read_all(folder, model_names)
    optimizers, faults = files.read_all(folder, present)
    partitions = {n: part for n, file in optimizers.items() if (part := _partition(n, file.root))}
    faults |= dict.fromkeys(optimizers.keys() - partitions, "is not a partition of ZeRO's")
    if main not in models:
        is_stage_3 |= any(partition.is_stage_3 for partition in partitions.values())
        raise files.refusal({_model_name(0) if is_stage_3 else main: model_faults[main]}, ())
    model = models[main].root
    if not (groups := _groups(model)):
        raise files.refusal({main: "does not list the parameters' shapes"}, ())
    if any(tree.find(p.root, (STATE, "ds_zero_partition_groups")) for p in partitions.values()):
        raise UnreadFormatError("cannot join a ZeRO checkpoint with parallel experts")

    stated = {name: _ranks_of(partition) for name, partition in partitions.items()}
    faults |= files.dissenters(stated, "number of ranks")
    counts = (count for name, count in stated.items() if name not in faults)
    ranks = next(counts, 0) or integer(model, "dp_world_size") or max(len(present), 1)
    if not 0 < ranks <= files.MOST_RANKS:
        raise FormatError(f"it states {ranks:,} ranks, and the limit is {files.MOST_RANKS:,}")
    example = present[0] if present else "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    wanted = [re.sub(r"\d+(?=_?mp_rank)", str(rank), example) for rank in range(ranks)]
    faults |= {name: files.MISSING for name in wanted if name not in present}
    faults |= dict.fromkeys(set(present) - set(wanted), f"is not one of this save's {ranks} ranks")
    for name, partition in partitions.items():
        if partition.is_stage_3 != is_stage_3:
            faults[name] = f"is of another stage of ZeRO than {main}"
    sound = [partitions[name] for name in wanted if name not in faults]
    faults |= files.dissenters({each.file: each.step() for each in sound}, "optimizer step")
    faults = faults or _misfits(groups, sound, main)
    shapes = {name: shape for group in groups for name, shape in group.items()}
    cuts = {}
    if not faults:
        cuts = _cuts_by_parameter(shapes, sound) if is_stage_3 else _cuts_by_group(groups, sound)
        faults = _misplaced(sound, cuts)
        # DeepSpeed writes that account as if it had not dealt the parameters out.
        undealt = [_undealt(group, ranks) for group in groups] if faults and not is_stage_3 else []
        if undealt and not _misplaced(sound, _cuts_by_group(undealt, sound)):
            faults = {}
    if faults and is_stage_3:
        raise files.refusal(faults, shapes)
    if faults:
        lost = [rank for rank, name in enumerate(wanted) if name in faults]
        advice = f", or open {main} alone for the weights in the precision of training"
        raise files.refusal(faults, _affected(groups, sound, lost, ranks), advice)

    if is_stage_3:
        needed = map(_model_name, range(ranks))
        model_faults |= {name: files.MISSING for name in needed if name not in model_names}
        models = {n: models[n] for n in map(_model_name, range(ranks)) if n in models}
    model_faults |= files.differing_steps(models)
    frozen = shapes_in(model.children.get("frozen_param_shapes"))
    if model_faults and (frozen or main in model_faults):
        raise files.refusal(model_faults, frozen)
    problems = (
        [f"{files.spelled(model_faults)}; DeepSpeed will not load it"] if model_faults else []
    )
    models = {name: file for name, file in models.items() if name not in model_faults}
    return Save(models, optimizers, sound, shapes, cuts, problems)
