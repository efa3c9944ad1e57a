"""Keep a quantized weight's codes and scales together, and keep arithmetic away from both."""

from collections.abc import Callable, Collection, Iterable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.assign import RequireGrad, Substitute
from graftd_daemon.core.edits.change import Change, Copy, Move, Put, Remove, Restore, Retag
from graftd_daemon.core.edits.reorder import SortEntries, SortLayers
from graftd_daemon.core.edits.tie import Tie, Untie
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.quantized.dequantize import Dequantize
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.index import group_at, groups, groups_under, unknown_method
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_WIDE_FLOATS = ("float16", "bfloat16", "float32", "float64")
# Any other change computes from the stored numbers, which are not the weight's.
_REPLACING = Put | Substitute | Tie
_HARMLESS = (
    Move
    | Copy
    | Remove
    | Retag
    | Restore
    | Untie
    | SortEntries
    | SortLayers
    | RequireGrad
    | Dequantize
)

AWQ_RESCALES = (
    "AWQ scales up a weight's input channels, and scales down the norm or layer before it"
)


def _names(found: Iterable[Group]) -> str:
    return listed([f"{paths.spell(group.path)} ({group.scheme})" for group in found], 2)


def _under(root: Node, places: Iterable[Path]) -> list[Group]:
    if not groups(root):
        return []
    return list({g.path: g for at in places for g in groups_under(root, at)}.values())


def warn_of_undecoded(root: Node, places: Iterable[Path]) -> None:
    """Say which weights at these paths have no values that graftd can show or count."""
    if stuck := [group for group in _under(root, places) if group.problem]:
        others = f"; so it is with {_names(stuck[1:])}" if stuck[1:] else ""
        progress.warn(f"{stuck[0].refusal()}{others}. `--raw` takes what is stored")
    elif method := unknown_method(root):
        progress.warn(
            f"the config says that this model is quantized by {method}, which graftd cannot "
            "decode: figures are of what is stored, and may not be those of its weights"
        )


def warn_of_rescaling(roots: list[Node]) -> None:
    """Warn of arithmetic between models, if AWQ has moved scales between the tensors of some."""
    if any(group.scheme.startswith("awq") for root in roots for group in groups(root).values()):
        progress.warn(
            f"{AWQ_RESCALES}, so these models' weights are on different scales; "
            "use the unquantized ones"
        )


def notice_codes(root: Node, found: Iterable[tree.Located]) -> None:
    """Say which of these nodes, about to be shown as stored, are a weight's codes."""
    tensors = [(at, node.value) for at, node in found if isinstance(node.value, Tensor)]
    narrow = {at for at, tensor in tensors if tensor.dtype not in _WIDE_FLOATS}
    if narrow and (coded := [g for g in _under(root, narrow) if g.stored[0] in narrow]):
        progress.notice(f"these are the stored codes of {_names(coded)}; `stats` decodes them")


def require_plain(root: Node, places: Iterable[Path], owner: str = "") -> None:
    """Refuse arithmetic at these paths, if it would take codes or scales for values."""
    found, method = _under(root, places), unknown_method(root)
    where = f" in {owner}" if owner else ""
    if method or any(group.problem and not group.damaged for group in found):
        what = f"the model{where} is quantized by {method}" if method else _names(found) + where
        raise UsageError(f"{what}: graftd cannot decode that, so this would ruin the weights")
    if found:
        raise UsageError(
            f"this would work on the codes and scales of {_names(found)}{where}, and not on the "
            "values; run `dequantize` there first"
        )


def spared_from_cast(root: Node, found: Collection[Path]) -> set[Path]:
    """The tensors that a cast of many must leave whole: all that quantized weights store."""
    require_plain(root, ())  # refuses a scheme that graftd cannot decode
    kept = _under(root, found)
    if kept:
        progress.notice(f"quantized weights stay as they are, until `dequantize`: {_names(kept)}")
    return {path for group in kept for path in group.stored}


