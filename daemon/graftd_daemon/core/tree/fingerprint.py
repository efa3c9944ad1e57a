"""Digests of values."""

import hashlib

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import stream
from graftd_daemon.core.tensor.elements import stream_tensor
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Blob
from graftd_protocol import paths
from graftd_protocol.paths import Path


def sha256(tensor: Tensor, label: str, context: ReadContext) -> str:
    """The SHA-256 of a tensor's elements in row-major order, little-endian."""
    digest = hashlib.sha256()
    for chunk in stream_tensor(tensor, label, context):
        digest.update(chunk)
    return digest.hexdigest()


def fingerprint(node: Node, path: Path, context: ReadContext) -> str:
    """A digest of a subtree's names and values, which does not depend on its file."""
    digest = hashlib.sha256()
    for relative, child in tree.walk(node):
        value, label = child.value, paths.spell(path + relative)
        if isinstance(value, Tensor | Encoded):
            settings = value.settings if isinstance(value, Encoded) else ()
            digests = [sha256(part, label, context) for part in value.parts]
            digest.update(ascii((relative, value.dtype, value.shape, settings, digests)).encode())
        elif isinstance(value, Blob):
            for chunk in stream(value.data, label, context):
                digest.update(chunk)
        elif value is not None:
            digest.update(ascii((relative, value.describe())).encode())
    return digest.hexdigest()
