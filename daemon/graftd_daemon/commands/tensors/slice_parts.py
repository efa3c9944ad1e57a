"""What `slice` takes along: a layer's bias, a vocabulary's other tables, experts and heads."""

from collections.abc import Hashable
from contextlib import suppress

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, tensor_at
from graftd_daemon.core.edits.history import newest_first
from graftd_daemon.core.edits.reshape import Resize, Selection, Slice, selections
from graftd_daemon.core.tensor import geometry
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import (
    anatomy,
    attention_heads,
    biases,
    gguf,
    norm_statistics,
    quantized,
    routers,
)
from graftd_daemon.models.hf import config, vocabulary
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


def _last_slices(call: Call, targets: list[Path]) -> dict[Path, Slice]:
    """For each of these tensors whose last unsaved change is a slice, that slice."""
    pending, found = set(targets), dict[Path, Slice]()
    for change in (c for edit in newest_first(call.history.state.unsaved) for c in edit.changes):
        reached = [path for path in change.touched() if path in pending]
        pending.difference_update(reached)
        if isinstance(change, Slice):
            found |= dict.fromkeys(reached, change)
    return found


def already_cut(call: Call, targets: list[Path], index: str) -> list[Path]:
    """The tensors whose last unsaved edit gave them this very slice, as they followed another."""
    found = []
    for path, change in _last_slices(call, targets).items():
        if shape := change.follows_from:
            with suppress(UsageError):  # the index does not suit the old shape
                found += [path] if Slice((), index).kept(shape) == change.kept(shape) else []
    return found


def _cut_axes(tensor: AnyTensor, kept: list[list[int]]) -> list[int]:
    return [axis for axis, own in enumerate(kept) if own != list(range(tensor.shape[axis]))]


def _has_token_rows(root: Node, path: Path) -> bool:
    is_gguf = gguf.setting(root, "general.architecture") is not None
    names = ("token_embd", "output") if is_gguf else ("lm_head",)
    return anatomy.is_token_table(path) or not set(path[-2:-1]).isdisjoint(names)


def _statistics(root: Node, path: Path, axes: list[int]) -> list[Path]:
    """The running statistics that go with these axes of a norm's weight."""
    if path[-1:] != ("weight",):
        return []
    beside = biases.alike_beside(root, path, tensor_at(root, path), axes)
    return [at for at in beside if at[-1] in norm_statistics.TORCH_NAMES]


def _companions(root: Node, path: Path, tensor: AnyTensor, change: Slice) -> list[Selection]:
    if not (kept := change.kept(tensor.shape)):
        return []
    bias, found = biases.bias_of(root, path, tensor), list[Selection]()
    axes = _cut_axes(tensor, kept)
    if bias and not bias.is_sure and {0, 1}.intersection(axes):
        progress.warn(biases.doubt(path, bias, len(tensor.shape)))
    if bias and bias.axis is not None and bias.axis in axes:
        found.append((bias.path, 0, kept[bias.axis]))
    found += [(at, 0, kept[0]) for at in _statistics(root, path, axes)]
    if 0 in axes and _has_token_rows(root, path):
        alike = vocabulary.companions(root, Resize((path,), len(kept[0]), "zeros"))
        found += [(at, each.axis, kept[0]) for each in alike for at in each.targets]
        if kept[0] != list(range(len(kept[0]))):
            progress.warn("tokens have new numbers, which the tokenizer and config do not follow")
    return found


def companions(call: Call, change: Slice) -> list[Slice]:
    """The slices of biases, of a norm's statistics, and of the other tables of tokens."""
    root = call.root
    tensors = {path: tensor_at(root, path) for path in change.targets}
    ties = {tensor.tie for tensor in tensors.values()}
    found = (each for path, own in tensors.items() for each in _companions(root, path, own, change))
    chosen = {tensor_at(root, each[0]).tie: each for each in found}
    rest = [each for tie, each in chosen.items() if tie not in ties]
    shown = *biases.BIASES.values(), *norm_statistics.TORCH_NAMES
    if names := [paths.spell(at) for at, _, _ in rest if at[-1] in shown]:
        progress.notice(f"{listed(names, 3)} {'follow' if names[1:] else 'follows'}")
    _warn_of_rest(call, change, ties | chosen.keys())
    return selections(root, rest)


