"""Names that a file gives to more than one value. A tree shows the last, and a save keeps that."""

from collections import Counter
from collections.abc import Iterable

from graftd_daemon.core import progress
from graftd_daemon.formats.api import Job
from graftd_protocol.units import listed

_ENDING = "more than once; only the last value is read, and a save drops the others"


def among(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def problems(repeated: list[str]) -> tuple[str, ...]:
    return (
        (f"the file names {listed(list(dict.fromkeys(repeated)))} {_ENDING}",) if repeated else ()
    )


def warn_of_loss(job: Job) -> None:
    """Warn that a save drops the repeated names' other values, perhaps from the only copy."""
    for problem in job.source.problems:
        if problem.endswith(_ENDING):
            progress.warn(problem)
