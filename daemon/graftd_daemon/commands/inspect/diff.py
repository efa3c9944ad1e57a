"""What differs between two checkpoints, two subtrees, or a session and its file."""

import os
from collections.abc import Collection
from math import inf, isfinite
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, cast

from msgspec import Meta

from graftd_daemon.commands.framework import weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Here, Record, Result, query
from graftd_daemon.commands.framework.other_checkpoint import on_disk
from graftd_daemon.commands.framework.ranking import Top
from graftd_daemon.commands.framework.weights import Raw
from graftd_daemon.commands.inspect.diff_map import ChangeMap, MapCell, State, change_map
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor import elements
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.display import brief, tensor_summary
from graftd_daemon.core.tree.equality import is_identical, is_same_value
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Value
from graftd_daemon.formats import registry as formats
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import canonical
from graftd_daemon.models import anatomy, quantized
from graftd_daemon.models.quantized.guard import AWQ_RESCALES
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted

if TYPE_CHECKING:
    from graftd_daemon.compute.scans.pairs import Matched
    from graftd_daemon.compute.scans.tensor_diff import Distance

Tolerance = Annotated[float, Meta(ge=0)]
Aspect = Literal["shape", "dtype", "device", "values", "value", "attributes"]
Key = Literal["rel", "max", "cos", "size", "count", "nan", "name"]

_PREVIEW = 100


class Difference(Record, kw_only=True, omit_defaults=True):
    """`before` and `after` describe the two sides. `old` is a renamed tensor's earlier path.

    A changed tensor of one shape has `changed` of its `count` elements outside the tolerance.
    `maxAbs`, `relativeNorm` (|after - before| / |before|) and `cosine` are over the positions that
    are finite on both sides, and are left out where they are undefined. A tensor of one element
    also has `oldValue` and `newValue`.
    """

    path: str
    kind: Literal["added", "removed", "renamed", "changed"]
    tensor: bool
    old: str | None = None
    before: str | None = None
    after: str | None = None
    aspects: tuple[Aspect, ...] = ()
    count: int | None = None
    changed: int | None = None
    new_nan: int | None = None
    new_inf: int | None = None
    max_abs: float | None = None
    relative_norm: float | None = None
    cosine: float | None = None
    old_value: str | None = None
    new_value: str | None = None
    bytes: int | None = None


class FileDifference(Record, kw_only=True):
    """A file of a model folder that is not in its tree. `name` is relative to the folder."""

    name: str
    kind: Literal["added", "removed", "changed"]
    summary: str


class Differences(Result, kw_only=True):
    """From `before` to `after`, which is this session. `ok` means that nothing differs.

    `omitted` differences were cut by `top`. The `map` shows them all.
    """

    ok: bool
    before: str
    after: str
    differences: list[Difference]
    unchanged: int
    files: list[FileDifference]
    omitted: int
    map: ChangeMap | None


class _Base(NamedTuple):
    label: str
    path: Path
    node: Node
    format: str
    whole: Checkpoint | None = None  # set if it is all of another checkpoint


def _on_disk(call: Call, file: str) -> Checkpoint:
    path = canonical(file)
    session = call.registry.at(path)
    if session is not None and session is not call.session and session.unsaved_count:
        edits = counted(session.unsaved_count, "unsaved edit")
        progress.notice(f"{path} is compared as it is on disk, without its {edits}")
    try:
        return on_disk(call, path)
    except NotFoundError as error:
        name = os.path.basename(path)
        if name not in call.root.children:
            raise
        raise NotFoundError(f"{error}; for this checkpoint's {name}, write ::{name}") from None


def _has(root: Node, at: Path) -> bool:
    return tree.find(root, at) is not None or at in quantized.groups(root)


def _base(call: Call, other: str | None, path: str, at: Path, raw: bool) -> _Base:
    own = call.session.checkpoint
    if other is None:
        saved = call.history.saved.root
        found = weights.comparable(saved, path, raw)[1] if _has(saved, at) else Node(None)
        return _Base("the saved file", at, found, own.format)
    file, inside = paths.split_file(other)
    is_node = tree.find(call.root, paths.parse(other)) is not None
    if file is None and (os.path.isfile(other) or (os.path.isdir(other) and not is_node)):
        file, inside = other, "/"
    if not file:
        there, node = weights.comparable(call.root, inside, raw)
        return _Base(paths.spell(there), there, node, own.format)
    checkpoint = _on_disk(call, paths.unescape(file))
    is_mirrored = inside == "/" and _has(checkpoint.root, at)
    there, node = weights.comparable(checkpoint.root, path if is_mirrored else inside, raw)
    whole = None if there else checkpoint
    return _Base(_label(checkpoint.path, there), there, node, checkpoint.format, whole)