def _warn_of_rest(call: Call, change: Slice, cut: set[Hashable]) -> None:
    """Name the tensors beside those that are cut which look as if they should be cut too."""
    alike: dict[Path, None] = {}
    for path in change.targets:
        tensor = tensor_at(call.root, path)
        axes = _cut_axes(tensor, change.kept(tensor.shape) or [])
        alike |= dict.fromkeys(biases.alike_beside(call.root, path, tensor, axes))
    left = [at for at in alike if tensor_at(call.root, at).tie not in cut]
    done = _last_slices(call, left) if left else {}
    left = [at for at in left if at not in done or done[at].index != change.index]
    if names := list(map(paths.spell, left)):
        progress.warn(f"left as it is, though it may have a part for each row: {listed(names, 3)}")


def notice_biases(before: Node, after: Node, change: Slice) -> None:
    """Name the biases and statistics that fitted their weight before a slice, and no longer do."""
    stale = []
    for path in change.targets:
        old, new = (biases.bias_of(root, path, tensor_at(root, path)) for root in (before, after))
        if old and new and old.axis is not None and new.axis is None:
            stale.append(new.path)
        kept = _statistics(after, path, [0])
        stale += [at for at in _statistics(before, path, [0]) if at not in kept]
    if names := list(map(paths.spell, stale)):
        rest = "are as they were; they follow" if stale[1:] else "is as it was; it follows"
        progress.notice(f"{listed(names, 3)} {rest} if you `slice` the layer")


def _kept(index: str, count: int, what: str, path: Path) -> list[int]:
    try:
        [kept] = geometry.positions(geometry.parse_index(index), (count,)) or [[]]
    except UsageError as error:
        raise UsageError(f"{paths.spell(path)} has {count} {what}: {error}") from None
    if not kept:
        raise UsageError(f"list the {what} to keep, as in {paths.spell(path)}[[0,2]]")
    return kept


def _head_size(root: Node, layer: attention_heads.Attention, heads: int | None) -> int:
    if heads is None:
        size = attention_heads.head_size(
            config.section_for(config.config_in(root) or {}, layer.path)[1]
        )
    else:
        size = layer.query_rows // heads if heads > 0 and not layer.query_rows % heads else None
    if not size or layer.key_rows % size:
        raise UsageError(
            f"say with --heads N how many heads the {layer.query_rows:,} rows of "
            f"{paths.spell((*layer.path, layer.names[0]))} make"
        )
    return size


def of_modules(
    root: Node, modules: list[Path], index: str, heads: int | None, follows: bool
) -> list[Change]:
    """The changes that keep some heads of attention layers, or some experts of mixtures."""
    orders, rows = dict[Path, list[int]](), list[Selection]()
    for path in modules:
        experts = (*path, routers.EXPERTS) if tree.find(root, (*path, routers.EXPERTS)) else path
        if count := routers.count_of(root, experts):
            orders[experts] = _kept(index, count, "experts", experts)
        elif layer := attention_heads.attention_at(root, path):
            size = _head_size(root, layer, heads)
            kept = _kept(index, layer.query_rows // size, "heads", path)
            rows += attention_heads.keeping(root, layer, kept, size)
        elif packed := quantized.groups_under(root, path):
            raise UsageError(
                f"{paths.spell(packed[0].path)} is quantized, so its rows cannot be cut; "
                f"`dequantize {paths.spell(path)}` first"
            )
        else:
            raise UsageError(
                f"{paths.spell(path)} is not a tensor, a layer with a weight, a mixture's experts, "
                "or an attention layer whose projections are named like q_proj or wq"
            )
    followers = routers.following(root, orders) if follows else []
    return [*routers.keeping(root, orders), *followers, *selections(root, rows)]
