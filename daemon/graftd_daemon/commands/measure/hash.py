"""`hash`: a digest of each tensor's values."""

from functools import partial
from typing import Any

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Here, Record, Result, query
from graftd_daemon.core import progress
from graftd_daemon.core.edits import conventions
from graftd_daemon.core.tensor.encoding import decoded
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import keys, select
from graftd_daemon.core.tree.fingerprint import sha256
from graftd_protocol import paths, wire


class Digest(Record, kw_only=True):
    """`key` is the container keys from the root. A sparse or quantized tensor has `denseSha256`."""

    path: str
    key: list[Any]
    dtype: str
    shape: list[int] | None  # None for an HDF5 dataset that has no dataspace
    sha256: str | None
    dense_sha256: str | None = None


class Digests(Result, kw_only=True):
    tensors: list[Digest]


@query("hash", "Measure", "hash model/fc")
def hash_tensors(call: Call, path: Here = "/") -> Digests:
    """Print each tensor's SHA-256, which does not depend on the format or the layout.

    It is taken over the elements in row-major order, little-endian.
    """
    found = select.select_tensors(call.root, path)
    if path == "/":  # a format's own tensors, such as TensorFlow's object graph
        extras = (item for item in call.root.children.items() if item[1].slot.role == "annotation")
        found += [((name,), n.value) for name, n in extras if isinstance(n.value, Encoded)]
    stored_keys = conventions.of(call.root).stored_keys
    distinct = {tensor.tie: (keys.label(call.root, at), decoded(tensor)) for at, tensor in found}
    work = {tie: (tensor, label) for tie, (label, tensor) in distinct.items() if tensor}
    progress.current().begin("hashing", sum(tensor.nbytes for tensor, _ in work.values()))
    digests = dict(
        zip(
            work,
            call.context.run([partial(sha256, *item) for item in work.values()]),
            strict=True,
        )
    )
    return Digests(
        tensors=[
            Digest(
                path=paths.spell(at),
                key=[wire.encode(key) for key in stored_keys(keys.keys_along(call.root, at))],
                dtype=paths.printable(tensor.dtype),
                shape=None if getattr(tensor, "encoding", "") == "null" else list(tensor.shape),
                sha256=digests[tensor.tie] if isinstance(tensor, Tensor) else None,
                dense_sha256=None if isinstance(tensor, Tensor) else digests.get(tensor.tie),
            )
            for at, tensor in found
        ]
    )