def _has_awq(node: Node) -> bool:
    return any(tensor.dtype.startswith("awq") for _, tensor in tree.tensors(node))


def _label(file: str, path: Path) -> str:
    return paths.printable(file) + (f"::{paths.spell(path)}" if path else "")


def _file_differences(before: Checkpoint, after: Checkpoint) -> list[FileDifference]:
    compare = formats.named(after.format).codec.compare_files
    return [
        FileDifference(name=paths.printable(name), kind=kind, summary=paths.printable(summary))
        for name, kind, summary in (compare(before, after) if compare else ())
    ]


def _describe(node: Node) -> str:
    value = node.value
    if isinstance(value, Tensor | Encoded):
        return paths.printable(tensor_summary(value)[1:-1])
    if isinstance(value, Container) and value.is_directory and node.children:
        return paths.printable(value.type_label())
    return paths.printable(brief(node, _PREVIEW))


def _figures(difference: Difference, distance: "Distance") -> None:
    def finite(number: float) -> float | None:
        return number if isfinite(number) else None

    difference.changed, difference.new_nan, difference.new_inf = distance[:3]
    difference.max_abs = finite(distance.largest)
    unscaled = inf if distance.norm else 0.0
    difference.relative_norm = finite(
        distance.norm / distance.old_norm if distance.old_norm else unscaled
    )
    if 0 < distance.old_norm < inf and 0 < distance.new_norm < inf:
        difference.cosine = max(-1.0, min(distance.cosine, 1.0))


def _changed(path: str, old: Node, new: Node, *aspects: Aspect) -> Difference:
    return Difference(
        path=path,
        kind="changed",
        tensor=isinstance(new.value, Tensor | Encoded),
        before=_describe(old),
        after=_describe(new),
        aspects=aspects,
        bytes=_bytes(new),
    )


def _bytes(node: Node) -> int | None:
    return node.value.nbytes if isinstance(node.value, Tensor | Encoded) else None


def _only_value(tensor: Tensor, context: ReadContext) -> str:
    """The one element of a tensor, with the digits that tell it from its neighbours."""
    import numpy as np

    value = elements.to_array(tensor, context).ravel()
    if tensor.dtype == "complex32":
        value = value.view(np.float16).astype(np.float32).view(np.complex64)
    is_native = value.dtype.type.__module__ == "numpy"
    return str((value if is_native else value.astype(np.float32))[0])


def _lone(path: Path, leaf: Node, is_new: bool) -> Difference:
    """The difference that a leaf makes by being on one side only."""
    return Difference(
        path=paths.spell(path),
        kind="added" if is_new else "removed",
        tensor=isinstance(leaf.value, Tensor | Encoded),
        before=None if is_new else _describe(leaf),
        after=_describe(leaf) if is_new else None,
        bytes=_bytes(leaf),
    )


def _rank(difference: Difference, key: Key) -> tuple[bool, bool, float]:
    """What a difference is ranked by. A new NaN or Inf is the largest change there is."""
    alarms = (difference.new_nan or 0) + (difference.new_inf or 0)
    if key in ("size", "count", "nan"):
        figures = {"size": difference.bytes, "count": difference.changed, "nan": alarms}
        return False, difference.tensor, figures[key] or 0
    if difference.count is None:
        return False, difference.tensor, -inf
    if key == "cos":  # undefined if a side is all zeros
        return alarms > 0, True, -(difference.cosine or 0.0)
    figure = difference.relative_norm if key == "rel" else difference.max_abs
    return alarms > 0, True, inf if figure is None else figure