def warn_of_parts(root: Node, places: Collection[Path]) -> None:
    """Warn if taking these nodes elsewhere leaves some of a quantized weight behind."""
    taken = set(places)
    parted = [
        group
        for group in _under(root, places)
        if not all(any(path[:n] in taken for n in range(len(path) + 1)) for path in group.stored)
    ]
    if parted:
        progress.warn(
            f"this parts the codes of {_names(parted)} from their scales, and neither is a weight "
            "alone; take the whole directory, or `dequantize` first"
        )


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    """Move, copy or remove the rest of a weight whose codes a command took alone."""
    removed, moved, copied = list[Path](), list[tuple[Path, Path]](), list[tuple[Path, Path]]()
    stale, followed = list[Path](), []
    for group in _under(trail.before, _sources(trail)):
        home, (codes, *rest) = group.path[:-1], group.names
        left = [name for name in rest if trail.new_path((*home, name)) == (*home, name)]
        fates = trail.heirs((*home, codes))
        if any(heir.by for heir in fates):
            continue  # the codes were cut or rearranged, which `review` refuses
        heirs = [heir.path for heir in fates]
        if not left or heirs == [(*home, codes)]:
            continue
        stays = (*home, codes) in heirs
        if not heirs and tree.find(root, (*home, codes)) is not None:
            stale += [(*home, name) for name in left]  # other codes took their place
            continue
        if not heirs:
            removed += [(*home, name) for name in left]
        pairs = [
            ((*home, name), target)
            for *there, new in heirs
            for name in left
            if (target := (*there, _renamed(name, codes, new)))
            not in [heir.path for heir in trail.heirs((*home, name))]
        ]
        (copied if stays else moved).extend(pairs)
        if pairs or not heirs:
            followed.append(group)
    arriving = {target for _, target in moved + copied}
    if removed := removed + [path for path in stale if path not in arriving and arriving]:
        apply(Remove(tuple(removed)))
    if copied:
        apply(Copy(tuple(copied), overwrite=True))
    if moved:
        apply(Move(tuple(moved), overwrite=True))
    if removed or moved or copied:
        progress.notice(f"the scales of {_names(followed)} go with their codes")


def _renamed(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def _sources(trail: Trail) -> list[Path]:
    transfers = (change for change in trail.changes if isinstance(change, Move | Copy))
    return trail.touched + [source for change in transfers for source, _ in change.pairs]


def review(trail: Trail, root: Node, refuses: bool) -> None:
    """Refuse an edit that would ruin a quantized weight, and warn of one that parts it."""
    if not trail.applied or not (groups(trail.before) or unknown_method(trail.before)):
        return
    try:
        for before, change in trail.applied:
            if not isinstance(change, _HARMLESS | _REPLACING):
                require_plain(before, change.touched())
    except UsageError as error:
        if refuses:
            raise
        progress.warn(str(error))
    if any(isinstance(change, Dequantize) for change in trail.changes):
        return
    replaced = [p for c in trail.changes if isinstance(c, _REPLACING) for p in c.touched()]
    parted, mixed = [], []
    for group in _under(trail.before, _sources(trail)):
        values = {node.value for at in group.stored if (node := tree.find(trail.before, at))}
        for at in {heir.path for path in group.stored for heir in trail.heirs(path)} | {
            path for path in group.stored if tree.find(root, path)
        }:
            now = group_at(root, at)
            if now is None or (now.problem and not group.problem) or now.scheme != group.scheme:
                if (node := tree.find(root, at)) and node.value in values:
                    parted.append(group)
                    break
            elif 0 < len(values.intersection(now.tensor.parts)) < len(now.tensor.parts):
                mixed.append(group)
                break
    assigned = {group.path for group in _under(trail.before, replaced)}
    if refuses and (broken := [group for group in parted if group.path in assigned]):
        raise UsageError(
            f"the new values do not fit the rest of {_names(broken)}; run `dequantize` there first"
        )
    if parted:
        progress.warn(f"this parts the codes of {_names(parted)} from their scales")
    if mixed:
        progress.warn(
            f"this replaces stored codes or scales of {_names(mixed)}, and keeps the rest; "
            "`dequantize` first to edit the values"
        )
