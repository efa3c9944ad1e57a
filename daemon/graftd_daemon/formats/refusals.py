"""The reasons for which a save or an export is refused before it replaces anything."""

import os
import re

from graftd_daemon.formats import parts
from graftd_daemon.formats.api import Checkpoint, Format, Harm, Job
from graftd_daemon.storage.sources import stamp_at
from graftd_protocol.errors import ExistsError, SourceChangedError, UsageError
from graftd_protocol.units import listed

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs)/")


def harms_of(job: Job, target: Format) -> list[Harm]:
    harms = []
    if _HUB_CACHE.search(job.destination):
        text = (
            f"{job.destination} is in the Hugging Face cache, so writing there changes what "
            "every program loads for that revision"
        )
        harms.append(Harm(text, "Give a DEST outside the cache, such as ~/my-model/"))
    if job.is_in_place and not job.exporting and (broken := parts.breakage(job, target.name)):
        harms.append(Harm(*broken))
    return harms


def _check_own_files(checkpoint: Checkpoint, replaced: list[str], force: bool) -> None:
    own = [source.path for source in checkpoint.sources]
    strangers = [os.path.basename(path) for path in replaced if path not in own]
    if strangers and not force and not all(map(os.path.exists, own)):
        raise SourceChangedError(
            f"{checkpoint.path} changed on disk after it was opened, and now has "
            f"{listed(strangers)}; `reload` replays your edits on it, `save DEST` keeps both, "
            "and `save -f` replaces it"
        )
    for source in checkpoint.sources:
        source.check()
        if not force and stamp_at(source.path) not in (None, source.stamp):
            raise SourceChangedError(
                f"{source.path} changed on disk after it was opened; `reload` replays your edits "
                "on the new file, `save DEST` keeps both, and `save -f` replaces it"
            )


def _check_replacing(job: Job, replaced: list[str]) -> None:
    """Refuse to replace files that hold somebody's work."""
    destination, is_own, force = job.destination, job.is_in_place, job.force
    own_files = {source.path for source in job.source.sources}
    if is_own and not job.exporting:
        _check_own_files(job.source, replaced, force)
    elif is_own or not own_files.isdisjoint(replaced):
        raise UsageError(f"{destination} is this session's own file; `save` writes that")
    elif replaced and not force:
        names = listed([os.path.basename(path) for path in replaced])
        what = (
            f"{destination} already holds {names}"
            if os.path.isdir(destination)
            else f"{destination} already exists"
        )
        raise ExistsError.for_file(what)
    for path in () if force else replaced:
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise ExistsError.for_file(f"{path} is read-only")


def check(job: Job, replaced: list[str], harms: list[Harm]) -> None:
    """Raise if the write may not go ahead. One `-f` overrides every reason, so all are given."""
    reasons = [] if job.force else [f"{harm.text}. {harm.way_out}" for harm in harms]
    try:
        _check_replacing(job, replaced)
    except (ExistsError, SourceChangedError) as error:
        if not reasons:
            raise
        obstacle = error.obstacle if isinstance(error, ExistsError) else None
        reasons.append(obstacle or str(error))
    if reasons:
        raise harms[0].error(". Also, ".join(reasons) + ". Add -f to write anyway")
