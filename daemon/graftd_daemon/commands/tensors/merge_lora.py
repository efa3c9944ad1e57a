"""The command that folds a LoRA adapter into the weights."""

import re
from collections import Counter
from math import prod
from typing import Annotated

from msgspec.structs import replace

from graftd_daemon.commands.edit.fit import state_dict_at
from graftd_daemon.commands.framework import other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Record, edit
from graftd_daemon.commands.tensors.merge_source import Keyed, Scope, is_real, keyed
from graftd_daemon.compute.cast import cast
from graftd_daemon.compute.merges.low_rank import Delta, LowRankUpdate
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.assign import Substitute
from graftd_daemon.core.edits.change import Copy, Put, tensor_at
from graftd_daemon.core.edits.reorder import is_number
from graftd_daemon.core.tensor.derived import derived, require_dense
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy, quantized
from graftd_daemon.models.hf import lora
from graftd_daemon.models.quantized import guard
from graftd_daemon.sessions.journal.loans import Borrowing, Loan
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed


class MergedLayer(Record, kw_only=True):
    """`transposed` means that the weight is stored as inputs by outputs."""

    path: str
    rank: int
    scale: float
    transposed: bool


class Merged(Edited, kw_only=True):
    """`replaced` are the tensors that the adapter holds whole."""

    layers: list[MergedLayer]
    replaced: list[str]
    rank_stabilised: bool


def _rebased(names: list[str], own: Keyed, file: str) -> tuple[str, str]:
    """Find the prefix to drop and the one to add, so that the adapter's keys are the base's."""
    pieces = names[0].split(".")
    options = [("", "")] + [(".".join(pieces[:n]) + ".", "") for n in range(1, len(pieces) - 1)]
    options += [("", key.removesuffix(names[0])) for key in own if key.endswith("." + names[0])]

    def absent(option: tuple[str, str]) -> list[str]:
        return [name for name in names if option[1] + name.removeprefix(option[0]) not in own]

    fitting = [option for option in options if not absent(option)]
    if not fitting:
        lacking = min(map(absent, options), key=len)
        heads = [name for name in lacking if anatomy.is_head(tuple(name.split(".")))]
        advice = f"; if it is tied, first `untie {heads[0]}`" if heads else ""
        raise NotFoundError(
            f"{file} adapts {listed(lacking)}, which this checkpoint does not have{advice}"
        )
    if len(fitting) > 1 and fitting[0] != ("", ""):
        raise UsageError(f"{file} fits in several places; choose one with --path")
    return fitting[0]


def _matrix(tensor: Tensor, transposed: bool) -> Tensor:
    shape = tensor.shape[0], prod(tensor.shape[1:])
    flat = derived(tensor, contents(tensor), tensor.dtype, shape)
    return replace(flat, shape=shape[::-1], strides=flat.strides[::-1]) if transposed else flat


def _delta(
    at: Path, base: Tensor, a: Tensor, b: Tensor, scale: float, flip: bool
) -> tuple[Delta, bool]:
    """Build a weight's update, and say if it is transposed. The shape overrules the config."""
    usual, rank = (b.shape[0], *a.shape[1:]), b.shape[1]
    if base.dtype not in dtypes.FLOATS or base.dtype in dtypes.FLOAT8:
        raise UsageError(f"{paths.spell(at)} is {base.dtype}; merge into an unquantized model")
    fits = {False: base.shape == usual, True: len(usual) == 2 and base.shape == usual[::-1]}
    if not any(fits.values()) or b.count != b.shape[0] * rank:
        raise UsageError(
            f"{paths.spell(at)} is {list(base.shape)}, and the adapter's update is {list(usual)}"
        )
    flip = flip if fits[flip] else not flip
    left, right = (a, b) if flip else (b, a)
    return Delta(_matrix(left, flip), _matrix(right, flip), scale), flip


def _is_transposed(at: Path, root: Node, layouts: set[bool], stated: bool) -> bool:
    """Infer a square weight's layout from its neighbours, since PEFT records only one layer's."""
    if not any(map(is_number, at)):
        return stated
    fused = tree.find(root, (*at[:-2], "c_attn", "weight"))  # GPT-2's is always oblong
    if fused and isinstance(fused.value, Tensor) and len(shape := fused.value.shape) == 2:
        layouts = {shape[0] < shape[1]}
    if len(layouts) > 1:
        raise UsageError(f"{paths.spell(at)} is square, and its neighbours have both layouts")
    return next(iter(layouts), stated)


def _omits_tied_head(call: Call, own: Keyed) -> bool:
    config = call.session.checkpoint.stored_config() or {}
    has_head = re.search("LM|ConditionalGeneration", str(config.get("architectures")))
    is_stored = any(anatomy.is_head(at) for at, _ in own.values())
    return bool(has_head and config.get("tie_word_embeddings", True) and not is_stored)


