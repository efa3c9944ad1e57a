"""Tensor-parallel files: each rank has a slice of most weights, and nothing says along which axis.

The axis comes from the model's config if that is beside the files, and else from the names that
Megatron, Meta and transformers use. A tensor that neither explains is left as a list of slices.
"""

import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from graftd_daemon.core import progress, tree
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Shape, Tensor
from graftd_daemon.core.tree.build import sequence
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.formats.api import Candidate, Checkpoint
from graftd_daemon.formats.torch.ranks import files, model_shapes, names
from graftd_daemon.formats.torch.ranks.layout import Home, Layout, Piece, with_node
from graftd_daemon.formats.torch.ranks.names import RankSet
from graftd_protocol.errors import UnreadFormatError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

# Modules whose outputs are divided among the ranks, and those whose inputs are.
_BY_ROWS = re.compile(
    r"w[qkv13]|output|([qkv]|gate|up)_proj|lm_head|embed_tokens|word_embeddings(_for_head)?"
    r"|output_layer|linear_qkv|query_key_value|linear_fc1|dense_h_to_4h"
)
_BY_COLUMNS = re.compile(r"w[o2]|(o|down)_proj|linear_proj|linear_fc2|dense_4h_to_h")
_MLPS = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
# A rank's slice of these may hold a part of each of several matrices, in an order of its own.
_FUSED = re.compile(r"qkv|gate_up_proj|c_attn|in_proj|input_linear|W_pack|w13")
_COPIED = re.compile(r"norm|(^|[._])ln[._\d]|freq|position_embeddings|router|_extra_state")
_PER_RANK = re.compile(r"rng|random|rerun")
_SAMPLE_BYTES = 16 << 10


class _Cut(NamedTuple):
    axis: int
    halves: int = 1  # 2 where each rank holds its part of the gate, and then of the other half


def _sample(tensor: Tensor) -> bytes | None:
    """The first bytes, unless they are one value repeated, which slices can have in common too."""
    raw, size = contents(tensor).read(0, _SAMPLE_BYTES), ITEM_SIZES[tensor.dtype]
    return None if raw[size:] == raw[:-size] else raw


def _slices(tensors: list[Tensor]) -> list[int]:
    """Number the ranks' slices. Neighbours with equal values are copies, as of shared KV heads."""
    samples = map(_sample, tensors)
    steps = (int(one is None or one != other) for one, other in itertools.pairwise(samples))
    numbers = list(itertools.accumulate(steps, initial=0))
    lengths = {len(list(group)) for _, group in itertools.groupby(numbers)}
    return numbers if len(lengths) == 1 else list(range(len(tensors)))


def _are_alike(tensors: list[Tensor]) -> bool:
    """For a tensor of an unknown name. One value repeated proves nothing, unless it is alone."""
    return not tensors[0].shape or (tensors[0].count > 1 and not _slices(tensors)[-1])


