"""Methods that take values and tensors from a program."""

from math import prod
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.command_line import UNREPEATABLE
from graftd_daemon.commands.framework.declare import Param, Result, edit, service
from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.edits import assign
from graftd_daemon.core.edits.assign import AssignPart, Premises, RequireGrad
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import Tensor, dense
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.fingerprint import fingerprint
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import Renewer
from graftd_daemon.core.values import Container, Scalar
from graftd_daemon.formats.open import read_pickled
from graftd_daemon.sessions.client import Read
from graftd_daemon.sessions.transfers import Upload
from graftd_protocol import paths as spelling
from graftd_protocol.errors import ConflictError, SourceChangedError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Size = Annotated[int, Meta(ge=0)]


class Uploading(Result, kw_only=True):
    upload: int


@service("upload", None, ordered=True)
def upload(
    call: Call,
    data: Annotated[bytes, Param("the next piece; base64 in JSON")],
    upload: Annotated[int | None, Param("what the first piece returned")] = None,
) -> Uploading:
    """Send bytes that are too many for one `put`, a piece at a time."""
    if upload is None:
        upload = fresh() % 2**48
        call.client.uploads[upload] = Upload()
    if upload not in call.client.uploads:
        raise UsageError(f"there is no upload {upload} on this connection")
    received = call.client.uploads.pop(upload)  # one that fails is gone, since it has a gap
    received.add(data)
    call.client.uploads[upload] = received
    return Uploading(upload=upload)


def _received(call: Call, upload: int | None, data: bytes) -> Data:
    if upload is not None and upload not in call.client.uploads:
        raise UsageError(f"there is no upload {upload} on this connection")
    received = Upload() if upload is None else call.client.uploads.pop(upload)
    received.add(data)
    return received.finish()


def _as_read(call: Call, path: Path) -> Read | None:
    """A node as this client last had it, by itself or within a directory."""
    reads = call.client.reads.get(call.session, {})
    holders = {path[:depth] for depth in range(len(path) + 1)} & reads.keys()
    at = next((at for at in reversed(reads) if at in holders), None) if holders else None
    if at is None or at == path:
        now = tree.find(call.root, path)
        return reads.get(path) or (Read(now, call.session.reloads) if now else None)
    node = tree.find(reads[at].node, path[len(at) :])
    return Read(node, reads[at].reloads) if node else None


def _premises(call: Call, sources: tuple[str, ...], unchanged: tuple[str, ...]) -> Premises:
    """Fingerprints of values as this client last fetched them, which a later `reload` compares."""
    premises = []
    for text in dict.fromkeys(sources + unchanged):
        path = spelling.parse(text)
        now, read = tree.find(call.root, path), _as_read(call, path)
        if read is None:
            continue
        same = (
            now is not None and now.value is read.node.value and now.children is read.node.children
        )
        try:
            digest = read.digest = read.digest or fingerprint(read.node, path, call.context)
        except SourceChangedError:
            if same:
                raise
            digest = "overwritten"
        is_outdated = read.reloads != call.session.reloads
        must_hold = (text in unchanged or is_outdated) and not same
        if must_hold and (now is None or fingerprint(now, path, call.context) != digest):
            cause = "the file was rewritten" if is_outdated else "it was edited"
            raise ConflictError(f"{text} changed after it was read, as {cause}; read it again")
        premises += [(path, digest)] if now is not None else []
    return Premises(tuple(premises))


def _with_objects(call: Call, path: Path, node: Node, handles: frozenset[str]) -> Node:
    """Replace handles by the objects that they stand for. Anywhere new, that is a copy."""
    value = node.value
    if not (isinstance(value, Scalar) and isinstance(value.value, str) and value.value in handles):
        below = {n: _with_objects(call, (*path, n), c, handles) for n, c in node.children.items()}
        return replace(node, children=below) if below else node
    if value.value not in call.client.opaque:
        raise UsageError(
            f"the object for {spelling.spell(path)} was fetched through another `graftd.open` or "
            "connection; fetch it again, or `cp` it from its file"
        )
    home, original = call.client.opaque[value.value]
    now = tree.find(call.root, path)
    if home != path or now is None or now.value is not original.value:
        original = Renewer().copy(original)
    holds_entries = isinstance(original.value, Container)
    children = original.children if holds_entries else node.children
    return replace(node, value=original.value, children=children)