def _replace_whole(
    call: Call, top: Path, own: Keyed, tensors: dict[str, Tensor], trained_apart: set[str]
) -> list[Path]:
    """Put in the adapter's whole tensors, untying a head or token table that was trained apart."""
    names = Counter(tensor.tie for _, tensor in own.values())
    in_place, apart = {}, {}
    tables = [own[key][0] for key in trained_apart & own.keys()]
    tables = [at for at in tables if anatomy.is_token_table(at)]
    if tables and "lm_head.weight" not in tensors and _omits_tied_head(call, own):
        call.edit.apply(Copy(((tables[0], (*top, "lm_head", "weight")),)))
    for key, tensor in tensors.items():
        at, old = own.get(key) or (top + tuple(key.split(".")), None)
        is_head = anatomy.is_head(at)
        if old is None and not is_head and not key.endswith(".bias"):
            progress.warn(f"{paths.spell(at)} is new to this checkpoint")
        if old is not None and is_real(old) and is_real(tensor):
            tensor = cast(tensor, old.dtype, paths.spell(at))
        if old is None or ((is_head or key in trained_apart) and names[old.tie] > 1):
            apart[at] = Node(tensor)
        else:
            in_place[at] = tensor
    if in_place:
        call.edit.apply(Substitute(tuple(in_place), tuple(in_place.values())))
    if apart:
        call.edit.apply(Put(tuple(apart.items()), "the adapter's"))
    return [*in_place, *apart]


@edit("merge-lora", "Tensors", "merge-lora adapter/", follows=True)
def merge_lora(
    call: Call,
    adapter: Annotated[str, Arg("ADAPTER", "file", "a PEFT adapter's folder, or its weights")],
    path: Scope = "/",
) -> Merged:
    """Fold a LoRA adapter into the weights, with the scale and layout that its config gives.

    Tensors that the adapter holds whole, such as a trained head, replace this checkpoint's. An
    adapter key that fits nothing is an error, and so is any other kind of adapter.
    """
    checkpoint = other_checkpoint.resolve(call, paths.escape(adapter) + "::/").checkpoint
    config = checkpoint.json_beside(lora.CONFIG_FILE, "the adapter's scale")
    found, loan = lora.read(checkpoint.root, config, checkpoint.path), Loan.of(checkpoint)
    top, node = state_dict_at(*select.select_one(call.root, path), "the base's")
    adapted = {tuple(key.split("."))[-2:] for key in found.factors}
    weights = quantized.groups_under(call.root, top)
    guard.require_plain(call.root, [each.path for each in weights if each.path[-2:] in adapted])
    own = keyed(top, node)
    drop, add = _rebased(list(found.factors), own, checkpoint.path)

    def borrowed(located: lora.Located) -> Tensor:
        return require_dense(loan.borrow(located[1], located[0]), located[0])

    whole = {add + key.removeprefix(drop): borrowed(item) for key, item in found.whole.items()}
    apart = {add + key.removeprefix(drop) for key in found.trained_apart}
    replaced = _replace_whole(call, top, own, whole, apart)
    bases = {key: own[add + key.removeprefix(drop)] for key in found.factors}
    shown = {
        at: base.shape[0] != factors.b[1].shape[0]
        for (at, base), factors in zip(bases.values(), found.factors.values(), strict=True)
        if len(base.shape) == 2 and base.shape[0] != base.shape[1] and not factors.is_embedding
    }
    layouts = {flip for at, flip in shown.items() if any(map(is_number, at))}
    layers, rounds, uses = [], list[list[tuple[Path, Delta]]](), Counter[object]()
    for key, factors in found.factors.items():
        at = bases[key][0]
        base = require_dense(tensor_at(call.edit.root, at), at)
        a, b = borrowed(factors.a), borrowed(factors.b)
        flip = factors.is_embedding or shown.get(at)
        if flip is None:
            flip = len(base.shape) == 2 and _is_transposed(at, call.root, layouts, found.transposed)
        delta, flip = _delta(at, base, a, b, factors.scale, flip)
        if uses[base.tie] == len(rounds):  # each name of a tie adds its own update
            rounds.append([])
        rounds[uses[base.tie]].append((at, delta))
        uses[base.tie] += 1
        spelled = paths.spell(at)
        layers.append(
            MergedLayer(path=spelled, rank=a.shape[0], scale=delta.scale, transposed=flip)
        )
    for deltas in rounds:
        call.edit.apply(LowRankUpdate(tuple(deltas)))
    call.edit.remark(Borrowing(loan))
    if drop or add:
        progress.notice(
            f"the adapter's {counted(len(layers), 'layer')} matched as {add or '-' + drop}*"
        )
    spelled_replaced = list(map(paths.spell, replaced))
    return Merged(layers=layers, replaced=spelled_replaced, rank_stabilised=found.stabilised)
