"""The command that averages checkpoints."""

from math import isfinite
from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Edited, Flag, edit
from graftd_daemon.commands.framework.weights import stored
from graftd_daemon.commands.tensors import counterparts, merge_source
from graftd_daemon.commands.tensors.counterparts import Counterparts, Files, Scope
from graftd_daemon.commands.tensors.settings_match import compare_settings
from graftd_daemon.commands.tensors.tokenizer_match import has_token_rows, warn_of_tokens
from graftd_daemon.compute.merges.linear import Linear
from graftd_daemon.compute.merges.merge import Merge
from graftd_daemon.models.quantized import guard
from graftd_protocol.errors import UsageError


class Mean(Edited, kw_only=True):
    """`weights` sum to 1, and the first is this checkpoint's. `kept` tensors are not floats."""

    averaged: int
    kept: int
    weights: list[float]


@edit("avg", "Tensors", "avg epoch8.pt epoch9.pt", "avg tuned.safetensors --weights 0.3,0.7")
def average(
    call: Call,
    files: Files,
    weights: Annotated[
        list[float] | None, Flag("--weights", "one for this checkpoint and each FILE", "W,...")
    ] = None,
    path: merge_source.Scope = "/",
    force: Annotated[bool, Flag("-f --force", "average an adapter's factors apart")] = False,
) -> Mean:
    """Average this checkpoint's floating-point tensors with those of others.

    Sums are in float64, and weights are divided by their total. Integers, plain values and
    optimizer state stay as they are.
    """
    files = counterparts.expanded(call, files)
    shares = weights or [1.0] * (len(files) + 1)
    if len(shares) != len(files) + 1:
        raise UsageError(f"--weights needs {len(files) + 1} numbers: this checkpoint's comes first")
    if not isfinite(sum(shares)) or not sum(shares):
        raise UsageError("the weights must be finite, and must not add up to zero")
    guard.require_plain(call.root, [at for at, _ in stored(call.root, path)])
    pairing = Counterparts(call, Scope(call.root, path), force)
    columns = [pairing.take(text, is_strict=False) for text in files]
    if any(has_token_rows(at) for at, _ in pairing.own.values()):
        warn_of_tokens(call.session.checkpoint, call.root, pairing.sources)
    compare_settings(call, pairing.own, pairing.sources, "this one's is kept")
    rows = zip(pairing.groups, zip(*columns, strict=True), strict=True)
    operands = tuple((pairing.own[key][0], tensors) for names, tensors in rows for key in names)
    call.edit.apply(Merge(operands, Linear(tuple(shares))))
    normalised = [share / sum(shares) for share in shares]
    return Mean(averaged=len(pairing.groups), kept=pairing.kept, weights=normalised)