def _map(found: list[Difference], paired: list[str]) -> ChangeMap:
    cells = {path: MapCell(path=path, state="same", relative_norm=0.0) for path in paired}
    # A name that was both removed and given to another tensor shows what it holds now.
    for each in sorted(found, key=lambda difference: difference.kind != "removed"):
        state: State = each.kind
        if each.new_nan or each.new_inf:
            state = "nan"
        elif state == "changed" and each.relative_norm is None:
            state = "unmeasured"
        if each.tensor:
            cells[each.path] = MapCell(
                path=each.path, state=state, relative_norm=each.relative_norm
            )
    return change_map(cells.values())


def _without(node: Node, entries: Collection[str]) -> Node:
    kept = {n: c for n, c in node.children.items() if n not in entries or not c.slot.hidden}
    return Node(node.value, kept, node.rank, node.slot)


def _key_type(node: Node) -> str:
    key = node.slot.key and node.slot.key.value
    return key.type_label() if key else "str"


def _is_other_class(old: Value | None, new: Value | None, is_strict: bool) -> bool:
    """Whether a container's class changed.

    Unless `is_strict`, a dict counts as an OrderedDict, and a module as its state dict.
    """
    if not isinstance(old, Container) or new is None or old.type_label() == new.type_label():
        return False
    kinds = {old.kind, new.kind if isinstance(new, Container) else ""}
    return is_strict or not kinds <= {"dict", "module"} or kinds == {"module"}


def _tensor_changes(
    at: Path,
    matched: "Matched",
    atol: float,
    rtol: float,
    tags: bool,
    is_alike: bool,
    context: ReadContext,
) -> list[Difference]:
    from graftd_daemon.compute.scans import tensor_diff
    from graftd_daemon.compute.scans.numbers import numeric

    pairs = [
        (path, cast("AnyTensor", old.value), cast("AnyTensor", new.value))
        for _, old, path, new in matched.differing + matched.identical
    ]
    unequal = range(len(matched.differing))
    measurable: dict[int, tuple[Tensor, Tensor]] = {}
    for number in unequal:
        before, after = (numeric(tensor, exact=True) for tensor in pairs[number][1:])
        if before and after and before.shape == after.shape:
            measurable[number] = before, after
    measured = tensor_diff.distances(list(measurable.values()), atol, rtol, context)
    distances, found = dict(zip(measurable, measured, strict=True)), []
    for number, (path, old, new) in enumerate(pairs):
        is_moved = tags and old.device != new.device
        is_relabelled = is_alike and not is_identical(old.traits.attributes, new.traits.attributes)
        if number not in unequal and not is_moved and not is_relabelled:
            continue
        distance = distances.get(number)
        is_opaque = number in unequal and old.shape == new.shape and not distance
        # A quantized weight may also store what its values do not show, such as an input's scale.
        is_scheme = isinstance(old, Encoded) and old.encoding == old.dtype == new.dtype
        is_relabelled |= bool(is_scheme and distance and not distance.largest + distance.changed)
        aspects: dict[Aspect, bool] = {
            "shape": old.shape != new.shape,
            "dtype": old.dtype != new.dtype,
            "device": is_moved,
            "values": is_opaque or bool(distance and distance.changed),
            "attributes": is_relabelled,
        }
        if any(aspects.values()):
            named = (aspect for aspect, differs in aspects.items() if differs)
            found.append(change := _changed(paths.spell(at + path), Node(old), Node(new), *named))
            if is_moved:
                change.before = f"{change.before} on {paths.printable(old.device)}"
                change.after = f"{change.after} on {paths.printable(new.device)}"
            if distance:
                change.count = measurable[number][0].count
                _figures(change, distance)
                if change.count == 1 and aspects["values"]:
                    change.old_value, change.new_value = (
                        _only_value(side, context) for side in measurable[number]
                    )
    return found


