"""`export --like`: the tree of a checkpoint's weights in the names and layout of another model."""

import os
import re
from collections import Counter
from typing import Any, NamedTuple

from graftd_daemon.commands.framework import other_checkpoint, reference_model
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.tensors.tokenizer_match import warn_of_tokens
from graftd_daemon.compute.cast import cast
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.edits.convert import for_torch
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.encoding import stand_in
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.build import build, leaf
from graftd_daemon.core.tree.fingerprint import fingerprint
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.core.values import new_dict
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import canonical
from graftd_daemon.models import anatomy, quantized
from graftd_daemon.models.hf import architecture, settings
from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.hf.config_differences import differences
from graftd_daemon.models.key_match import Key, Shapes
from graftd_daemon.models.layouts import megatron, plan
from graftd_daemon.models.layouts.table import Table, Weight, key_of, spell, table_of
from graftd_daemon.models.quantized import guard
from graftd_protocol import paths
from graftd_protocol.errors import FormatError, LossyError, UsageError
from graftd_protocol.units import counted, listed

# A loader makes these itself, so a checkpoint may have them or not.
_DERIVED = r"rotary_emb\.inv_freq\Z|position_ids\Z|num_batches_tracked\Z"
_DERIVED += r"|rope\.freqs\Z|freqs_cis\Z"
# What torchtitan and the like save at the same level as the weights.
_RUN_STATE = re.compile(r"(optimizer|dataloader|lr_scheduler)\.|train_state\.(step|ntokens_seen)\Z")


class _Base(NamedTuple):
    checkpoint: Checkpoint
    config: dict[str, Any]  # empty unless transformers knows it
    shapes: Shapes
    dtypes: dict[Key, str]
    tied: dict[Key, Key]  # keys that are not stored, each with the one that it repeats
    ignored: re.Pattern[str]


class Likeness(NamedTuple):
    root: Node
    base: Checkpoint  # whose side files go with it
    unused: list[str]


def _opened(call: Call, text: str) -> tuple[Checkpoint, Table]:
    """Open BASE. A folder with a config and no weights stands for the file that would hold them."""
    try:
        other = other_checkpoint.resolve(call, text)
    except FormatError:
        folder = paths.split_file(text)[0]
        folder = canonical(text if folder is None else paths.unescape(folder))
        file = os.path.join(folder, "model.safetensors")
        empty = Checkpoint(build(new_dict(), []), "safetensors", file, ())
        if not empty.stored_config():
            raise
        progress.notice("BASE has no weights that open, so its config alone says what is expected")
        return empty, {}
    found = reference_model.state_dict_at(*select.only(other.matches, text), "BASE's")
    return other.checkpoint, table_of(*found)


def _base(call: Call, text: str) -> _Base:
    checkpoint, stored = _opened(call, text)
    config = checkpoint.stored_config() or {}
    if quantized.groups(checkpoint.root) or config.get("quantization_config"):
        raise UsageError("BASE is quantized; name the model that it was made from")
    shapes = {key: weight.shape for key, weight in stored.items()}
    types = {key: weight.tensor.dtype for key, weight in stored.items()}
    try:
        if "model_type" not in config or "auto_map" in config:
            raise UnknownArchitectureError("BASE has no config of a model in transformers")
        built = architecture.describe(config)
        expected = {key_of(key): shape for key, shape in built.shapes.items()}
        if shapes != expected and (not shapes or _objections(config, shapes)):
            shapes = expected
    except UnknownArchitectureError as error:
        if not shapes:
            raise UsageError(f"BASE has no weights, and its config is of no use: {error}") from None
        progress.notice(f"the result is held against BASE's keys and shapes only: {error}")
        return _Base(checkpoint, {}, shapes, types, {}, re.compile(_DERIVED))
    if (usual := config.get("dtype") or config.get("torch_dtype")) in tuple(dtypes.FLOATS):
        types = dict.fromkeys(shapes, str(usual)) | types
    tied = {key_of(a): key_of(b) for a, b in built.tied.items()}
    tied = {a: b for a, b in tied.items() if a not in shapes and b in shapes}
    ignored = re.compile("|".join([_DERIVED, *built.ignored]))
    return _Base(checkpoint, config, shapes, types, tied, ignored)


def _objections(config: dict[str, Any], shapes: Shapes) -> list[str]:
    found = architecture.misfit(config, {".".join(key): shape for key, shape in shapes.items()})
    return [*found.missing, *found.misshapen]


def _is_copy(weight: Weight, other: Weight, context: ReadContext) -> bool:
    if weight.tensor.tie == other.tensor.tie:
        return True
    first, second = (fingerprint(Node(w.tensor), w.sources[0], context) for w in (weight, other))
    return first == second


def _without_ties(table: Table, base: _Base, context: ReadContext) -> Table:
    """Store each tied tensor once. A copy that differs from the other stays, and is left over."""
    table = dict(table)
    for repeat, key in base.tied.items():
        if repeat in table and key not in table:
            table[key] = table.pop(repeat)
        elif repeat in table and _is_copy(table[repeat], table[key], context):
            del table[repeat]
    return table


