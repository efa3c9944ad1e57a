"""What torch's distributed Hugging Face writer leaves: safetensors files of each rank's chunks.

A file gives each chunk's corner, but neither the whole shape nor the number of ranks.
"""

import msgspec

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.tensor import Shape, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, leaf
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import new_dict
from graftd_daemon.formats import safetensors
from graftd_daemon.formats.api import Candidate
from graftd_daemon.formats.torch.ranks import files, model_shapes
from graftd_daemon.formats.torch.ranks.layout import Home, Layout, Piece
from graftd_daemon.formats.torch.ranks.names import RankSet

CORNERS = "DCP_SHARDING_INFO"


class _Corner(msgspec.Struct):
    saved_offsets: Shape


def _pieces(name: str, root: Node) -> dict[str, Piece] | None:
    stated = (safetensors.metadata_of(root) or {}).get(CORNERS, "")
    try:
        corners = msgspec.json.decode(stated, type=dict[str, _Corner])
    except msgspec.MsgspecError:
        return None
    pieces = {}
    for at, node in tree.entries(root):
        if node.slot.hidden:
            continue
        key, tensor = keys.key_text(at, node), node.value
        corner = corners[key].saved_offsets if key in corners else (-1,)
        if not isinstance(tensor, Tensor) or len(corner) != len(tensor.shape) or min((0, *corner)):
            return None
        pieces[key] = Piece.of(Home(name, at), tensor, corner)
    return pieces


def _extent(pieces: list[Piece]) -> Shape:
    ends = ([at + n for at, n in zip(p.corner, p.shape, strict=True)] for p in pieces)
    return tuple(map(max, zip(*ends, strict=True)))


def _absent(ranks: RankSet) -> files.Faults:
    """The files that the others' names call for: each rank's, for each file of the model."""
    ends = {name.split("-", 2)[2] for name in ranks.members}
    numbers = range(1, min(max(ranks.members.values()), files.MOST_RANKS) + 1)
    wanted = (f"shard-{number:05}-{end}" for number in numbers for end in ends)
    return {name: files.MISSING for name in wanted if name not in ranks.members}


def _absent_parts(ranks: RankSet) -> files.Faults:
    """The files of the model that no rank has. Their tensors leave no trace in the others."""
    parts = [name.removesuffix(".safetensors").split("-")[3::2] for name in ranks.members]
    count = min(max(int(count) for _, count in parts), files.MOST_RANKS)
    absent = set(range(1, count + 1)) - {int(number) for number, _ in parts}
    return {f"shard-*-model-{n:05}-of-{count:05}.safetensors": files.MISSING for n in absent}


def read(folder: Candidate, ranks: RankSet) -> tuple[Layout, Node]:
    opened, faults = files.read_all(folder, ranks.members)
    by_key: dict[str, list[Piece]] = {}
    for name, file in opened.items():
        if (pieces := _pieces(name, file.root)) is None:
            faults[name] = "does not say where its chunks belong"
        for key, piece in (pieces or {}).items():
            if len(piece.shape) != len(by_key.setdefault(key, [piece])[0].shape):
                faults[name] = f"is of another model: its {key} has another number of axes"
            elif piece is not by_key[key][0]:
                by_key[key].append(piece)
    if faults:
        raise files.refusal(faults, by_key)
    root = build(new_dict(), [leaf(key, pieces[0].tensor) for key, pieces in by_key.items()])
    layout, wholes = Layout(folder.path, opened), {}
    layout.mirrors[()] = []
    for at, node in tree.entries(root):
        key = keys.key_text(at, node)
        wholes[key] = layout.joined(at, _extent(by_key[key]), by_key[key])
    if broken := [key for key, whole in wholes.items() if whole is None]:
        raise files.refusal(_absent(ranks) or {ranks.pattern: "leave holes"}, broken)
    if absent := _absent_parts(ranks):
        layout.problems.append(f"{files.spelled(absent)}, with tensors that no other file names")
    # Only the last rank has short chunks, so one of them shows that it is there.
    if all(len({piece.shape for piece in pieces}) == 1 for pieces in by_key.values()):
        last, expected = max(ranks.members.values()), model_shapes.of(folder)
        short = [key for key in by_key if expected.get(key) not in (None, _extent(by_key[key]))]
        if short:
            reason = "is missing, to judge by the shapes that config.json calls for"
            raise files.refusal({ranks.name_of(last + 1): reason}, short)
        if expected.keys().isdisjoint(by_key):
            progress.notice(model_shapes.uncounted(last))
    return layout, build(new_dict(), [leaf(key, whole) for key, whole in wholes.items() if whole])
