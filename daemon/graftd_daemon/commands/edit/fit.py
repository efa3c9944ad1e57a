"""Whether a checkpoint's keys fit a model's, and the renames that would make them."""

from typing import Annotated

from graftd_daemon.commands.framework import other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Flag, Here, Record, edit
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits import rename
from graftd_daemon.core.edits.change import Move
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree import keys, select
from graftd_daemon.core.tree.node import Located, Node, is_kind
from graftd_daemon.formats import registry as formats
from graftd_daemon.models import anatomy, state_dicts
from graftd_daemon.models.key_match import Key, pair_up
from graftd_protocol import paths
from graftd_protocol.paths import Path

Table = dict[Key, tuple[Path, AnyTensor]]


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


class Fit(Edited, kw_only=True):
    """`ok` means that a strict load would succeed, after any renames that were applied."""

    ok: bool
    matched: int
    missing: list[Misfit]
    unexpected: list[Misfit]
    misshapen: list[Misfit]
    renames: list[Proposal]


def state_dict_at(path: Path, node: Node, whose: str) -> Located:
    """Find the one model in a training checkpoint. Any other node is returned as it is."""
    homes = anatomy.without_shadows(list(anatomy.models_in(node)))
    homes = [home for home in homes if home] if len(homes) == 2 and () in homes else homes
    if len(homes) != 1 or not homes[0] or len(anatomy.weights_of((), node)) > 3:
        return path, node
    progress.notice(f"{whose} weights are taken from {paths.spell(path + homes[0])}")
    return path + homes[0], tree.get(node, homes[0])


def _table(path: Path, node: Node) -> Table:
    found: Table = {}
    for at, tensor in tree.tensors(node):
        transient = keys.transient_buffers(tree.get(node, at[:-1]))
        if not at or at[-1] not in transient:
            found[tuple(".".join(at).split("."))] = path + at, tensor
    return found


def _excused(table: Table, other: Table, other_root: Node) -> set[Key]:
    """Find the keys that may be absent: tied heads, which a Hugging Face folder leaves out."""
    if anatomy.CONFIG not in other_root.children:
        return set()
    shared = {tensor.tie for key, (_, tensor) in table.items() if key in other}
    return {key for key, (_, tensor) in table.items() if key not in other and tensor.tie in shared}


def _apply(call: Call, top: Path, new_keys: dict[Path, Key]) -> set[Path]:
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
    edits_with="apply",
    follows=True,
)
def fit(
    call: Call,
    reference: Annotated[
        str, Arg("REFERENCE", "checkpoint", "FILE or FILE::PATH with the keys that the model has")
    ],
    path: Here = "/",
    apply: Annotated[bool, Flag("--apply", "make the renames that it is sure of")] = False,
) -> Fit:
    """List the keys that are missing, unexpected or misshapen for a model, and propose renames.

    A rename is sure if it has no rival and keeps the layer numbers. It exits with 1 unless the
    checkpoint fits.
    """
    other = other_checkpoint.resolve(call, reference)
    top, node = state_dict_at(*select.select_one(call.root, path), "this checkpoint's")
    own = _table(top, node)
    model = state_dict_at(*select.only(other.matches, reference), "the reference's")
    wanted = _table(*model)
    if not state_dicts.nested_dicts(model[1]):
        _warn_of_nesting(call, top, node)
    for table, excused in (
        (own, _excused(own, wanted, other.checkpoint.root)),
        (wanted, _excused(wanted, own, call.root)),
    ):
        for key in excused:
            del table[key]
    pairings = pair_up(
        {key: tensor.shape for key, (_, tensor) in own.items() if key not in wanted},
        {key: tensor.shape for key, (_, tensor) in wanted.items() if key not in own},
    )
    sure = {own[pairing.old][0]: pairing.new for pairing in pairings if pairing.sure}
    done = _apply(call, top, sure) if apply else set()
    renames = [
        Proposal(
            old=paths.printable(".".join(old)),
            new=paths.printable(".".join(new)),
            sure=is_sure,
            applied=own[old][0] in done,
            reason=reason,
        )
        for old, new, is_sure, reason in pairings
    ]
    have = {sure[at] if at in done else key: list(t.shape) for key, (at, t) in own.items()}
    need = {key: list(tensor.shape) for key, (_, tensor) in wanted.items()}
    misfits = [
        Misfit(key=paths.printable(".".join(key)), shape=have.get(key), expected=need.get(key))
        for key in need | have
        if have.get(key) != need.get(key)
    ]
    return Fit(
        ok=not misfits,
        matched=len(need | have) - len(misfits),
        missing=[misfit for misfit in misfits if misfit.shape is None],
        unexpected=[misfit for misfit in misfits if misfit.expected is None],
        misshapen=[misfit for misfit in misfits if None not in (misfit.shape, misfit.expected)],
        renames=renames,
    )
