"""The command that folds a LoRA adapter into the weights."""

import os
import re
from collections import Counter
from collections.abc import Callable
from math import isfinite
from typing import Annotated

from msgspec.structs import replace

from graftd_daemon.commands.framework import other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Flag, Record, edit
from graftd_daemon.commands.framework.reference_model import state_dict_at
from graftd_daemon.commands.tensors.lora_base import config_at, shapes_of
from graftd_daemon.commands.tensors.merge_source import Keyed, Scope, is_real, keyed
from graftd_daemon.commands.tensors.tokenizer_match import both_tokens
from graftd_daemon.compute.cast import cast
from graftd_daemon.compute.merges import adapter_deltas
from graftd_daemon.compute.merges.low_rank import Delta, LowRankUpdate
from graftd_daemon.compute.merges.token_rows import ReplaceRows
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.assign import Substitute
from graftd_daemon.core.edits.change import Copy, Put, tensor_at
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.models import anatomy, quantized
from graftd_daemon.models.adapters import (
    adapter_keys,
    diffusion_lora,
    peft_config,
    placement,
    soundness,
)
from graftd_daemon.models.adapters.base_model import base_model
from graftd_daemon.models.adapters.placement import Placement
from graftd_daemon.models.hf.architecture import Shapes
from graftd_daemon.models.quantized import guard
from graftd_daemon.models.quantized.dequantize import dequantize
from graftd_daemon.models.quantized.quantization_config import home_of
from graftd_daemon.sessions.journal.loans import Borrowing, Loan
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

Borrow = Callable[[adapter_keys.Located], Tensor]


class MergedLayer(Record, kw_only=True):
    """`transposed` means that the weight is stored as inputs by outputs."""

    path: str
    rank: int
    scale: float
    transposed: bool
    dora: bool


class Merged(Edited, kw_only=True):
    """`replaced` are the tensors that the adapter holds whole, and `tokens` its trained rows."""

    layers: list[MergedLayer]
    replaced: list[str]
    rank_stabilised: bool
    strength: float
    tokens: dict[str, list[int]]


def _place(call: Call, other: Checkpoint, top: Path, shapes: Shapes) -> Placement:
    """Read an adapter, and match it to the stored tensors under `top`."""
    try:
        fields, lack = other.json_beside(peft_config.FILE, "the adapter's scale"), None
    except NotFoundError as error:
        fields, lack = {}, error
    if not lack and other.model_folder():
        peft_config.parse(fields)  # the config names another kind of adapter better than its keys
    adapter = adapter_keys.read(other.root, other.path)
    if diffusion_lora.is_one(other.root, adapter, has_config=not lack):
        folder = top[-1] if top else os.path.basename(call.session.checkpoint.model_folder() or "")
        return diffusion_lora.place(other.root, adapter, shapes, folder, other.path, call.context)
    if lack:
        raise lack
    config = peft_config.parse(fields)
    base = base_model(config_at(call, top), shapes, placement.weight_names(adapter))
    return placement.place(adapter, config, base, other.path)


def _make_plain(call: Call, top: Path, own: Keyed, found: Placement) -> None:
    """Dequantize the model, if the adapter changes a quantized weight."""
    keys = {piece.key for update in found.updates for piece in update.weight.pieces}
    changed = {own[key][0] for key in own.keys() & {*keys, *found.whole, *found.tokens}}
    guard.require_plain(call.root, ())  # refuses a scheme that graftd cannot decode
    groups = quantized.groups_under(call.root, top)
    if homes := {home_of(call.root, group.path) for group in groups if group.path in changed}:
        groups = [group for group in groups if home_of(call.root, group.path) in homes]
        dequantize(call.edit, groups, None, call.follows)
        progress.notice(
            f"dequantized {counted(len(groups), 'weight')}, since rounding to their codes would "
            "lose much of the update"
        )


def _may_replace(old: AnyTensor, new: Tensor) -> bool:
    """A head may have other classes and a table other tokens, so the first axis is free."""
    return len(old.shape) == len(new.shape) and old.shape[1:] == new.shape[1:]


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
            progress.warn(
                f"{paths.spell(at)} is new to this checkpoint, and the config does not tell of it; "
                "for a new head, `set` its architectures and id2label"
            )
        if old is not None and not _may_replace(old, tensor):
            raise UsageError(
                f"{paths.spell(at)} is {list(old.shape)}, and the adapter would replace it by "
                f"{list(tensor.shape)}; it is for another model, or holds only one rank's share"
            )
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


def _warn_of_lost_edits(call: Call, replaced: list[Path], updated: list[Path]) -> None:
    """Warn where the adapter meets this session's edits, which it may not have been trained on."""
    saved, old = (dict(tree.tensors(top)) for top in (call.history.saved.root, call.root))
    places = {tensor.identity: at for at, tensor in saved.items()}
    edited = {
        at for at in (*replaced, *updated) if at in old and saved.get(at, old[at]) is not old[at]
    }
    if moved := [at for at in updated if at in edited and places.get(old[at].identity, at) != at]:
        progress.warn(
            f"{paths.spell(moved[0])} was {paths.spell(places[old[moved[0]].identity])} until an "
            "unsaved edit; if the adapter is for the layers as they were, merge it first"
        )
    if lost := [paths.spell(at) for at in replaced if at in edited]:
        progress.warn(f"the adapter's own values replace the unsaved edits of {listed(lost, 3)}")


