"""TorchScript: torch's zip, with the model's code beside its weights. It is only read."""

from collections.abc import Iterable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.edits.conventions import Conventions
from graftd_daemon.core.stored import Stored, fresh
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import Entry, build, leaf, nested, sequence
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import Blob, Container, Scalar, new_dict
from graftd_daemon.formats import archive
from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Format, Job, Plan
from graftd_daemon.formats.pickle import simplify
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_protocol.errors import UsageError

_REASON = (
    "a TorchScript archive cannot be edited or saved, since its compiled code depends on the "
    "names, shapes and types of its weights; `export / weights.pt`, and edit that"
)
_READ_CODE_BELOW = 256 << 10


class ScriptRules(Conventions, frozen=True, tag="ScriptRules"):
    def follow(self, before: Node, after: Node, change: Change) -> Iterable[Change]:
        raise UsageError(_REASON)


def _untagged(node: Node) -> Node:
    """A list or dict without the call that tells TorchScript its element type."""
    value = node.value
    is_tag = isinstance(value, Container) and value.type_name.startswith("torch.jit._pickle.")
    return _untagged(node.children["0"]) if is_tag and "0" in node.children else node


def _plain(node: Node) -> Node:
    """Turn objects into dicts, since their classes exist only in the archive."""
    node = _untagged(node)
    value = node.value
    if not isinstance(value, Container) or not value.is_directory:
        return node
    if value.is_sequence:
        items = [_plain(child) for _, child in tree.entries(node)]
        return sequence(Container(value.kind, fresh()), items)
    return _object(node, [], None)


def _object(node: Node, extras: list[Entry], recipe: Stored | None) -> Node:
    entries = []
    for relative, child in tree.entries(node):
        new, name = _plain(child), keys.key_text(relative, child)
        is_module = isinstance(new.value, Container) and new.value.type_name.startswith("__torch__")
        shown = is_module or tree.tensors(new)
        entries.append(nested(name, new) if shown else nested(name, new, ANNOTATION))
    kind = node.value.type_name if isinstance(node.value, Container) else ""
    return build(Container("dict", fresh(), None, kind, recipe), entries + extras)


def _code(records: dict[str, Data]) -> Node:
    files = {
        name.removeprefix("code/").removesuffix(".py").replace("/", "."): data
        for name, data in records.items()
        if name.startswith("code/") and name.endswith(".py")
    }
    is_small = sum(data.nbytes for data in files.values()) < _READ_CODE_BELOW
    entries = (
        leaf(
            name, Scalar(data.read().decode("utf-8", "replace")) if is_small else Blob(data, "str")
        )
        for name, data in files.items()
    )
    return build(new_dict(None), entries)


def _state_dict(job: Job, _: Format) -> Node:
    if not isinstance(job.root.value, Container):
        return job.root
    progress.warn("only the tensors are written, as a state dict without the model's code")
    return simplify.state_dict(job)


def read(candidate: Candidate) -> Checkpoint:
    _, records = torch_zip.records_of(archive.read_members(candidate.file.extent()))
    if "constants.pkl" not in records:
        return torch_zip.read(candidate)
    extras = [nested("__code__", _code(records), ANNOTATION)]
    # Freezing and tracing turn weights into constants.
    constants = [
        child for _, child in tree.entries(_plain(torch_zip.read_pickle(records, "constants")[0]))
    ]
    kept = [
        nested(str(number), child)
        for number, child in enumerate(constants)
        if isinstance(child.value, Tensor | Encoded) or tree.tensors(child)
    ]
    if kept:
        extras.append(nested("__constants__", build(new_dict(None), kept)))
    root = _object(torch_zip.read_pickle(records)[0], extras, ScriptRules())
    problems = torch_zip.pickle_problems(records)
    sources = (candidate.file,)
    return Checkpoint(root, "torchscript", candidate.path, sources, None, problems)


def plan(job: Job) -> Plan:
    raise UsageError(_REASON)


CODEC = Codec(read, plan, _state_dict)
