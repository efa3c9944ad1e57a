"""Findings that come from comparing the copies of a tensor that several ranks saved."""

from collections.abc import Iterator

from graftd_daemon.compute.scans import tensor_diff
from graftd_daemon.core import progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats import registry
from graftd_daemon.formats.api import Checkpoint, Copy
from graftd_daemon.health.findings import Finding, Severity
from graftd_protocol import paths
from graftd_protocol.errors import FormatError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


def _differing(copies: list[Copy], context: ReadContext) -> Iterator[Finding]:
    by_path: dict[Path, list[Copy]] = {}
    for number in sorted(tensor_diff.unequal([copy.tensors for copy in copies], context)):
        by_path.setdefault(copies[number].path, []).append(copies[number])
    for path, found in by_path.items():
        others = listed(list(dict.fromkeys(copy.files[1] for copy in found)))
        text = f"its copy in {others} differs from that in {found[0].files[0]}, which is shown"
        severity: Severity = "warning" if all(copy.is_loose for copy in found) else "damage"
        yield Finding(severity, "ranks", text, paths.spell(path))


def warn_of_dropped(checkpoint: Checkpoint, start: Path, context: ReadContext) -> None:
    """After an export, warn where what was only taken for copies is not equal on all ranks."""
    if checkpoint.format != "ranks":
        return
    copies_in = registry.named(checkpoint.format).codec.copies
    assert copies_in
    copies = [c for c in copies_in(checkpoint) if c.is_assumed and c.path[: len(start)] == start]
    if names := [str(finding.path) for finding in _differing(copies, context)] if copies else []:
        progress.warn(
            f"the ranks have different values for {listed(names)}, and only the lowest rank's were "
            "written. If each rank holds a part, the others' parts are left out"
        )


def examine(checkpoint: Checkpoint, starts: list[Path], context: ReadContext) -> list[Finding]:
    """Compare the stored copies of the tensors at or below `starts`."""
    if (part := checkpoint.rank_part()) and part.is_partial:
        return [Finding("warning", "ranks", part.note)]
    copies_in = registry.named(checkpoint.format).codec.copies
    try:
        copies = [
            copy
            for copy in (copies_in(checkpoint) if copies_in else ())
            if any(copy.path[: len(start)] == start for start in starts)
        ]
        return list(_differing(copies, context)) if copies else []
    except FormatError as error:
        return [Finding("damage", "ranks", f"the ranks' copies cannot be compared: {error}")]
