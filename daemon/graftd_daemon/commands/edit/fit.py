"""Whether a checkpoint fits a model, and the renames and conversions that would make it."""

from collections.abc import Mapping
from typing import Annotated

from graftd_daemon.commands.framework import other_checkpoint, reference_model
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Flag, Here, Record, edit
from graftd_daemon.commands.framework.reference_model import Accept, Pairs, state_dict_at
from graftd_daemon.commands.framework.weights import Raw
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import rename
from graftd_daemon.core.edits.change import Move, tensor_at
from graftd_daemon.core.edits.convert import Convert, Recipe
from graftd_daemon.core.tree import keys, select
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.formats import registry as formats
from graftd_daemon.models import anatomy, quantized, state_dicts
from graftd_daemon.models.key_match import Key
from graftd_daemon.models.layouts import plan
from graftd_daemon.models.layouts.table import LayoutError, Table, key_of, spell, table_of
from graftd_daemon.models.quantized import guard
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


class Misfit(Record, kw_only=True):
    """`shape` is this checkpoint's and `expected` the reference's; each null where it has none."""

    key: str
    shape: list[int] | None
    expected: list[int] | None


class Proposal(Record, kw_only=True):
    old: str
    new: str
    sure: bool
    applied: bool
    reason: str


class Conversion(Record, kw_only=True):
    """A tensor that is cut from another, joined from several, or has its axes in another order."""

    old: list[str]
    new: str
    sure: bool
    applied: bool
    reason: str


class Fit(Edited, kw_only=True):
    """`ok` means that a strict load would succeed, after any changes that were applied."""

    ok: bool
    matched: int
    missing: list[Misfit]
    unexpected: list[Misfit]
    misshapen: list[Misfit]
    renames: list[Proposal]
    conversions: list[Conversion]


def _excused(table: Table, other: Table, other_root: Node) -> set[Key]:
    """Find the keys that may be absent: tied heads, which a Hugging Face folder leaves out."""
    if anatomy.CONFIG not in other_root.children:
        return set()
    shared = {weight.tensor.tie for key, weight in table.items() if key in other}
    return {key for key, own in table.items() if key not in other and own.tensor.tie in shared}


def _rename(call: Call, top: Path, new_keys: dict[Path, Key]) -> set[Path]:
    """Rename the tensors whose new key is in their own container, and return their old paths."""
    wanted: dict[Path, dict[Path, str]] = {}
    for path, key in new_keys.items():
        home, holder = tree.owner(call.root, path)
        inner, outer = home[len(top) :], top[len(home) :]
        if key[: len(inner)] == inner and not is_kind(holder, "list", "tuple", "module"):
            text = keys.separator_of(holder).join(outer + key[len(inner) :])
            wanted.setdefault(home, {})[path[len(home) :]] = text
    pairs = [
        pair
        for home, names in wanted.items()
        for pair in rename.routes_in(home, tree.get(call.root, home), names)
    ]
    if pairs:
        call.edit.apply(Move(tuple(pairs), values_only=True))
    return {old for old, _ in pairs}


def _stored_keys(groups: Mapping[Path, quantized.Group], path: Path, key: Key) -> dict[Path, Key]:
    """The new key of a tensor, or of each that a quantized weight is stored as."""
    if (group := groups.get(path)) is None:
        return {path: key}
    return {at: (*key[:-1], *key_of(".".join(at[len(path) - 1 :]))) for at in group.stored}


def _apply(call: Call, top: Path, table: Table, chosen: Table, raw: bool) -> Table:
    """Give the chosen weights their keys and layouts, and return all that this changed."""
    if not any(weight.is_rearranged for weight in chosen.values()):
        new_keys, firsts = dict[Path, Key](), dict[Key, Path]()
        groups = {} if raw else quantized.groups(call.root)
        for key, weight in chosen.items():
            [path] = weight.sources
            own = _stored_keys(groups, path, key)
            new_keys |= own
            firsts[key] = next(iter(own))
        done = _rename(call, top, new_keys)
        return {key: weight for key, weight in chosen.items() if firsts[key] in done}
    guard.require_plain(call.root, [top])
    sources = dict.fromkeys(path for weight in chosen.values() for path in weight.sources)
    # The other parts of a tensor that is cut up stay too, though the reference may not want them.
    chosen = {key: weight for key, weight in table.items() if weight.sources[0] in sources}
    recipes = (Recipe(top + key, own.shape, own.ingredients) for key, own in chosen.items())
    shapes = ((path, tensor_at(call.root, path).shape) for path in sources)
    call.edit.apply(Convert(tuple(recipes), tuple(shapes)))
    if left := [at for at, _ in tree.tensors(call.edit.root) if anatomy.optimizer_at(at)]:
        progress.warn(f"optimizer state keeps the old layout, as in {paths.spell(left[0])}")
    return chosen


def _decoded(root: Node, path: Path, node: Node, raw: bool) -> Table:
    """The table of a model, with each quantized weight as one tensor of its decoded shape."""
    if raw or not quantized.groups_under(root, path):
        return table_of(path, node)
    guard.warn_of_undecoded(root, [path])
    return table_of(path, tree.find(quantized.logical(root), path) or node)