@query(
    "diff",
    "Inspect",
    "diff",
    "diff base.safetensors --atol 1e-6",
    "diff last.pt::state_dict model",
    "diff ::ema model",
    "diff base/ --sort rel --top 10",
    "diff base/ --map",
)
def diff(
    call: Call,
    other: Annotated[
        str | None,
        Arg("OTHER", "checkpoint", "FILE, FILE::PATH, or ::PATH here; the saved file by default"),
    ] = None,
    path: Here = "/",
    atol: Annotated[Tolerance, Flag("--atol", "the absolute tolerance", "X")] = 0.0,
    rtol: Annotated[
        Tolerance, Flag("--rtol", "the tolerance relative to OTHER's value", "X")
    ] = 0.0,
    all: Annotated[bool, Flag("-a --all", "list every layer, instead of folding repeats")] = False,
    raw: Raw = False,
    sort: Annotated[Key | None, Flag("--sort", "put the largest change first", "KEY")] = None,
    top: Top = None,
    map: Annotated[
        bool, Flag("--map", "draw layers by kinds of tensor, shaded by relative change")
    ] = False,
) -> Differences:
    """Show what changed from another checkpoint to this one, or else the unsaved changes.

    Renames are found by content. NaNs in the same place are equal. Of two model folders, the other
    files are compared too, such as the tokenizer. It exits with 1 if anything differs. --top alone
    ranks by rel, the norm of the change over that of the old tensor.
    """
    from graftd_daemon.compute.scans.pairs import match_tensors, side_of, take_pairs

    call.context.verify_checksums = False  # to see what damage did, one compares with a backup
    at, node = weights.comparable(call.root, path, raw)
    base = _base(call, other, path, at, raw)
    if other and _has_awq(node) != _has_awq(base.node):
        progress.notice(f"{AWQ_RESCALES}, so these figures can overstate what quantizing cost")
    is_alike = base.format == call.session.checkpoint.format and bool(at) == bool(base.path)
    # Between two folders, training state is compared as files, unless its entry is named.
    skipped = anatomy.TRAINING_FILES if other is not None and not at else {}
    old, new = (side_of(_without(top, skipped), is_alike) for top in (base.node, node))
    for side, opposite in ((old, new), (new, old)):  # a directory that was emptied, or filled
        for shared in side.leaves.keys() & opposite.inner.keys():
            if opposite.inner[shared].children and isinstance(side.leaves[shared].value, Container):
                side.inner[shared] = side.leaves.pop(shared)
    pairs = take_pairs(old.leaves, new.leaves, lambda path, _: path)
    pairs += take_pairs(old.leaves, new.leaves, lambda path, _: ".".join(path))
    pairs += take_pairs(old.inner, new.inner, lambda path, _: path)
    tensors, found = [], []
    for pair in pairs:
        former, before, relative, after = pair
        was, now = before.value, after.value
        if is_alike and former == relative != () and _key_type(before) != _key_type(after):
            found.append(change := _changed(paths.spell(at + relative), before, after, "value"))
            change.before, change.after = (f"a key of type {_key_type(n)}" for n in (before, after))
        if isinstance(was, Tensor | Encoded) and isinstance(now, Tensor | Encoded):
            tensors.append(pair)
        elif not is_same_value(before, after, atol, rtol) or (
            is_alike and _is_other_class(was, now, other is None)
        ):
            found.append(_changed(paths.spell(at + relative), before, after, "value"))
    arrivals = new.leaves | {pair[2]: pair[3] for pair in tensors}
    matched = match_tensors(old.leaves, new.leaves, tensors, call.context)
    changes = _tensor_changes(at, matched, atol, rtol, other is None, is_alike, call.context)
    found += changes
    for source, target in matched.renames:
        was_at = paths.spell(base.path + source)
        moved = Difference(path=paths.spell(at + target), kind="renamed", tensor=True, old=was_at)
        moved.bytes = _bytes(arrivals[target])
        found.append(moved)
    found += [_lone(base.path + each, leaf, is_new=False) for each, leaf in old.leaves.items()]
    found += [_lone(at + each, leaf, is_new=True) for each, leaf in new.leaves.items()]
    if other is None and not found and not at and call.history.state.unsaved:
        progress.notice(
            "the unsaved edits leave names and values as they were; `status` lists them"
        )
    found.sort(key=lambda difference: tree.natural(difference.path))
    if (key := sort or ("rel" if top else "name")) != "name":
        found.sort(key=lambda difference: _rank(difference, key), reverse=True)
    paired = matched.identical + matched.differing
    files = (
        _file_differences(base.whole, call.session.checkpoint) if base.whole and is_alike else []
    )
    return Differences(
        ok=not found and not files,
        before=base.label,
        after=_label(call.session.path, at),
        differences=found[:top],
        unchanged=len(paired) - len(changes),
        files=files,
        omitted=len(found) - len(found[:top]),
        map=_map(found, [paths.spell(at + pair[2]) for pair in paired]) if map else None,
    )
