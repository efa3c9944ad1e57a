"""Any tree as the groups and datasets to write. Keras's rules adjust this before it is written."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor, dense
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, NumpyScalar, Python2String, Scalar, Value
from graftd_daemon.formats.api import Job
from graftd_daemon.formats.hdf5 import records
from graftd_daemon.formats.hdf5.records import (
    Hdf5Attribute,
    Hdf5Link,
    Hdf5NamedType,
    Hdf5Object,
    Hdf5Origin,
)
from graftd_protocol.errors import Error
from graftd_protocol.paths import Path

_DTYPES = {*dtypes.FLOATS, *dtypes.INTEGERS, "bool", "complex64", "complex128"}
_ENCODINGS = strings.STRING, strings.RECORDS, records.ITEMS, records.NULL, records.ELSEWHERE


@dataclass(eq=False)
class Member:
    """An object to write into an HDF5 file. Without a value, it is a group."""

    path: Path  # in the tree
    value: AnyTensor | Hdf5Link | Hdf5NamedType | None = None
    members: dict[str, "Member"] = field(default_factory=dict)
    attributes: dict[str, object] = field(default_factory=dict)
    known: Hdf5Object | None = None
    identity: int | None = None
    soft_target: str | None = None
    rank: int = 0

    @property
    def origin(self) -> Hdf5Origin | None:
        if isinstance(self.value, AnyTensor):
            layout = records.layout_of(self.value)
            return layout.origin if layout else None
        return self.known.origin if self.known else None

    @property
    def is_original(self) -> bool:
        """Whether it is the group that was opened, perhaps moved, and no copy of it."""
        return self.known is not None and self.known.identity == self.identity

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, "Member"]]:
        yield path, self
        for name, member in self.members.items():
            yield from member.walk((*path, name))

    def find(self, path: Path) -> "Member | None":
        member = self.members.get(path[0]) if path else self
        return member.find(path[1:]) if member and path else member


def _holds(tensor: AnyTensor) -> bool:
    if isinstance(tensor, Tensor):
        return tensor.dtype in _DTYPES
    if tensor.encoding == strings.STRING:
        return True
    return tensor.encoding in _ENCODINGS and records.layout_of(tensor) is not None


def _as_dataset(value: Value) -> AnyTensor | None:
    import numpy as np

    if isinstance(value, Tensor | Encoded):
        return value if _holds(value) else None
    if isinstance(value, NumpyScalar) and value.dtype in _DTYPES:
        return dense(inline(value.raw), value.dtype, ())
    if not isinstance(value, Scalar | Python2String):
        return None
    plain = keys.to_python(Node(value))
    if isinstance(plain, str | bytes):
        text = records.bytes_of(plain) if isinstance(plain, str) else plain
        return None if b"\0" in text else strings.pack([text], ())
    array = np.array(plain)
    return dense(inline(array.tobytes()), array.dtype.name, ()) if array.dtype != object else None


def _is_attribute(value: object) -> bool:
    """Whether it is strings, or else numbers, in a regular shape."""
    import numpy as np

    try:
        items = np.array(value, object).ravel().tolist()
    except ValueError:
        return False
    if all(isinstance(item, str) for item in items):
        return not any("\0" in item for item in items)
    return all(
        isinstance(item, float) or (isinstance(item, int) and -(2**63) <= item < 2**64)
        for item in items
    )


def _attributes(job: Job, path: Path, node: Node) -> dict[str, object]:
    found: dict[str, object] = {}
    for relative, child in tree.entries(node):
        value: object = child.value
        if not isinstance(value, Hdf5Attribute):
            try:
                value = keys.to_python(child)
            except keys.NotLiteralError:
                value = None
        if value.is_known if isinstance(value, Hdf5Attribute) else _is_attribute(value):
            found[keys.key_text(relative, child)] = value
        else:
            job.lose(path + relative, "an attribute that is not strings or numbers")
    return found


def _member(job: Job, path: Path, node: Node) -> Member | None:
    value, member = node.value, Member(path, rank=node.rank)
    if isinstance(value, Hdf5Link | Hdf5NamedType):
        member.value = value
    elif value is not None and not (isinstance(value, Container) and value.is_directory):
        member.value = _as_dataset(value)
        if member.value is None:
            is_tensor = isinstance(value, Tensor | Encoded)
            kind = getattr(value, "encoding", None) or getattr(value, "dtype", "")
            job.lose(path, f"{kind} tensor" if is_tensor else value.type_label())
            if isinstance(value, Container) or not node.is_directory:
                return None
        elif not isinstance(value, Tensor | Encoded):
            progress.notice("numbers and strings are stored as datasets of one element")
        elif member.value.device != "cpu" and member.value.parts:
            progress.notice("this format does not keep device tags")
    elif isinstance(value, Container) and (value.is_sequence or value.type_name):
        progress.notice("this format does not keep container classes: each is a group")
    ranks, found = [], []
    for name, child in node.children.items():
        if records.is_attributes(child) and isinstance(child.value, Container):
            member.attributes = _attributes(job, (*path, name), child)
            recipe, member.identity = child.value.recipe, child.value.identity
            member.known = recipe if isinstance(recipe, Hdf5Object) else None
            ranks.append(child.rank)
        elif records.is_link_marker(child) and isinstance(child.value, Hdf5Link):
            member.soft_target = child.value.target
        elif child.slot.hidden:
            _note_hidden(job, (*path, name), child, node)
        elif below := _member(job, (*path, name), child):
            found.append((keys.key_text((name,), child), below))
    if value is None:
        member.rank = min([*ranks, *(below.rank for _, below in found)], default=0)
    for name, below in sorted(found, key=lambda item: item[1].rank):
        _add(job, member, name, below)
    return member


def _note_hidden(job: Job, path: Path, node: Node, parent: Node) -> None:
    if node.slot.role == "annotation":
        if not path[-1].endswith(".json") and set(node.children) - {"format"}:
            progress.warn(f"this format does not keep {path[-1]}")
        return
    stored = {tensor.tie for _, tensor in tree.tensors(parent)} if node.children else set()
    for at, tensor in tree.tensors(node, path, hidden=True):
        if tensor.tie not in stored:
            job.lose(at, "tensor in a hidden attribute")
    if path[-1] == "_metadata":
        progress.notice("this format does not keep _metadata")


def _add(job: Job, group: Member, name: str, member: Member) -> None:
    if "/" in name and name.strip("/") == name and "//" not in name:
        first, name = name.split("/", 1)
        parent = group.members.setdefault(first, Member(member.path, rank=member.rank))
        if parent.value is None:
            _add(job, parent, name, member)
            return
        name = f"{first}.{name.replace('/', '.')}"
    if name in ("", ".") or "/" in name or "\0" in name:
        raise Error(f"{job.spell(member.path)} cannot be a name in an HDF5 file; rename it")
    if other := group.members.get(name):
        both = f"{job.spell(other.path)} and {job.spell(member.path)}"
        raise Error(f"{both} would both be stored as {name!r}; rename one of them")
    group.members[name] = member
    if member.value is not None and member.members:
        slots, member.members = member.members, {}
        progress.notice(
            "a dataset has no members, so a name such as kernel/Adam becomes kernel.Adam"
        )
        for slot, below in slots.items():
            _add(job, group, f"{name}.{slot}", below)


def of(job: Job) -> Member:
    top = _member(job, (), job.root)
    if top is not None and top.value is None:
        return top
    group = Member(())
    if top is not None:
        _add(job, group, job.origin[-1] if job.origin else "tensor", top)
    return group
