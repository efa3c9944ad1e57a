"""The command that averages checkpoints."""

from math import isfinite
from typing import Annotated

from graftd_daemon.commands.framework import other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Flag, edit
from graftd_daemon.commands.tensors.merge_source import Keyed, Scope, is_real, keyed
from graftd_daemon.compute.merges.linear import Linear
from graftd_daemon.compute.merges.merge import Merge
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tree import select
from graftd_daemon.models.quantized import guard
from graftd_daemon.sessions.journal.loans import Borrowing, Loan
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.units import listed

_MOST_CHECKPOINTS = 1000


def _counterparts(groups: list[list[str]], own: Keyed, theirs: Keyed, file: str) -> list[str]:
    """The other checkpoint's key for each tensor here, which may have several names."""
    found = [next((key for key in names if key in theirs), None) for names in groups]
    if absent := [names[0] for names, key in zip(groups, found, strict=True) if key is None]:
        raise NotFoundError(f"{file} lacks {listed(absent)}; `fit` compares the keys")
    present = [key for key in found if key is not None]  # a bare tensor's key is empty
    for key in present:
        mine, other = own[key][1], theirs[key][1]
        if mine.shape != other.shape or not is_real(other):
            raise UsageError(
                f"{paths.spell(own[key][0])} is {mine.dtype} {list(mine.shape)} here, "
                f"and {other.dtype} {list(other.shape)} in {file}"
            )
    for names in groups:
        if len({theirs[key][1].tie for key in names if key in theirs}) > 1:
            progress.warn(
                f"{listed(names)} are tied here and not in {file}, so only the first counts"
            )
    if extra := [key for key, (_, tensor) in theirs.items() if key not in own and is_real(tensor)]:
        progress.warn(f"only {file} has {listed(extra)}, which is left out")
    return present


class Mean(Edited, kw_only=True):
    """`weights` sum to 1, and the first is this checkpoint's. `kept` tensors are not floats."""

    averaged: int
    kept: int
    weights: list[float]


@edit("avg", "Tensors", "avg epoch8.pt epoch9.pt", "avg tuned.safetensors --weights 0.3,0.7")
def average(
    call: Call,
    files: Annotated[list[str], Arg("FILE", "checkpoint", "the others, as FILE or FILE::PATH")],
    weights: Annotated[
        list[float] | None, Flag("--weights", "one for this checkpoint and each FILE", "W,...")
    ] = None,
    path: Scope = "/",
) -> Mean:
    """Average this checkpoint's floating-point tensors with those of others.

    Sums are in float64, and weights are divided by their total. Integers, plain values and
    optimizer state stay as they are.
    """
    shares = weights or [1.0] * (len(files) + 1)
    if not 0 < len(files) < _MOST_CHECKPOINTS:
        raise UsageError(f"avg takes from 1 to {_MOST_CHECKPOINTS - 1} other checkpoints")
    if len(shares) != len(files) + 1:
        raise UsageError(f"--weights needs {len(files) + 1} numbers: this checkpoint's comes first")
    if not isfinite(sum(shares)) or not sum(shares):
        raise UsageError("the weights must be finite, and must not add up to zero")
    top, node = select.select_one(call.root, path)
    guard.require_plain(call.root, [top])
    own, ties = keyed(top, node), dict[object, list[str]]()
    for key, (at, tensor) in own.items():
        if is_real(tensor):
            ties.setdefault(require_dense(tensor, at).tie, []).append(key)
    groups, columns = list(ties.values()), []
    if not groups:
        raise UsageError(f"there is no floating-point tensor at or below {path}")
    for text in files:
        other = other_checkpoint.resolve(call, text)
        there, found = select.only(other.matches, text)
        if not there and (mirror := tree.find(found, top)):
            there, found = top, mirror
        guard.require_plain(other.checkpoint.root, [there], other.checkpoint.path)
        theirs, loan = keyed(there, found), Loan.of(other.checkpoint)
        chosen = [theirs[key] for key in _counterparts(groups, own, theirs, other.checkpoint.path)]
        columns.append([require_dense(loan.borrow(tensor, at), at) for at, tensor in chosen])
        call.edit.remark(Borrowing(loan))
    rows = zip(groups, zip(*columns, strict=True), strict=True)
    operands = tuple((own[key][0], tensors) for names, tensors in rows for key in names)
    call.edit.apply(Merge(operands, Linear(tuple(shares))))
    if len(own) < len(tree.tensors(node)):
        progress.warn("the state of optimizers, schedulers and callbacks is not averaged")
    normalised = [share / sum(shares) for share in shares]
    return Mean(averaged=len(groups), kept=len(own) - len(operands), weights=normalised)
