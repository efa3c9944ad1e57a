"""Globs among the other checkpoints that a command takes."""

import os
from itertools import chain

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.core import progress
from graftd_daemon.core.tree import select
from graftd_daemon.runs import listing, members
from graftd_protocol import paths, urls
from graftd_protocol.errors import NotFoundError
from graftd_protocol.units import listed


def _spelled(file: str, path: str) -> str:
    return f"{'/'.join(map(paths.escape, file.split('/')))}::{path}"


def _parts(text: str) -> tuple[str, str]:
    file, path = paths.split_file(text)
    return (text, "/") if file is None else (paths.unescape(file), path)


def _without_braces(text: str) -> list[str]:
    """Expand `step{1,2}.pt` as bash would have, unless a file has that very name."""
    file, path = _parts(text)
    names = [] if urls.is_url(file) or os.path.lexists(file) else select.expand_braces(file)
    return [_spelled(name, path) for name in names] if len(names) > 1 else [text]


def expanded(call: Call, texts: list[str], without: str = "") -> list[str]:
    """Replace each `GLOB` or `GLOB::PATH` with its checkpoints, in step order.

    The session's own checkpoint is left out of a glob, since it already counts once. So is the
    one at the canonical path `without`.
    """
    found = []
    for text in chain.from_iterable(map(_without_braces, texts)):
        pattern, path = _parts(text)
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
        found += [_spelled(member.file, path) for member in others]
    return found
