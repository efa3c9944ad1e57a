"""An optimizer's slots follow their parameters, so that training resumes where it stopped."""

from collections import Counter
from collections.abc import Callable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.trail import Heir, Trail
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.models import anatomy
from graftd_daemon.models.torch import link_record, optimizer_links, schedulers
from graftd_daemon.models.torch.folder_follower import FolderFollower
from graftd_daemon.models.torch.optimizer_follower import AmbiguousError, Claim, Follower
from graftd_daemon.models.torch.optimizer_layout import Reseat, Seat
from graftd_daemon.models.torch.slot_matching import Binding, shapes_of
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

Apply = Callable[[Change], Node]


def _report(
    binding: Binding, claims: list[Claim], seats: list[Seat], emptied: set[int]
) -> list[str]:
    pairs = list(zip(claims, seats, strict=True))
    kept = list(dict.fromkeys(claim.slot for claim in claims if claim.slot))
    counts = {
        "removed": len(binding.slots) - len(kept),
        "added": len(claims) - len(kept),
        "reshaped": sum(bool(seat.moments) for seat in seats),
        "reset": sum(bool(c.slot and c.slot.state and not seat.sources) for c, seat in pairs),
        "renamed": sum(bool(c.slot and c.slot.name != seat.name) for c, seat in pairs),
    }
    lines = [f"{counted(count, 'slot')} {what}" for what, count in counts.items() if count]
    survivors = set(kept)
    if kept != [slot for slot in binding.slots if slot in survivors] or any(
        claim.slot and claim.slot.group != seat.group for claim, seat in pairs
    ):
        lines.append("slots reordered")
    return lines + [f"group {number} dropped, as it is empty" for number in sorted(emptied)]


def _changes_layout(trail: Trail, root: Node) -> bool:
    """Whether any model lost a tensor, gained one, or had one reshaped."""

    def shapes(top: Node) -> list[object]:
        return [
            tensor.shape for model in anatomy.models_in(top).values() for tensor in model.values()
        ]

    return bool(shapes(root)) and shapes(root) != shapes(trail.before)


def _notice_objects(trail: Trail, root: Node) -> None:
    """Warn of each optimizer that was pickled as an object, since it cannot follow an edit."""
    for at, node in anatomy.parts_of(root):
        is_object = is_kind(node, "object") and anatomy.is_optimizer(node)
        if is_object and _changes_layout(trail, root):
            progress.warn(
                f"{paths.spell(at)} is a pickled object, and is left as it is, so it no longer "
                "fits the model; only an optimizer's `state_dict()` follows"
            )


def _notice_copied_groups(binding: Binding, claims: list[Claim], label: str) -> None:
    """Warn where each layer may have its own group, and so a copied layer would have a new one."""
    uses = Counter(claim.slot for claim in claims)
    groups = {slot.group for slot in binding.slots}
    copied = groups - {slot.group for slot in binding.slots if uses[slot] < 2}
    if copied and copied != groups:
        progress.warn(
            f"the copies join their sources in group {listed(list(map(str, sorted(copied))))} of "
            f"{label}; a script that makes a group for each layer will not load it"
        )


def _why_ambiguous(binding: Binding, rivals: list[Path]) -> str:
    names = listed([paths.spell(path) for path in rivals], 3)
    if binding.basis != "layers" and any(rivals[0] in bundle for bundle in binding.bundles):
        return f"one parameter is stored as several tensors, which the edit parts: {names}"
    unknown = f", {binding.reason}," if binding.reason else ","
    return (
        f"it stores no names{unknown} and by order and shape the link is ambiguous between "
        f"{names}. `undo`, and `link` can settle it"
    )


def _place_of(binding: Binding, trail: Trail, root: Node) -> Path | None:
    """Where the optimizer is now, unless the command has removed it or edited its slots."""
    at = trail.new_path(binding.optimizer)
    node = None if at is None else tree.find(root, at)
    if node is None or not anatomy.is_optimizer(node):
        return None
    return at if optimizer_links.slots_of(node) == binding.slots else None


def _follow(kind: type[Follower], binding: Binding, trail: Trail, root: Node, apply: Apply) -> Node:
    if (at := _place_of(binding, trail, root)) is None:
        return root
    label = paths.spell(at)
    if len({type(slot.key) for slot in binding.slots}) > 1:
        binding = binding._replace(choices=[], reason="its `params` mix numbers and names")
    if not binding.choices:
        if _changes_layout(trail, root) or kind is FolderFollower:
            unknown = f" ({binding.reason})" if binding.reason else ""
            progress.warn(
                f"{label} is left as it is: its slots match no model in this checkpoint{unknown}"
            )
        return root
    follower = kind(binding, trail, root)
    if not follower.homes:
        return root
    for sort in follower.sorts():
        root = apply(sort)
    follower.look_at(root)
    try:
        claims = follower.claims()
    except AmbiguousError as error:
        why = _why_ambiguous(binding, error.args[0])
        progress.warn(f"{label} is left as it is, and may no longer load: {why}")
        return root
    seats, groups = follower.seats(claims), len(tree.get(root, (*at, "param_groups")).children)
    # The Trainer makes its two groups even if one is empty.
    keeps_groups = groups == 2 and anatomy.TRAINER_STATE in root.children
    used = {seat.group for seat in seats}
    emptied = set() if keeps_groups else {slot.group for slot in binding.slots} - used
    if report := _report(binding, claims, seats, emptied):
        root = apply(Reseat(at, tuple(seats), keeps_groups))
        progress.notice(f"{label} follows: {', '.join(report)}{follower.assumption(claims)}")
        _notice_copied_groups(binding, claims, label)
        for change in schedulers.without_groups(trail.before, root, groups, emptied):
            root = apply(change)
    if link := link_record.renewed(binding, at, [claim.heir.path for claim in claims], root):
        root = apply(link)
    return root


def follow(trail: Trail, root: Node, apply: Apply) -> None:
    _notice_objects(trail, root)
    for binding in optimizer_links.bindings(trail.before):
        root = _follow(Follower, binding, trail, root, apply)


def follow_in_folder(trail: Trail, root: Node, apply: Apply) -> None:
    """The same for a folder's optimizer files. It runs once the config describes the new model."""
    if not any(entry in root.children for entry in anatomy.FOLDER_OPTIMIZERS):
        return
    old, new = (anatomy.weights_of((), top) for top in (trail.before, root))
    ties = [len({tensor.tie for tensor in side.values()}) for side in (old, new)]
    is_rearranged = any(trail.heirs(path) != [Heir(path)] for path in old)
    if is_rearranged or shapes_of(old) != shapes_of(new) or ties[0] != ties[1]:
        for binding in optimizer_links.folder_bindings(trail.before):
            root = _follow(FolderFollower, binding, trail, root, apply)
