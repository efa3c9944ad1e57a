"""Another checkpoint, as a command's `FILE::PATH` names it."""

from typing import NamedTuple

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.core import progress
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Located
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import canonical
from graftd_daemon.sessions import cache
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError


class Other(NamedTuple):
    checkpoint: Checkpoint
    matches: list[Located]


def is_other(text: str) -> bool:
    return paths.split_file(text)[0] is not None


def on_disk(call: Call, file: str) -> Checkpoint:
    """Return the checkpoint at a canonical path, without unsaved edits. A call sees one version."""
    if file not in call.others:
        call.others[file] = call.hold(cache.checkpoint_at(file))
    return call.others[file]


def resolve(call: Call, text: str) -> Other:
    """Find what `FILE` or `FILE::PATH` names in the file on disk."""
    file, path = paths.split_file(text)
    file, path = (text, "/") if file is None else (paths.unescape(file), path)
    file = canonical(file) if file else call.session.path
    checkpoint = on_disk(call, file)
    if (mix := call.registry.mix_of(checkpoint)) and (warning := mix.warning()):
        progress.warn(f"in {file}, {warning}")
    if any(s.path == file and s.unsaved_count and not s.private for s in call.registry.sessions):
        progress.warn(f"{file} is read as it is on disk, without its unsaved edits")
    try:
        return Other(checkpoint, select.select_parts(checkpoint.root, path))
    except NotFoundError as error:
        raise NotFoundError(f"in {file}, {error}") from None
