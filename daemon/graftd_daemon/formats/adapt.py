"""Turn a tree of one format into the tree that another format's planner gets.

This is the only place where a write changes its tree. The steps run once, in order, and each
returns a new root. They read no tensor's values, and note what they must leave out as a loss.
"""

import dataclasses
from collections.abc import Callable

from graftd_daemon.compute.cast import cast
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.change import rewrite_tied
from graftd_daemon.core.tensor.encoding import stand_in
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Node, is_kind
from graftd_daemon.core.tree.rewrite import map_tensors
from graftd_daemon.formats.api import Format, Job
from graftd_daemon.formats.pickle import simplify
from graftd_daemon.formats.protobuf.graph_save import constants_of
from graftd_daemon.models import anatomy, gguf
from graftd_daemon.models.hf import settings
from graftd_daemon.models.optimizer_precision import spared_from_cast
from graftd_daemon.models.torch import wrappers
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


def _without_classes(job: Job, source: Format, target: Format) -> Node:
    if job.as_state_dict and is_kind(job.root, "module"):
        return simplify.state_dict(job)
    if not job.weights_only:
        return job.root
    root = simplify.weights_only(job)
    if target is source and target.writes_folders:  # its settings may have been edited
        kept = {name: node for name, node in job.root.children.items() if name in settings.FILES}
        return Node(root.value, {**root.children, **kept})
    return root


def _without_training_state(job: Job, source: Format, target: Format) -> Node:
    """Drop a Trainer's files, which only a Hugging Face folder has a place for."""
    entries = (entry for entry in anatomy.TRAINING_FILES if entry in job.root.children)
    names = [entry for entry in entries if job.root.children[entry].slot.role == "annotation"]
    if not names or target.name == "hf":
        return job.root
    progress.warn(f"this format does not keep {', '.join(names)}")
    return Node(job.root.value, {n: c for n, c in job.root.children.items() if n not in names})


def _flattened(job: Job, source: Format, target: Format) -> Node:
    return simplify.flat(job) if job.flat else job.root


def _has_encoded(root: Node) -> bool:
    """A quick look, which spares most saves the slower pass that rebuilds the tree."""
    nodes = [root]
    for node in nodes:
        if isinstance(node.value, Encoded):
            return True
        if node.children:
            nodes += node.children.values()
    return False


def _decoded(job: Job, source: Format, target: Format) -> Node:
    """Replace quantized tensors by their values, unless the target stores them as they are."""

    def decode(tensor: AnyTensor, _: Path | None) -> AnyTensor:
        if not isinstance(tensor, Encoded) or (
            tensor.encoding in target.encodings and not job.dtype
        ):
            return tensor
        if (values := stand_in(tensor)) is not tensor:
            scheme = tensor.encoding.upper()
            progress.notice(f"quantized {scheme} tensors are written as their decoded values")
        return values

    return map_tensors(job.root, decode) if _has_encoded(job.root) else job.root


def _cast(job: Job, source: Format, target: Format) -> Node:
    root, dtype = job.root, job.dtype
    if dtype is None:
        return root
    if dtype not in dtypes.FLOATS:
        raise UsageError(f"--dtype converts floating-point tensors, and {dtype} is not such a type")

    def convert(tensor: AnyTensor, path: Path) -> AnyTensor:
        assert isinstance(tensor, Tensor)
        return cast(tensor, dtype, job.spell(path))

    floats = {at: t for at, t in tree.tensors(root) if t.dtype in dtypes.FLOATS - {dtype}}
    spared, targets = spared_from_cast(root, [()], list(floats), dtype), []
    if target.name == "gguf":
        spared |= gguf.spared_from_cast(root, list(floats.items()), dtype)
    for at, tensor in floats.items():
        if at in spared:
            continue
        if isinstance(tensor, Tensor):
            targets.append(at)
        else:
            progress.notice(f"{job.spell(at)} is {tensor.encoding}, and keeps its dtype")
    return wrappers.restated(root, rewrite_tied(root, tuple(targets), convert))


def _without_operations(job: Job, source: Format, target: Format) -> Node:
    return job.root if target.holds_graphs else constants_of(job)


def _converted(job: Job, source: Format, target: Format) -> Node:
    """Let the source's format translate or drop what only it understands."""
    convert = None if target is source else source.codec.convert
    return convert(job, target) if convert else job.root


_STEPS: tuple[Callable[[Job, Format, Format], Node], ...] = (
    _without_classes,
    _without_training_state,
    _flattened,
    _decoded,
    _cast,
    _without_operations,
    _converted,
)


def adapt(job: Job, source: Format, target: Format) -> Job:
    """Return a job with the adapted tree as its `root`, and the losses in `lost`."""
    job = dataclasses.replace(job, lost=[])
    for step in _STEPS:
        job = dataclasses.replace(job, root=step(job, source, target))
    return job
