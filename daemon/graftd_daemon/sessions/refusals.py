"""The reasons for which a save or an export is refused before it replaces anything."""

import os
import re
from typing import NamedTuple

from graftd_daemon.formats import parts
from graftd_daemon.formats.api import Job
from graftd_daemon.sessions.registry import Registry
from graftd_daemon.sessions.session import Session
from graftd_daemon.storage.sources import stamp_at
from graftd_protocol.errors import Error, ExistsError, SourceChangedError, UnsavedError, UsageError
from graftd_protocol.units import counted, listed

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs)/")


class Harm(NamedTuple):
    """What a write would do beyond its destination. It is refused, or with `-f` warned of."""

    text: str
    way_out: str
    error: type[Error] = ExistsError


def harms_of(session: Session, job: Job, format: str) -> list[Harm]:
    is_own, harms = job.destination == session.path, []
    if _HUB_CACHE.search(job.destination):
        text = (
            f"{job.destination} is in the Hugging Face cache, so writing there changes what "
            "every program loads for that revision"
        )
        harms.append(Harm(text, "Give a DEST outside the cache, such as ~/my-model/"))
    if is_own and not job.exporting and (broken := parts.breakage(job, format)):
        harms.append(Harm(*broken))
    # A plain save in place leaves each version in its own files, where it can still be told.
    blends = not is_own or job.shard_bytes is not None or job.shard_format is not None
    if blends and session.mix and session.mix.witnessed and (mixed := session.mix_warning):
        way_out = "Wait for their writer, or `reload` if it has finished"
        harms.append(Harm(mixed, way_out, SourceChangedError))
    return harms


def _check_other_sessions(
    registry: Registry, session: Session, destination: str, replaced: list[str]
) -> None:
    registry.at(destination)
    stamps = set(map(stamp_at, replaced))
    for other in registry.sessions:
        if other is session or other.private or not other.unsaved_count:
            continue
        sources = other.checkpoint.sources
        if other.path == destination or any(
            s.stamp in stamps or s.path in replaced for s in sources
        ):
            raise UnsavedError(
                f"{other.path} has {counted(other.unsaved_count, 'unsaved edit')} in another "
                "session; `save` or `revert` them there first"
            )


def _check_own_files(session: Session, replaced: list[str], force: bool) -> None:
    own = [source.path for source in session.checkpoint.sources]
    strangers = [os.path.basename(path) for path in replaced if path not in own]
    if strangers and not force and not all(map(os.path.exists, own)):
        raise SourceChangedError(
            f"{session.path} changed on disk after it was opened, and now has {listed(strangers)}; "
            "`reload` replays your edits on it, `save DEST` keeps both, and `save -f` replaces it"
        )
    for source in session.checkpoint.sources:
        source.check()
        if not force and stamp_at(source.path) not in (None, source.stamp):
            raise SourceChangedError(
                f"{source.path} changed on disk after it was opened; `reload` replays your edits "
                "on the new file, `save DEST` keeps both, and `save -f` replaces it"
            )


def _check_replacing(
    registry: Registry, session: Session, job: Job, replaced: list[str], force: bool
) -> None:
    """Refuse to replace files that hold somebody's work."""
    destination, is_own = job.destination, job.destination == session.path
    _check_other_sessions(registry, session, destination, replaced)
    own_files = {source.path for source in session.checkpoint.sources}
    if is_own and not job.exporting:
        _check_own_files(session, replaced, force)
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


def check(
    registry: Registry,
    session: Session,
    job: Job,
    replaced: list[str],
    harms: list[Harm],
    force: bool,
) -> None:
    """Raise if the write may not go ahead. One `-f` overrides every reason, so all are given."""
    reasons = [] if force else [f"{harm.text}. {harm.way_out}" for harm in harms]
    try:
        _check_replacing(registry, session, job, replaced, force)
    except (ExistsError, SourceChangedError) as error:
        if not reasons:
            raise
        obstacle = error.obstacle if isinstance(error, ExistsError) else None
        reasons.append(obstacle or str(error))
    if reasons:
        raise harms[0].error(". Also, ".join(reasons) + ". Add -f to write anyway")