def _warn_of_tokens(call: Call, adapter: Checkpoint) -> None:
    """Name the tokens that the adapter was trained with, and the model's tokenizer lacks."""
    mine, theirs = both_tokens(call.session.checkpoint, call.root, adapter)
    if new := sorted((token for token in theirs if token not in mine), key=theirs.__getitem__):
        progress.warn(
            f"the adapter's tokenizer has {listed([f'{token!r:.40}' for token in new], 3)}, which "
            "this one lacks. Copy its tokenizer's files into the saved model, since `add-tokens` "
            "would now reset their rows"
        )


def _target(call: Call, own: Keyed, key: str) -> tuple[Path, Tensor]:
    if key not in own:
        raise NotFoundError(f"the adapter changes {key}, which this checkpoint does not have")
    at = own[key][0]
    base = require_dense(tensor_at(call.edit.root, at), at)
    if base.dtype not in dtypes.FLOATS or base.dtype in dtypes.FLOAT8:
        raise UsageError(f"{paths.spell(at)} is {base.dtype}; merge into an unquantized model")
    return at, base


def _update(
    call: Call, own: Keyed, found: Placement, strength: float, borrow: Borrow
) -> list[MergedLayer]:
    layers, rounds, uses = [], list[list[tuple[Path, Delta]]](), Counter[object]()
    layouts = adapter_deltas.layouts(found, shapes_of(own))
    for update, flip in zip(found.updates, layouts, strict=True):
        for key, delta in adapter_deltas.deltas(update, flip, strength, borrow):
            at, base = _target(call, own, key)
            if uses[base.tie] == len(rounds):  # a fused or tied tensor takes several updates
                rounds.append([])
            rounds[uses[base.tie]].append((at, delta))
            uses[base.tie] += 1
            layers.append(
                MergedLayer(
                    path=paths.spell(at),
                    rank=update.rank,
                    scale=delta.scale,
                    transposed=flip,
                    dora=delta.magnitude is not None,
                )
            )
    for deltas in rounds:
        call.edit.apply(LowRankUpdate(tuple(deltas)))
    return layers


def _as_now(found: Placement, own: Keyed) -> Placement:
    """Give each weight its present shape, since the adapter may have brought a larger table."""
    updates = []
    for update in found.updates:
        weight, [first, *_] = update.weight, update.weight.pieces
        if not first.spans and not weight.obstacle:
            weight = replace(weight, shape=own[first.key][1].shape)
        updates.append(update._replace(weight=weight))
    return found._replace(updates=updates)


@edit(
    "merge-lora",
    "Tensors",
    "merge-lora adapter/",
    "merge-lora style.safetensors --scale 0.8",
    follows=True,
)
def merge_lora(
    call: Call,
    adapter: Annotated[
        str, Arg("ADAPTER", "file", "a PEFT adapter's folder, or a kohya or diffusers file")
    ],
    path: Scope = "/",
    *,
    scale: Annotated[float, Flag("--scale", "multiply each low-rank update by this", "X")] = 1.0,
) -> Merged:
    """Fold a LoRA or DoRA adapter into the weights, as PEFT and diffusers do.

    Tensors and tokens that the adapter holds whole, such as a trained head, replace this
    checkpoint's. A quantized model is dequantized first. An adapter key that fits nothing is an
    error, and so is any other kind of adapter.
    """
    if not scale or not isfinite(scale):
        raise UsageError("--scale must be a finite number other than 0")
    other = other_checkpoint.resolve(call, paths.escape(adapter) + "::/").checkpoint
    top, _ = state_dict_at(*select.select_one(call.root, path), "the base's")

    def own() -> Keyed:
        return keyed(top, tree.get(quantized.logical(call.edit.root), top))

    found, loan = _place(call, other, top, shapes_of(own())), Loan.of(other)
    soundness.review(found, call.context)
    _make_plain(call, top, own(), found)

    def borrow(located: adapter_keys.Located) -> Tensor:
        return require_dense(loan.borrow(located[1], located[0]), located[0])

    whole = {key: borrow(located) for key, located in found.whole.items()}
    replaced, now = _replace_whole(call, top, own(), whole, found.trained_apart), own()
    layers, tokens = _update(call, now, _as_now(found, now), scale, borrow), {}
    for key, (indices, rows) in found.tokens.items():
        at, _ = _target(call, now, key)
        call.edit.apply(ReplaceRows((at,), tuple(indices), borrow(rows)))
        tokens[paths.spell(at)] = indices
    call.edit.remark(Borrowing(loan))
    _warn_of_lost_edits(call, replaced, [paths.parse(layer.path) for layer in layers])
    _warn_of_tokens(call, other)
    if scale != 1 and (replaced or tokens or any(layer.dora for layer in layers)):
        progress.warn(
            "as in PEFT, --scale leaves whole tensors, trained tokens and DoRA's magnitudes at "
            "full strength"
        )
    tables = [u.name for u in found.updates if u.weight.is_tied and u.layer.is_embedding]
    if tables and not any(map(anatomy.is_head, replaced)):
        progress.warn(
            f"{listed(tables)} is tied, so as in PEFT's merge the update also reaches the head, "
            "which in training it did not; `untie` the head first to keep it as it was"
        )
    return Merged(
        layers=layers,
        replaced=list(map(paths.spell, replaced)),
        rank_stabilised=bool(found.config and found.config.use_rslora),
        strength=scale,
        tokens=tokens,
    )
