"""Every weight's norm and change in each checkpoint of a run, from the cache or from a scan."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from graftd_daemon.compute.scans.drift import Drift, UnreadableVersionError, drifts
from graftd_daemon.compute.scans.numbers import kind_of, numeric
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.health.values import is_meant_to_be_infinite
from graftd_daemon.models import anatomy, quantized
from graftd_daemon.models.quantized.guard import warn_of_undecoded
from graftd_daemon.runs import disk_cache
from graftd_daemon.runs.members import Member
from graftd_protocol import paths
from graftd_protocol.errors import CancelledError, Error, NotFoundError
from graftd_protocol.paths import Path

# Checkpoints are scanned together, as far as their headers fit in memory and their files stay open.
_MOST_TOGETHER = 24
_MOST_TENSORS = 20_000
_MOST_FILES = 128
# Without these in front, a training checkpoint's keys are those of its exported weights.
_MODEL_HOMES = ("model", "state_dict", "model_state_dict", "model_state", "module", "net")


class Figure(NamedTuple):
    """One tensor in one checkpoint. `key` is the same in checkpoints of other formats."""

    path: str
    key: str
    size: int
    is_matrix: bool
    drift: Drift


class Figures(NamedTuple):
    tensors: list[Figure]
    warnings: list[str]


class _Weights(NamedTuple):
    by_key: dict[tuple[Path, tuple[int, ...]], tuple[Path, Tensor]]  # by key and shape
    warnings: list[str]


def _selected(root: Node, pattern: str | None) -> list[tuple[Path, AnyTensor]]:
    """The tensors that a pattern names, or without one all but the state of the training."""
    logical = quantized.logical(root)
    try:
        tops = select.outermost(select.select_parts(logical, pattern or "/"))
    except NotFoundError:
        return []
    found = [located for at, node in tops for located in tree.tensors(node, at)]
    if pattern:
        return found
    state = {at for at, node in anatomy.parts_of(logical) if anatomy.is_bookkeeping(at, node)}
    depths = {len(at) for at in state}
    return [
        (at, tensor)
        for at, tensor in found
        if not any(at[:depth] in state for depth in depths) and not anatomy.optimizer_at(at)
    ]


def _weights(root: Node, pattern: str | None) -> _Weights:
    found, task = _Weights({}, []), progress.Task()
    selected = _selected(root, pattern)
    with task.running():
        warn_of_undecoded(root, [at for at, _ in selected] if pattern else [()])
    found.warnings.extend(task.warnings)
    homes = [name for name in _MODEL_HOMES if is_kind(root.children.get(name), "dict", "module")]
    seen = set()
    for at, tensor in selected:
        values = numeric(tensor)
        if (
            values
            and values.count
            and kind_of(values.dtype) != "integer"
            and tensor.tie not in seen
        ):
            seen.add(tensor.tie)
            key = anatomy.unwrapped(at[1:] if at[:1] == tuple(homes[:1]) else at)
            if (key, values.shape) in found.by_key:
                key = ("", *at)
            found.by_key[key, values.shape] = at, values
    return found


def _scanned(window: list[_Weights], title: str, context: ReadContext) -> list[Figures]:
    """Scan checkpoints together. The first is there only for the second to be held against."""
    keys = list(dict.fromkeys(key for weights in window[1:] for key in weights.by_key))
    versions = [[w.by_key[key][1] if key in w.by_key else None for w in window] for key in keys]
    measured = dict(zip(keys, drifts(versions, title, context), strict=True))
    found = []
    for number, weights in enumerate(window[1:], 1):
        figures = []
        for (key, shape), (at, tensor) in weights.by_key.items():
            drift = measured[key, shape][number]
            if drift.inf and is_meant_to_be_infinite(at, tensor):
                drift = drift._replace(inf=0)
            spelled = paths.spell(at), paths.spell(key)
            figures.append(Figure(*spelled, tensor.count, len(shape) > 1, drift))
        found.append(Figures(figures, weights.warnings))
    return found


class _Reader:
    """Takes a run's checkpoints in order, and holds each against the last whole one before it."""

    def __init__(self, run: list[Member], pattern: str | None, context: ReadContext) -> None:
        self._pending = deque(member for member in run if not member.problem)
        self._last: Member | None = None
        self._pattern, self._context = pattern, context

    def _key(self, before: Member | None, member: Member) -> tuple[object, ...]:
        return "figures", before and before.version, member.version, self._pattern

    def _open(self, files: ExitStack) -> tuple[list[Member | None], list[_Weights]]:
        """Open the last checkpoint that was measured, and the next ones that need a scan."""
        members: list[Member | None] = []
        window: list[_Weights] = []
        tensors = sources = 0
        for member in [self._last, *self._pending]:
            is_full = len(window) > _MOST_TOGETHER or tensors > _MOST_TENSORS
            if member and window[1:]:
                if is_full or sources > _MOST_FILES:
                    break
                if disk_cache.has(self._key(members[-1], member)):
                    break
            weights = _Weights({}, [])
            if member:
                try:
                    checkpoint = files.enter_context(member.opened())
                    weights = _weights(checkpoint.root, self._pattern)
                except (Error, OSError) as error:
                    self._give_up(member, error)
                    return [], []
                tensors, sources = tensors + len(weights.by_key), sources + len(checkpoint.sources)
            members.append(member)
            window.append(weights)
        return members, window

    def _give_up(self, member: Member, error: Exception) -> None:
        if member is self._last and not isinstance(error, CancelledError):
            self._last = None  # its own figures stand, though it has gone since
        else:
            member.fail(error)
            self._pending.remove(member)

    def _scan(self) -> list[Figures]:
        """Measure the next checkpoints. If one cannot be read, drop it and return nothing."""
        with ExitStack() as files:
            members, window = self._open(files)
            if not window:
                return []
            try:
                found = _scanned(window, f"measuring from {self._pending[0].name}", self._context)
            except UnreadableVersionError as error:
                if culprit := members[error.args[0]]:
                    self._give_up(culprit, Error(error.args[1].partition(";")[0]))
                return []
        for member in filter(None, members):
            try:
                member.require_unchanged()
            except Error as error:
                self._give_up(member, error)
                return []
        for before, member, figures in zip(members, self._pending, found, strict=False):
            disk_cache.put(self._key(before, member), figures)
            # A trainer that keeps only its latest checkpoints makes each the first in turn.
            alone = [f._replace(drift=f.drift._replace(distance=None)) for f in figures.tensors]
            disk_cache.put(self._key(None, member), figures._replace(tensors=alone))
        return found

    def __iter__(self) -> Iterator[tuple[Member, Figures]]:
        while self._pending:
            progress.current().advance()
            known = disk_cache.get(self._key(self._last, self._pending[0]), Figures)
            for figures in [known] if known else self._scan():
                self._last = self._pending.popleft()
                yield self._last, figures


def measured(
    run: list[Member], pattern: str | None, context: ReadContext
) -> Iterator[tuple[Member, list[Figure]]]:
    """Yield the checkpoints that can be read, in order. The others get their `problem`."""
    try:
        for member, figures in _Reader(run, pattern, context):
            for text in figures.warnings:
                progress.warn(text)
            yield member, figures.tensors
    finally:
        disk_cache.trim()