def _notice_schemes(own: Node, reference: Node) -> None:
    here, there = (
        sorted({g.scheme for g in quantized.groups(r).values()}) for r in (own, reference)
    )
    if here or there:
        progress.notice("quantized weights go by their decoded shapes; --raw takes what is stored")
    if here != there:
        progress.warn(
            f"this checkpoint is {listed(here) or 'not quantized'} and the reference is "
            f"{listed(there) or 'not quantized'}, so their stored keys differ even if they fit"
        )


def _warn_of_nesting(call: Call, top: Path, node: Node) -> None:
    """Warn that keys which match when joined by dots will not load while they are nested."""
    nested = state_dicts.nested_dicts(node)
    is_usual = formats.named(call.session.checkpoint.format).nests_weights
    if nested and not (is_usual and state_dicts.has_only_tensors(node)):
        progress.warn(
            f"{paths.spell(top + nested[0])} is nested and the reference is flat, so torch will "
            f"not find these keys; `export {paths.spell(top)} DEST --flat` joins them"
        )


@edit(
    "fit",
    "Edit",
    "fit reference.safetensors",
    "fit fresh.pt::model state_dict --apply",
    "fit base/ --pairs names.csv --apply",
    edits_with="apply",
    follows=True,
)
def fit(
    call: Call,
    reference: Annotated[
        str, Arg("REFERENCE", "checkpoint", "FILE or FILE::PATH with the keys that the model has")
    ],
    path: Here = "/",
    apply: Annotated[bool, Flag("--apply", "make the changes that it is sure of")] = False,
    pairs: Pairs = None,
    accept: Accept = False,
    raw: Raw = False,
) -> Fit:
    """List the keys that are missing, unexpected or misshapen for a model, and propose changes.

    A rename is sure if it has no rival and keeps the layer numbers. It also converts Megatron's,
    Meta's, Flax's and Keras's layouts, and fuses or splits experts. It exits with 1 unless the
    checkpoint fits.
    """
    if accept and not apply:
        raise UsageError("--accept goes with --apply")
    other = other_checkpoint.resolve(call, reference)
    top, node = state_dict_at(*select.select_one(call.root, path), "this checkpoint's")
    model = state_dict_at(*select.only(other.matches, reference), "the reference's")
    own, theirs = _decoded(call.root, top, node, raw), _decoded(other.checkpoint.root, *model, raw)
    if not raw:
        _notice_schemes(call.root, other.checkpoint.root)
    for each, excused in (
        (own, _excused(own, theirs, other.checkpoint.root)),
        (theirs, _excused(theirs, own, call.root)),
    ):
        for key in excused:
            del each[key]
    wanted = {key: weight.shape for key, weight in theirs.items()}
    config = other.checkpoint.stored_config() or {}
    request = reference_model.request(call, top, wanted, config, pairs)
    try:
        table = plan.matched(plan.converted(own, request), request)
    except LayoutError as error:
        if pairs:
            raise
        progress.warn(f"nothing is proposed: {error}")
        table = own
    old_keys = {weight.sources[0]: key for key, weight in own.items()}
    proposed = {
        key: weight
        for key, weight in table.items()
        if key in wanted and (weight.is_rearranged or old_keys[weight.sources[0]] != key)
    }
    chosen = {key: weight for key, weight in proposed.items() if accept or weight.sure}
    done = _apply(call, top, table, chosen, raw) if apply else {}
    plan.warn_of_guesses(done, request)
    if not state_dicts.nested_dicts(model[1]):
        _warn_of_nesting(call, top, tree.find(call.edit.root, top) or node)
    gone = {source for weight in done.values() for source in weight.sources}
    now = {key: weight for key, weight in own.items() if weight.sources[0] not in gone} | done
    have = {key: list(weight.shape) for key, weight in now.items()}
    need = {key: list(shape) for key, shape in wanted.items()}
    misfits = [
        Misfit(key=spell(key), shape=have.get(key), expected=need.get(key))
        for key in need | have
        if have.get(key) != need.get(key)
    ]
    renames, conversions = [], []
    for key, weight in proposed.items():
        old, new = [spell(old_keys[source]) for source in weight.sources], spell(key)
        sure, reason, applied = weight.sure, weight.reason, key in done
        if weight.is_rearranged:
            conversions.append(
                Conversion(old=old, new=new, sure=sure, applied=applied, reason=reason)
            )
        else:
            renames.append(Proposal(old=old[0], new=new, sure=sure, applied=applied, reason=reason))
    return Fit(
        ok=not misfits,
        matched=len(need | have) - len(misfits),
        missing=[misfit for misfit in misfits if misfit.shape is None],
        unexpected=[misfit for misfit in misfits if misfit.expected is None],
        misshapen=[misfit for misfit in misfits if None not in (misfit.shape, misfit.expected)],
        renames=renames,
        conversions=conversions,
    )
