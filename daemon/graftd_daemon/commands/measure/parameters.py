"""`parameters`: how many numbers a model has."""

from typing import Annotated

from graftd_daemon.commands.framework import weights
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag, Here, Result, query
from graftd_daemon.commands.framework.weights import Raw
from graftd_daemon.core import patterns, progress
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


def _matching(regex: str, places: list[Path]) -> list[bool]:
    """Whether a regular expression occurs in each path, or in its dotted key."""
    spellings = [text for at in places for text in ("/" + "/".join(at), ".".join(at))]
    try:
        hits = patterns.search(regex, spellings)
    except patterns.PatternError as error:
        raise UsageError(f"{regex!r} is not a regular expression that can run: {error}") from None
    return [path or key for path, key in zip(hits[::2], hits[1::2], strict=True)]


class Parameters(Result, kw_only=True):
    parameters: int
    tensors: int


@query("parameters", "Measure", "parameters model --exclude 'running_|num_batches'")
def count_parameters(
    call: Call,
    path: Here = "/",
    exclude: Annotated[
        str | None,
        Flag("--exclude", "skip tensors whose path or dotted key matches", "REGEX", "raw"),
    ] = None,
    unique: Annotated[bool, Flag("--unique", "count tied tensors once")] = False,
    raw: Raw = False,
) -> Parameters:
    """Count the elements of every tensor below, buffers included."""
    if (part := call.session.checkpoint.rank_part()) and part.is_partial:
        progress.warn("this counts only what one rank holds")
    found = weights.tensors(call.root, path, raw)
    if exclude:
        excluded = _matching(exclude, [at for at, _ in found])
        found = [match for match, skip in zip(found, excluded, strict=True) if not skip]
    tensors = [tensor for _, tensor in found]
    tensors = list({tensor.tie: tensor for tensor in tensors}.values()) if unique else tensors
    return Parameters(parameters=sum(tensor.count for tensor in tensors), tensors=len(tensors))