def _part(root: Node, text: str, node: Node) -> AssignPart:
    """The change that gives `PATH[INDEX]` new values."""
    plain = select.split_index(text)[0]
    path = select.select_one(root, plain)[0]
    if select.only(select.select_parts(root, text), text)[0] != path:
        raise UsageError(f"{text} is also the name of an entry; write \\[ for that one")
    if not isinstance(node.value, Tensor):
        raise UsageError(f"{text} is part of a tensor, so its value must be a dense tensor")
    return AssignPart((path,), text[len(plain) :], node.value)


@edit("put", None, follows=True)
def put(
    call: Call,
    paths: Annotated[list[str], Param("where each value goes")],
    data: Annotated[bytes, Param("the values, or their last piece; base64 in JSON")] = b"",
    upload: Annotated[int | None, Param("earlier pieces, sent with `upload`")] = None,
    dtype: Annotated[str | None, Param("if given, the bytes are one tensor's elements")] = None,
    shape: Annotated[tuple[Size, ...], Param("that tensor's shape")] = (),
    remove: Annotated[tuple[str, ...], Param("nodes to remove in the same step")] = (),
    computed_from: Annotated[
        tuple[str, ...], Param("fetched paths that the values depend on")
    ] = (),
    unchanged: Annotated[tuple[str, ...], Param("refuse if these changed since their fetch")] = (),
    label: Annotated[str | None, Param("what the log shows for this edit")] = None,
    script: Annotated[tuple[str, ...], Param("lines that would make this edit again")] = (),
    freeze: Annotated[tuple[str, ...], Param("tensors whose requires_grad becomes false")] = (),
    unfreeze: Annotated[tuple[str, ...], Param("tensors whose requires_grad becomes true")] = (),
    handles: Annotated[tuple[str, ...], Param("strings that stand for fetched objects")] = (),
) -> None:
    """Set nodes to values from a program.

    Without `dtype`, the bytes are a list of values as `torch.save` or `pickle` writes it, and are
    read as inertly as any file. A tensor that replaces another keeps its ties, its device tag and
    its being a parameter. A dict that is given for a directory updates its entries. A path with an
    index takes a tensor of the same dtype, which is broadcast.
    """
    received, root = _received(call, upload, data), call.root
    if dtype is None:
        entries = tree.entries(read_pickled(received)) if paths else []
        nodes = [Node(node.value, node.children) for _, node in entries]
    elif received.nbytes != prod(shape) * dtypes.ITEM_SIZES[dtypes.parse(dtype)]:
        raise UsageError(
            f"{received.nbytes:,} bytes do not make a {dtype} tensor of shape {list(shape)}"
        )
    else:
        nodes = [Node(dense(received, dtypes.parse(dtype), shape))]
    if len(nodes) != len(paths):
        raise UsageError(f"there are {len(paths)} paths and {len(nodes)} values")
    parts, wholes = [], []
    for text, node in zip(paths, nodes, strict=True):
        if select.split_index(text)[1] is not None:
            parts.append(_part(root, text, node))
            continue
        at = select.destination(root, text)
        wholes.append((at, _with_objects(call, at, node, frozenset(handles)) if handles else node))
    targets = [at for at, _ in wholes]
    removed = [select.select_one(root, text)[0] for text in remove]
    assignments = [*assign.assignments(root, wholes, removed), *parts]
    for flag, texts in ((False, freeze), (True, unfreeze)):
        if tensors := tuple(select.select_one(root, text)[0] for text in texts):
            assignments.append(RequireGrad(tensors, flag))
            targets += tensors
    changes = [_premises(call, computed_from, unchanged), *assignments]
    for change in changes if assignments else ():
        call.edit.apply(change)
    names = [spelling.spell(part.targets[0]) + part.index for part in parts]
    names += map(spelling.spell, targets + removed)
    call.text = spelling.printable(label or f"put {listed(names)}")
    call.script = script or (f"{UNREPEATABLE}{call.text}",)
