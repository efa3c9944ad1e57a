"""Globs among the other checkpoints that a command takes."""

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.core import progress
from graftd_daemon.runs import listing, members
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError
from graftd_protocol.units import listed


def expanded(call: Call, texts: list[str], without: str = "") -> list[str]:
    """Replace each `GLOB` or `GLOB::PATH` with its checkpoints, in step order.

    The session's own checkpoint is left out of a glob, since it already counts once. So is the
    one at the canonical path `without`.
    """
    found = []
    for text in texts:
        file, path = paths.split_file(text)
        pattern, path = (text, "/") if file is None else (paths.unescape(file), path)
        if not listing.is_glob(pattern):
            found.append(text)
            continue
        run = members.in_step_order(members.listed([pattern]), call.context)
        others = [member for member in run if member.file not in (call.session.path, without)]
        if not others:
            raise NotFoundError(
                f"{pattern} matches only this checkpoint{without and ' and its base'}"
            )
        progress.notice(f"{pattern} adds {listed([member.name for member in others])}")
        found += [f"{'/'.join(map(paths.escape, m.file.split('/')))}::{path}" for m in others]
    return found
