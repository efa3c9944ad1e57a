"""Findings in the members of a container, each of which is examined as if it were open alone."""

from collections.abc import Iterator

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import verify
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.health import architecture, folder_files, structure
from graftd_daemon.health.findings import Finding
from graftd_protocol import paths
from graftd_protocol.errors import FormatError
from graftd_protocol.units import listed


def _checksums(checkpoint: Checkpoint, context: ReadContext) -> Iterator[Finding]:
    for name, data in checkpoint.checksummed.items():
        try:
            verify(data, name, context)
        except FormatError as error:
            yield Finding("damage", "checksum", str(error).partition(". Restore")[0])


def examine(
    root: Node, checkpoint: Checkpoint, with_files: bool, context: ReadContext
) -> Iterator[Finding]:
    yield from structure.problems(checkpoint)
    yield from _checksums(checkpoint, context)
    unchecked: dict[str, list[str]] = {}
    for path, member in checkpoint.innermost.items():
        if (node := tree.find(root, path)) is None:
            continue
        member = member._replace(problems=())  # the container has them too
        config, verdict = architecture.config_of(node, member), architecture.examine(node, member)
        findings = [*structure.examine(node, member, config, verdict), *_checksums(member, context)]
        if with_files:
            findings += folder_files.examine(node, member, config, context)
        if verdict.unchecked:
            unchecked.setdefault(verdict.unchecked, []).append(paths.spell(path))
        for finding in findings:
            if path:
                finding.path = paths.spell(path) + (finding.path or "").rstrip("/")
            yield finding
    for reason, names in unchecked.items():
        progress.notice(paths.printable(f"in {listed(names)}, {reason}"))
