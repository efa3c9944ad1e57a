"""Tell when a checkpoint's files are of two versions, as while a trainer rewrites them in turn."""

import contextlib
import os
import sys
from typing import NamedTuple

from graftd_daemon.formats import registry as formats
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import whole_of
from graftd_daemon.models.anatomy import CONFIG, TRAINING_NAMES
from graftd_daemon.models.hf import settings
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import urls
from graftd_protocol.errors import Error
from graftd_protocol.units import listed

_MARK = "user.graftd.saved"
# A copy or a download also makes shards after the index, but without a pause longer than this.
_PAUSE_SECONDS = 60
_SLOW_BYTES_PER_SECOND = 20e6


def earlier_sources(checkpoint: Checkpoint) -> tuple[SourceFile, ...]:
    """The sources that journals of version 0.1.0 list: of a folder's settings, only the config."""
    later = {name for entry, name in settings.FILES.items() if entry != CONFIG}
    if checkpoint.format == formats.HF.name:
        later |= TRAINING_NAMES
    return tuple(file for file in checkpoint.sources if file.name not in later)


def mark_partial_save(old: Checkpoint, new: Checkpoint) -> None:
    """Record on the files that graftd rewrote that it left the others alone on purpose."""
    changed, same = _rewritten(old, new)
    if sys.platform == "linux" and not urls.is_url(new.path) and (same or whole_of(new)):
        for file in changed:
            with contextlib.suppress(OSError, Error):
                descriptor = file.open()
                os.setxattr(descriptor.number, _MARK, b"%d" % file.stamp.modified)


def _is_marked(file: SourceFile) -> bool:
    if sys.platform == "linux" and not urls.is_url(file.path):
        with contextlib.suppress(OSError, Error):
            descriptor = file.open()
            return os.getxattr(descriptor.number, _MARK) == b"%d" % file.stamp.modified
    return False


class Mix(NamedTuple):
    """Files that another program rewrote, and the paths of those that it has not."""

    ahead: list[SourceFile]
    behind: list[str]
    witnessed: bool  # false if it is only inferred from the files' times

    def warning(self) -> str | None:
        # The marks are read now, since another daemon sets them just after its commit.
        ahead = [file.name for file in self.ahead if not _is_marked(file)]
        if not ahead:
            return None
        when = "on disk" if self.witnessed else "after the index was written"
        behind = [os.path.basename(path) for path in self.behind]
        return (
            f"{listed(ahead, 3)} changed {when} and {listed(behind, 3)} did not, "
            "so the files may be of two versions"
        )


def mix_in(checkpoint: Checkpoint) -> Mix | None:
    """Find shards that were written well after the index, beside others from before it."""
    if checkpoint.members:
        return next(filter(None, map(mix_in, checkpoint.members.values())), None)
    if not formats.named(checkpoint.format).is_indexed or urls.is_url(checkpoint.path):
        return None
    index = checkpoint.sources[0]
    # A Hub cache links to files that revisions share, so their times say nothing.
    shards = [f for f in checkpoint.value_files if f is not index and not os.path.islink(f.path)]
    behind = [file.path for file in shards if file.stamp.modified <= index.stamp.modified]
    ahead = [f for f in shards if f.stamp.modified > index.stamp.modified and not _is_marked(f)]
    if not (ahead and behind):
        return None
    first = min(ahead, key=lambda file: file.stamp.modified)
    pause = (first.stamp.modified - index.stamp.modified) / 1e9
    if pause < _PAUSE_SECONDS + first.size / _SLOW_BYTES_PER_SECOND:
        return None
    return Mix(ahead, behind, witnessed=False)


def mix_since(checkpoint: Checkpoint, unchanged: tuple[str, ...]) -> Mix | None:
    """Find a rewrite that began while no daemon ran. `unchanged` names the files that it spared."""
    for part in checkpoint.members.values() or [checkpoint]:
        files = part.value_files
        ahead = [file for file in files if checkpoint.file_name(file.path) not in unchanged]
        if ahead and (behind := [file.path for file in files if file not in ahead]):
            return Mix(ahead, behind, witnessed=True)
    return mix_in(checkpoint)


def _rewritten(old: Checkpoint, new: Checkpoint) -> tuple[list[SourceFile], list[SourceFile]]:
    """Split the new checkpoint's files of values into those that changed and those that did not."""
    before = {file.path: file.stamp for file in old.sources}
    files = new.value_files
    return (
        [file for file in files if before.get(file.path) != file.stamp],
        [file for file in files if before.get(file.path) == file.stamp],
    )


def mix_after(old: Checkpoint, new: Checkpoint, known: Mix | None) -> Mix | None:
    """Follow a rewrite from one reading to the next. `known` is the mix that `old` had."""
    if new.members:  # each has versions of its own: a new UNet goes with the old VAE
        for path in new.members.keys() & old.members.keys():
            files = {file.path for file in old.members[path].sources}
            own = known if known and files.issuperset(known.behind) else None
            if mix := mix_after(old.members[path], new.members[path], own):
                return mix
        return None
    changed, same = _rewritten(old, new)
    if not same:
        return mix_in(new)
    ahead = [file for file in changed if not _is_marked(file)]
    if not ahead:
        return known
    behind = [file.path for file in same]
    if known and known.warning() and {file.path for file in ahead} <= set(known.behind):
        # The same rewrite has gone further.
        behind = [path for path in behind if path in known.behind]
        ahead = [file for file in new.value_files if file.path not in behind]
    return Mix(ahead, behind, witnessed=True) if behind else None
