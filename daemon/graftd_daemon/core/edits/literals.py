"""Literals as users type them, and the change that fills a tensor with one."""

import ast
import contextlib
import json
from typing import Any

from msgspec.structs import replace

from graftd_daemon.core import dtypes
from graftd_daemon.core.edits.change import Rewrite
from graftd_daemon.core.tensor import strings
from graftd_daemon.core.tensor.data import Repeated
from graftd_daemon.core.tensor.elements import with_contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.keys import NotLiteralError, to_python
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Blob, Python2String, Scalar
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path

_WORDS = {"true": True, "false": False, "none": None, "null": None}

# In characters. Both parsers hold the GIL, and Python's takes some 500 bytes for a character.
_LONGEST_PYTHON = 200_000
_LONGEST_JSON = 2_000_000


def _parse_long(text: str) -> object:
    if not text.lstrip().startswith(("[", "{", "(", "'", '"', "b'", 'b"')):
        return text
    if len(text) <= _LONGEST_JSON:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    raise UsageError(
        f"a literal may have {_LONGEST_PYTHON:,} characters, or {_LONGEST_JSON:,} as JSON, and "
        f"this has {len(text):,}; give a string with `set -s` or `set --from`, or assign in Python"
    )


def parse(text: str) -> object:
    """Parse a Python or JSON literal. Anything else is a string."""
    if len(text) > _LONGEST_PYTHON:
        return _parse_long(text)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        return float(text)
    try:
        value = ast.literal_eval(text)
        from_python(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        try:
            return json.loads(text) if text.startswith(("[", "{")) else text
        except (ValueError, RecursionError):
            return text
    return value


def holds_text(node: Node | None) -> bool:
    value = node and node.value
    if isinstance(value, Scalar):
        return isinstance(value.value, str)
    return isinstance(value, Python2String) or (isinstance(value, Blob) and value.kind == "str")


def encode(value: object, dtype: str, shape: tuple[int, ...] = ()) -> bytes | None:
    """Encode a number or nested list as `dtype`; None if it would overflow or be cut."""
    import numpy as np

    try:
        with np.errstate(all="ignore"):
            given: Any = np.array(value)
            if given.dtype.kind not in "biufc" or given.shape != shape:
                return None
            if given.dtype.kind == "c" and dtype not in ("complex64", "complex128"):
                return None
            made = given.astype(dtypes.to_numpy(dtype))
            if dtype in dtypes.FLOATS or dtype in ("complex64", "complex128"):
                fits = (np.isfinite(made) == np.isfinite(given)).all()
            else:
                fits = (dtype in dtypes.INTEGERS or dtype == "bool") and (
                    made.tolist() == given.tolist()
                )
    except (ValueError, OverflowError):
        return None
    return bytes(made.tobytes()) if fits else None


class Fill(Rewrite, frozen=True, tag="Fill"):
    """Set a tensor's elements from a number, or from nested lists of its shape."""

    literal: Node
    summary: str

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        try:
            value = to_python(self.literal)
        except NotLiteralError:
            value = None
        if isinstance(tensor, Encoded) and tensor.encoding == strings.STRING and not tensor.shape:
            text = (
                value if isinstance(value, bytes) else str(value).encode("utf-8", "surrogateescape")
            )
            return replace(strings.pack([text], ()), traits=tensor.traits)
        shape = tensor.shape if isinstance(value, list | tuple) else ()
        raw = encode(value, tensor.dtype, shape) if isinstance(tensor, Tensor) else None
        if raw is None or not isinstance(tensor, Tensor):
            raise UsageError(
                f"{paths.spell(path)} is a {tensor.dtype} tensor of shape {list(tensor.shape)}, "
                f"which cannot hold {self.summary}; `rm` it first to put something else there"
            )
        data = Repeated(tensor.nbytes, raw or b"\0")
        return with_contents(tensor, data, tensor.dtype, tensor.shape)

    def describe(self) -> list[str]:
        return [f"fill {paths.spell(path)} with {self.summary}" for path in self.targets]
