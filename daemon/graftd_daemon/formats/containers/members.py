"""A container's tree has a directory for each member, which its own format reads and plans."""

from dataclasses import replace

from graftd_daemon.core import tree
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import new_dict
from graftd_daemon.formats import registry
from graftd_daemon.formats.adapt import adapt
from graftd_daemon.formats.api import Format, Job, Plan
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


def _strays(node: Node, path: Path, homes: set[Path]) -> list[Path]:
    """The outermost paths that are neither a member nor a directory above one."""
    if path in homes:
        return []
    if path and not any(home[: len(path)] == path for home in homes):
        return [path]
    below = ((name, child) for name, child in node.children.items() if not child.slot.hidden)
    return [stray for name, child in below for stray in _strays(child, (*path, name), homes)]


def jobs(job: Job, container: Format) -> dict[Path, Job]:
    """A job for each member that the tree still has. Refuses values that are in no member."""
    source = job.source
    if source.format != container.name or job.origin:
        raise UsageError(f"{container.title} can be written only from the whole of one")
    if strays := _strays(job.root, (), set(source.members)):
        raise UsageError(
            f"{container.title} holds values only inside the members that it was opened with, so "
            f"move {listed([paths.spell(path) for path in strays])} into one, or `export` that"
        )
    found = {}
    for path, member in source.members.items():
        if node := tree.find(job.root, path):
            root = Node(node.value or new_dict(), node.children)
            found[path] = replace(job, root=root, source=member, format=None)
    if not found:
        raise UsageError(
            f"every member is removed, and {container.title} without one would not open; "
            "`undo` brings them back"
        )
    return found


def needs_writing(job: Job) -> bool:
    """Whether a member's stored bytes will not do: it is edited, or is to be converted."""
    stored = job.source.root
    is_edited = job.root.value is not stored.value or job.root.children != stored.children
    options = job.shard_bytes, job.shard_format, job.dtype, job.weights_only, job.flat
    return is_edited or any(options)


def is_reshaped(job: Job) -> bool:
    """Whether a member has other keys or shapes than it was stored with."""
    old, new = (
        {path: tensor.shape for path, tensor in tree.tensors(root)}
        for root in (job.source.root, job.root)
    )
    return old != new


def plan(container: Job, job: Job, target: Format | None = None) -> Plan:
    """Plan a member, by default in its own format. What it cannot hold is the container's loss."""
    own = registry.named(job.source.format)
    target = target or own
    job = replace(job, lost=[]) if target.is_container else adapt(job, own, target)
    planned = target.codec.plan(job)
    name = job.source.path.rpartition("/")[2]
    container.lost.extend(f"{line} in {name}" for line in job.lost)
    return planned