def _shortfalls(table: Table, base: _Base, accept: bool) -> list[str]:
    """List why the table would not load as BASE does."""
    lines, absent = [], [key for key in base.shapes if key not in table]
    absent = [key for key in absent if not base.ignored.search(".".join(key))]
    if absent:
        lines.append(f"missing: {listed(list(map(spell, absent)), 4)}")
    own = {key: table[key] for key in base.shapes if key in table}
    if wrong := [key for key, weight in own.items() if weight.shape != base.shapes[key]]:
        said = [f"{spell(k)} is {list(own[k].shape)}, not {list(base.shapes[k])}" for k in wrong]
        lines.append(f"misshapen: {listed(said, 3)}")
    if not accept and (weak := [key for key, weight in own.items() if not weight.sure]):
        said = [f"{paths.spell(own[key].sources[0])} -> {spell(key)}" for key in weak]
        lines.append(f"not sure: {listed(said, 3)}; name them in --pairs FILE, or --accept these")
    return lines


def _is_spare(name: str, base: _Base) -> bool:
    return bool(base.ignored.search(name) or _RUN_STATE.match(name))


def _own_config(call: Call) -> dict[str, Any]:
    edited = settings.value_of(call.root, anatomy.CONFIG)
    return edited or call.session.checkpoint.stored_config() or {}


def _spell_unused(key: Key, weight: Weight, base: _Base) -> str:
    source = paths.spell(weight.sources[0])
    if key in base.tied:
        return f"{source} (BASE ties it to {spell(base.tied[key])}, from which it differs)"
    return f"{source} (as {spell(key)})" if weight.is_rearranged else source


def _finished(table: Table, base: _Base, casts: bool) -> dict[str, AnyTensor]:
    tensors, changes = {}, Counter[tuple[str, str]]()
    for key in filter(table.__contains__, base.shapes):
        tensor = table[key].tensor
        tensor = for_torch(stand_in(tensor) if isinstance(tensor, Encoded) else tensor)
        dtype = base.dtypes.get(key, tensor.dtype)
        if (dtype in dtypes.FLOATS) != (tensor.dtype in dtypes.FLOATS) and key in base.dtypes:
            if base.checkpoint.sources:
                raise UsageError(f"{spell(key)} is {tensor.dtype}, and BASE's is {dtype}")
        elif casts and isinstance(tensor, Tensor) and dtype in dtypes.FLOATS - {tensor.dtype}:
            changes[tensor.dtype, dtype] += 1
            tensor = cast(tensor, dtype, spell(key))
        tensors[".".join(key)] = tensor
    for (old, new), count in changes.items():
        progress.notice(f"{counted(count, 'tensor')} cast from {old} to BASE's {new}")
    return tensors


def _report(source: Table, table: Table, spare: list[str], unused: list[str]) -> None:
    reasons = Counter(why for w in table.values() for why in w.reason.split("; ") if why)
    if reasons:
        progress.notice("; ".join(f"{why} ({count:,})" for why, count in reasons.items()))
    if spare:
        progress.notice(f"not weights, and left out: {listed(spare, 3)}")
    if unused:
        progress.warn(f"not used: {listed(unused, 20)}")
    else:
        count = len(source) - len(spare)
        progress.notice(f"every weight is used: {count:,} in the source make {len(table):,}")


def likeness(
    call: Call, model: Located, like: str, pairs: str | None, accept: bool, lossy: bool, casts: bool
) -> Likeness:
    """Convert the model at a node, or refuse if a tensor would be missing or left over."""
    top, node = reference_model.state_dict_at(*model, "the")
    guard.require_plain(call.root, [top])
    base, source = _base(call, like), table_of(top, node)
    wanted = base.shapes | {repeat: base.shapes[key] for repeat, key in base.tied.items()}
    config = base.config or base.checkpoint.stored_config() or {}
    request = reference_model.request(call, top, wanted, config, pairs)
    is_megatron = bool(megatron.prefixes(source))
    aside = {k: w for k, w in source.items() if is_megatron and megatron.is_training_state(k)}
    table = plan.converted({k: w for k, w in source.items() if k not in aside}, request)
    table = _without_ties(plan.matched(table, request), base, call.context)
    over = {key: table.pop(key) for key in list(table) if key not in base.shapes}
    aside |= {key: over.pop(key) for key in list(over) if _is_spare(".".join(key), base)}
    ties = {weight.tensor.tie for weight in table.values()}
    unused = [_spell_unused(key, w, base) for key, w in over.items() if w.tensor.tie not in ties]
    problems = _shortfalls(table, base, accept)
    if not problems and base.config:
        missed = _objections(base.config, {key: weight.shape for key, weight in table.items()})
        problems = [f"transformers would miss {listed(missed)}"] if missed else []
    if problems or (unused and not lossy):
        name = paths.printable(like.removesuffix("::/"))
        said = problems + ([f"left over: {listed(unused, 4)}"] if unused else [])
        if unused and base.config and not base.config.get("architectures"):
            said.append("BASE's config names no `architectures`, so it is a model without a head")
        text = "\n  ".join([f"this would not be a model like {name}:", *said])
        raise UsageError(text) if problems else LossyError(f"{text}\nAdd --lossy to leave them out")
    plan.warn_of_guesses(table, request)
    if replaced := differences(_own_config(call), config):
        said = [f"{name} goes from {old} to {new}" for name, (old, new) in replaced.items()]
        progress.warn(f"the source has a config too, and BASE's replaces it: {listed(said)}")
    warn_of_tokens(call.session.checkpoint, call.root, [base.checkpoint])
    tensors = _finished(table, base, casts)
    _report(source, table, [paths.spell(weight.sources[0]) for weight in aside.values()], unused)
    root = build(new_dict(), (leaf(*item) for item in tensors.items()))
    return Likeness(root, base.checkpoint._replace(root=root), unused)
