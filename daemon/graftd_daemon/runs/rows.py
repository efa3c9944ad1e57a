"""What `table` says of one checkpoint: its values, and whether it is whole."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tree import select
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.health import folder_files, quantized, structure
from graftd_daemon.runs import disk_cache, metrics
from graftd_daemon.runs.members import Member
from graftd_protocol import paths, wire
from graftd_protocol.errors import Error, NotFoundError, UsageError
from graftd_protocol.units import counted

_MOST_COLUMNS = 1000

Kept = TypeVar("Kept")


class Health(NamedTuple):
    damage: str | None
    notices: list[str]  # what could not be checked


def _cached(
    member: Member, key: tuple[object, ...], kind: type[Kept], read: Callable[[Checkpoint], Kept]
) -> Kept | None:
    """Compute something once for each version. None if the checkpoint cannot be read."""
    progress.current().advance()
    if member.problem:
        return None
    if (found := disk_cache.get((*key, member.version), kind)) is None:
        try:
            with member.opened() as checkpoint:
                found = read(checkpoint)
            member.require_unchanged()
        except UsageError:
            raise
        except (Error, OSError) as error:
            member.fail(error)
            return None
        disk_cache.put((*key, member.version), found)
    return found


def values(member: Member, patterns: list[str], context: ReadContext) -> dict[str, Any]:
    """The wire values at these paths, or else the usual metrics."""

    def read(checkpoint: Checkpoint) -> dict[str, Any]:
        usual = metrics.usual(checkpoint, context)
        found = {} if patterns else usual
        for pattern in patterns:
            if pattern in usual:
                found[pattern] = usual[pattern]
            with suppress(NotFoundError):
                matches = select.select_parts(checkpoint.root, pattern)
                if len(matches) > _MOST_COLUMNS:
                    raise UsageError(f"{pattern} would make more than {_MOST_COLUMNS:,} columns")
                index = pattern[len(select.split_index(pattern)[0]) :]
                for at, node in matches:
                    found[paths.spell(at) + index] = metrics.plain(node, context)
        return {path: wire.encode(value) for path, value in found.items()}

    return _cached(member, ("values", *patterns), dict[str, Any], read) or {}


def damage(member: Member, context: ReadContext) -> str | None:
    """Read all of a checkpoint as `check` does, but for its architecture, and name any damage."""

    def read(checkpoint: Checkpoint) -> Health:
        root, notices = checkpoint.root, progress.current().notices
        start = len(notices)
        findings = [
            *structure.problems(checkpoint),
            *quantized.examine(root, list(tree.walk(root, hidden=True)), context).findings,
            *folder_files.examine(root, checkpoint, {}, context),
        ]
        said, notices[start:] = notices[start:], []
        found = [finding for finding in findings if finding.severity == "damage"]
        if not found:
            return Health(None, said)
        first = ": ".join(filter(None, (found[0].path, found[0].message)))
        more = f"; and {counted(len(found) - 1, 'more problem')}" if found[1:] else ""
        return Health(paths.printable(first + more), said)

    health = _cached(member, ("health",), Health, read)
    for text in health.notices if health else ():
        progress.notice(text)
    return health.damage if health else None