class _Reader:
    def __init__(self, folder: Candidate, opened: dict[str, Checkpoint]) -> None:
        self.layout = Layout(folder.path, opened)
        self.first = next(iter(opened.values())).root
        self.expected = model_shapes.of(folder)
        self.params = model_shapes.settings(folder, "params.json")
        self.named: list[str] = []
        self.unknown: list[str] = []
        self.short: list[str] = []
        self.is_counted = False

    def _shape(self, path: Path) -> Shape:
        node = tree.find(self.first, path)
        return node.value.shape if node and isinstance(node.value, Tensor) else ()

    def _cut_by_name(self, path: Path, shape: Shape) -> _Cut | None:
        above, (module, kind) = path[:-2], ("", *path)[-2:]
        if kind not in ("weight", "bias") or len(shape) != (2 if kind == "weight" else 1):
            return None
        if module == "tok_embeddings":  # Llama 2 divides the width, and Llama 3 the vocabulary
            width = self._shape((*above, "norm", "weight"))
            return _Cut(0 if shape[1:] == width else 1) if width and kind == "weight" else None
        if module in _MLPS:
            inputs = self._shape((*above, _MLPS[module], "weight"))[1:]
            return _Cut(0, 2 if inputs == (shape[0] / 2,) else 1) if inputs else None
        if _BY_ROWS.fullmatch(module):
            return _Cut(0)
        return _Cut(1) if kind == "weight" and self._has_divided_inputs(path) else None

    def _has_divided_inputs(self, path: Path) -> bool:
        parent, module, _ = ("", "", *path)[-3:]
        return bool(_BY_COLUMNS.fullmatch(module)) or (module == "dense" and "attention" in parent)

    def _whole_shape(self, path: Path) -> Shape | None:
        """What the config calls for, under the name with or without what wraps the model."""
        keys = (".".join(path[start:]) for start in range(min(len(path), 3)))
        return next((self.expected[key] for key in keys if key in self.expected), None)

    def _cut(self, path: Path, tensors: list[Tensor]) -> _Cut | bool:
        """How a tensor is divided. True if each rank has all of it, and False if it is unknown."""
        key, shape = ".".join(path), tensors[0].shape
        if (whole := self._whole_shape(path)) is not None and len(whole) == len(shape):
            axes = [axis for axis, size in enumerate(shape) if size != whole[axis]]
            if len(axes) == 1 and not _FUSED.search(key):
                named = self._cut_by_name(path, shape)
                return named if named and named.axis == axes[0] else _Cut(axes[0])
            return not axes
        if cut := self._cut_by_name(path, shape):
            self.named.append(key)
            return cut
        is_added_once = path[-1] == "bias" and self._has_divided_inputs(path)
        is_copied = _COPIED.search(key) and not re.search(r"[qk]_norm", key)
        return bool(is_added_once or is_copied or _are_alike(tensors))

    def _pieces(self, path: Path, tensors: list[Tensor], cut: _Cut) -> tuple[Shape, list[Piece]]:
        numbers, (axis, halves) = _slices(tensors), cut
        sizes = {
            number: t.shape[axis] // halves for number, t in zip(numbers, tensors, strict=True)
        }
        *starts, half = itertools.accumulate(sizes.values(), initial=0)

        def along(size: int, others: Shape) -> Shape:
            return (*others[:axis], size, *others[axis + 1 :])

        origin = (0,) * len(tensors[0].shape)
        pieces = [
            Piece(
                Home(file, path),
                tensor,
                along(part * sizes[number], origin),
                along(part * half + starts[number], origin),
                along(sizes[number], tensor.shape),
            )
            for file, tensor, number in zip(self.layout.files, tensors, numbers, strict=True)
            for part in range(halves)
        ]
        return along(half * halves, tensors[0].shape), pieces

    def _hold_to_settings(self, path: Path, shape: Shape) -> None:
        """Note whether a whole shape is what the config or Meta's `params.json` calls for."""
        expected, width = self._whole_shape(path), self.params.get("dim")
        if path[-2:] == ("wo", "weight") and type(width) is int and "head_dim" not in self.params:
            expected = width, width
        if expected is not None:
            self.is_counted = True
            self.short += [".".join(path)] if expected != shape else []

    def _node(self, path: Path) -> Node | None:
        homes = [Home(file, path) for file in self.layout.files]
        tensors = [tensor for home in homes if (tensor := self.layout.tensor(home))]
        if _PER_RANK.search(path[0]):
            return None
        cut, shape = self._cut(path, tensors), tensors[0].shape
        self.layout.unstated.add(path)
        if isinstance(cut, _Cut):
            shape, pieces = self._pieces(path, tensors, cut)
            self._hold_to_settings(path, shape)
        elif cut or len(tensors) == 1:
            origin = (0,) * len(shape)
            pieces = [Piece.of(home, t, origin) for home, t in zip(homes, tensors, strict=True)]
            if not shape:
                self.layout.loose.add(path)
        else:
            pieces = []
        fits = isinstance(cut, _Cut) or all(piece.shape == shape for piece in pieces)
        if pieces and fits and (whole := self.layout.joined(path, shape, pieces)):
            return Node(whole)
        self.unknown.append(".".join(path))
        self.layout.shares.pop(path, None)
        self.layout.mirrors[path] = []
        self.layout.apart |= {tensor.identity for tensor in tensors}
        return sequence(Container("list", fresh()), map(Node, tensors))

    def root(self) -> Node:
        self.layout.mirror_everything()
        root = self.first
        for path, tensor in tree.tensors(self.first):
            if not isinstance(tensor, Tensor) or not path:
                raise UnreadFormatError(f"cannot join {'.'.join(path)}: it is no dense weight")
            if node := self._node(path):
                root = with_node(root, path, node)
        return root


def _forms(root: Node) -> Iterator[tuple[str, object]]:
    for path, tensor in tree.tensors(root):
        if not (path and _PER_RANK.search(path[0])):
            yield ".".join(path), (tensor.dtype, () if "_extra_state" in path else tensor.shape)


def _refuse_other_cuts(ranks: RankSet, opened: dict[str, Checkpoint]) -> None:
    first = next(iter(opened.values())).root
    stages = files.integer(first, "checkpoint_parallel_dimensions", "pp_degree") or 1
    experts = files.integer(first, "args", "expert_model_parallel_size") or 1
    if re.search(r"\*_\d", ranks.pattern) or stages > 1 or experts > 1:
        raise UnreadFormatError(
            "cannot join pipeline stages or parallel experts, whose files each count their layers "
            "or experts from 0; save it with Megatron's `--ckpt-format torch_dist`"
        )


def read(folder: Candidate, ranks: RankSet) -> tuple[Layout, Node]:
    def file_of(rank: int) -> str:
        name = ranks.name_of(rank)
        return name if "." in name else os.path.join(name, names.MEGATRON_FILE)

    last = min(max(ranks.members.values()), files.MOST_RANKS)
    opened, faults = files.read_all(folder, map(file_of, range(last + 1)))
    if not opened:
        raise files.refusal(faults, ())
    _refuse_other_cuts(ranks, opened)
    count = files.stated_ranks(next(iter(opened.values())).root)
    for rank in range(last + 1, min(count or 0, files.MOST_RANKS)):
        faults[file_of(rank)] = files.MISSING
    for rank in range(count or last + 1, last + 1):
        faults[file_of(rank)] = f"is not one of this save's {count} ranks"
    forms = {name: dict(_forms(file.root)) for name, file in opened.items()}
    odd, affected = files.strangers(forms)
    if faults := faults | odd | files.differing_steps(opened):
        raise files.refusal(faults, affected if faults == odd else next(iter(forms.values())))
    reader = _Reader(folder, opened)
    root = reader.root()
    if reader.short:
        reason = "is missing, or else the settings beside the files are another model's"
        raise files.refusal({file_of(last + 1): reason}, reader.short)
    if reader.named and last:
        progress.notice(f"the axes of {counted(len(reader.named), 'tensor')} come from their names")
    if not (count or reader.is_counted):
        progress.notice(model_shapes.uncounted(last + 1))
    if reader.unknown:
        progress.warn(
            f"nothing says along which axis the ranks divide {listed(reader.unknown)}, so each is "
            "a list of the ranks' slices; join them with `concat`, or put the model's config.json "
            "beside the files"
        )
    return reader.layout, root
