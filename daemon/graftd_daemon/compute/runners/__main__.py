"""Carry out the trial in one file, and write the reply to another."""

import os
import sys

import msgspec

from graftd_daemon.compute.runners import engines, feeds, scores
from graftd_daemon.compute.runners.engines import Arrays
from graftd_daemon.compute.runners.messages import Fed, Reply, Trial
from graftd_protocol.errors import Error, UsageError, from_os_error
from graftd_protocol.paths import printable


def _carry_out(trial: Trial) -> Reply:
    labels = scores.read_labels(trial.scoring.labels) if trial.scoring.labels else []
    given: tuple[Arrays, Arrays] = {}, {}
    fed = []

    def supply(names: tuple[str | None, str | None], value: engines.Array, source: str) -> None:
        for arrays, name in zip(given, names, strict=True):
            arrays |= {name: value} if name else {}
        label = printable(str(names[0] or names[1]))
        fed.append(Fed(label, scores.dtype_of(value), list(value.shape), printable(source)))

    for feed in trial.feeds:
        if feed.lent is None:
            supply(feed.names, *feeds.value_for(feed, trial))
    lent = {feed.lent: feed for feed in trial.feeds if feed.lent}
    wanted = [[name for pair in trial.outputs if (name := pair[side])] for side in (0, 1)]
    theirs = engines.run(trial.sides[1], given[1], [*wanted[1], *lent])
    for name, feed in lent.items():
        supply(feed.names, theirs[name], f"as {trial.sides[1].title} computes it")
    ours = engines.run(trial.sides[0], given[0], wanted[0])
    both = labels, labels
    return Reply(fed, [scores.compare(p, ours, theirs, both, trial.scoring) for p in trial.outputs])


def main(request: str, answer: str) -> None:
    with open(request, "rb") as file:
        trial = msgspec.msgpack.decode(file.read(), type=Trial)
    try:
        try:
            reply = _carry_out(trial)
        except MemoryError:
            raise UsageError("the inputs do not fit in memory; give smaller ones") from None
        except OSError as error:
            raise from_os_error(error) from None
    except Error as error:
        reply = Reply([], [], str(error))
    with open(answer, "wb") as output:
        output.write(msgspec.msgpack.encode(reply))
    os._exit(0)  # TensorFlow takes a second to shut down


main(*sys.argv[1:])
