"""A tree as one table of named tensors, for formats that hold nothing else."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Reference
from graftd_daemon.formats.api import Format, Job
from graftd_protocol.errors import Error
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


class Named(NamedTuple):
    key: str
    path: Path
    tensor: AnyTensor


def flatten(job: Job, holds: Callable[[AnyTensor], bool], keeps_torch: bool = False) -> list[Named]:
    """List every tensor that the format `holds`, under its dotted key. The rest are losses.

    `keeps_torch` is for a flat torch file, which still has device tags and `_metadata`.
    """
    table: dict[str, Named] = {}
    dropped: dict[str, None] = {}
    hidden: list[tuple[Path, AnyTensor]] = []

    def add(key: str, path: Path, node: Node) -> None:
        value = node.value
        if isinstance(value, Tensor | Encoded):
            if not holds(value):
                job.lose(path, value)
            elif table.setdefault(key, Named(key, path, value)).path != path:
                both = f"{job.spell(table[key].path)} and {job.spell(path)}"
                raise Error(f"{both} would both be stored as {key!r}; rename one of them")
            elif value.device != "cpu" and not keeps_torch:
                dropped["device tags"] = None
            if value.traits.attributes is not None and not keeps_torch:
                dropped["attributes of tensors"] = None
                hidden.extend(tree.tensors(value.traits.attributes, path, hidden=True))
        elif isinstance(value, Container) and value.is_directory:
            if not keeps_torch:
                dropped["nesting"] = None
            descend(key + ".", path, node, value)
        elif isinstance(value, Reference):
            dropped["nesting"] = None
        elif value is not None:
            job.lose(path, value)

    def descend(prefix: str, path: Path, node: Node, container: Container) -> None:
        if container.type_name not in ("", "collections.OrderedDict"):
            dropped["container classes"] = None
        transient = keys.transient_buffers(node)
        for relative, child in tree.entries(node):
            if child.slot.hidden:
                if child.slot.role != "annotation":
                    hidden.extend(tree.tensors(child, path + relative, hidden=True))
                if relative == ("_metadata",):
                    if path or not keeps_torch:
                        dropped["_metadata"] = None
                elif container.kind != "module" and child.slot.role == "attribute":
                    dropped[relative[0]] = None
            elif relative[0] in transient:
                dropped["non-persistent buffers"] = None
            else:
                key = keys.key_text(relative, child, container.separator or ".")
                add(prefix + key, path + relative, child)

    if isinstance(job.root.value, Container) and job.root.value.is_directory:
        descend("", (), job.root, job.root.value)
    else:
        add(job.origin[-1] if job.origin else "tensor", (), job.root)
    stored = {named.tensor.tie for named in table.values()} if hidden else set()
    for path, tensor in hidden:
        if tensor.tie not in stored:
            job.lose(path, "tensor in a hidden attribute")
    if dropped:
        progress.notice(f"this format does not keep {', '.join(dropped)}")
    return list(table.values())


def with_keys_of(target: Format, root: Node) -> Node:
    """Make the key `dense/kernel` into `dense.kernel`, if the target joins keys with dots."""
    if target.separator == "/":
        return root
    assert isinstance(root.value, Container)
    seen: dict[str, Path] = {}
    for path, node in tree.entries(root):
        if (other := seen.setdefault(key := keys.key_text(path, node), path)) != path:
            both = f"{'/'.join(other)} and {'/'.join(path)}"
            raise Error(f"{both} would both be stored as {key!r}; rename one of them")
    return replace(root, value=replace(root.value, separator=".", recipe=None))


def tie_groups(table: list[Named]) -> list[list[Named]]:
    if len({entry.tensor.parts[0].storage.identity for entry in table}) == len(table):
        return []
    groups: dict[object, list[Named]] = {}
    for entry in table:
        groups.setdefault(entry.tensor.tie, []).append(entry)
    return [group for group in groups.values() if len(group) > 1]


def notice_copied_ties(table: list[Named]) -> None:
    groups = [" = ".join(entry.key for entry in group) for group in tie_groups(table)]
    if groups:
        progress.notice(f"ties are not kept, so each name has its own copy: {listed(groups, 3)}")


def notice_dropped_annotations(root: Node, kept: tuple[str, ...] = ()) -> None:
    names = [
        name
        for name, child in root.children.items()
        if child.slot.role == "annotation" and name not in kept and set(child.children) - {"format"}
    ]
    if names:
        progress.warn(f"this format does not keep {', '.join(names)}")
