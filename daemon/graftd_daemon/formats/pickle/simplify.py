"""Trees that load without the classes they were pickled with."""

import posixpath
from dataclasses import replace as replace_job

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import build, leaf, nested, sequence
from graftd_daemon.core.tree.node import Node, Slot, is_kind
from graftd_daemon.core.tree.rewrite import map_tensors
from graftd_daemon.core.values import (
    Blob,
    Container,
    NumpyScalar,
    Python2String,
    Scalar,
    Symbol,
    new_dict,
)
from graftd_daemon.formats import flat_table
from graftd_daemon.formats.api import Job
from graftd_daemon.models.state_dicts import has_only_tensors, nested_dicts
from graftd_protocol.paths import Path

_SAFE_CALLS = ("torch.Size", "torch.device", "__builtin__.set", "builtins.set")
_SAFE_DICTS = ("", "collections.OrderedDict", "collections.Counter")


def _torch(tensor: AnyTensor) -> AnyTensor:
    family = "torch" if tensor.traits.family == "numpy" else tensor.traits.family
    return replace(tensor, traits=replace(tensor.traits, family=family))


def _bare(tensor: AnyTensor, _: Path | None = None) -> AnyTensor:
    return replace(tensor, traits=replace(_torch(tensor).traits, subclass=None, attributes=None))


def state_dict(job: Job) -> Node:
    """What `state_dict()` would give for the pickled module at the root."""
    table = flat_table.flatten(job, lambda _: True, keeps_torch=True)

    def detached(tensor: AnyTensor, _: Path | None) -> AnyTensor:
        return replace(
            tensor, traits=replace(_bare(tensor).traits, parameter=False, requires_grad=False)
        )

    return map_tensors(build(new_dict(), (leaf(e.key, e.tensor) for e in table)), detached)


def flat(job: Job) -> Node:
    """The tensors in one dict, under keys joined by dots."""
    if not nested_dicts(job.root):
        return job.root
    table = flat_table.flatten(job, lambda _: True, keeps_torch=True)
    progress.notice("nested keys are joined with dots, as load_state_dict needs them")
    return build(new_dict(), (leaf(entry.key, _torch(entry.tensor)) for entry in table))


def weights_only(job: Job) -> Node:
    """The same values in the plain types that torch's safe loader takes."""
    has_arrays = any(tensor.traits.family == "numpy" for _, tensor in tree.tensors(job.root))
    if has_arrays or not has_only_tensors(job.root):
        progress.notice("objects became dicts, and NumPy values became tensors and numbers")
    return _plain(job, (), job.root) or build(new_dict(), ())


def _plain(job: Job, path: Path, node: Node) -> Node | None:
    value = node.value
    if isinstance(value, Tensor | Encoded):
        return Node(_bare(value))
    if isinstance(value, NumpyScalar | Python2String):
        return Node(Scalar(keys.to_python(node)))  # type: ignore[arg-type]
    if isinstance(value, Scalar | Blob):
        return Node(value)
    if isinstance(value, Symbol):
        is_dtype = value.module == "torch" and value.name.islower()
        return Node(value if is_dtype else Scalar(value.describe()))
    if isinstance(value, Container):
        return _plain_container(job, path, node, value)
    job.lose(path, value or "directory")
    return None


def _plain_container(job: Job, path: Path, node: Node, container: Container) -> Node | None:
    if container.kind == "module":
        return state_dict(replace_job(job, root=node, origin=job.origin + path))
    if container.type_name.startswith("pathlib."):
        parts = (str(keys.to_python(child)) for _, child in tree.entries(node))
        return Node(Scalar(posixpath.join("", *parts)))
    if not container.is_directory and container.kind != "set":
        if container.type_name in _SAFE_CALLS:
            return node
        job.lose(path, container.type_label())
        return None
    kept = [
        (relative, child, _plain(job, path + relative, child))
        for relative, child in tree.entries(node)
        if not child.slot.hidden
        or (relative == ("_metadata",) and is_kind(child, "dict"))
        or container.kind == "set"
    ]
    if container.is_sequence:
        items = (new or Node(Scalar(None)) for _, _, new in kept)
        return sequence(Container(container.kind, fresh()), items)
    is_safe = container.kind == "dict" and container.type_name in _SAFE_DICTS
    entries = []
    for relative, child, new in kept:
        if new is not None and (is_safe or not child.slot.hidden):
            key = child.slot.key and _plain(job, path + relative, child.slot.key)
            slot = child.slot if child.slot.hidden else Slot(key=key)
            entries.append(
                nested(keys.key_text(relative, child, container.separator or "."), new, slot)
            )
    return build(replace(container, identity=fresh()) if is_safe else new_dict(), entries)
