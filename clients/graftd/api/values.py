"""Python values to and from a session. torch is imported only if a tensor is among them."""

import io
import operator
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from graftd.api.result import Result
from graftd.transport.attachment import Attachment
from graftd_protocol import wire
from graftd_protocol.errors import Error, UsageError
from graftd_protocol.errors import HandleError as HandleError

_PIECE_BYTES = 8 << 20


class Reference:
    """A stand-in for a node of the session, with no value of its own."""


class Opaque:
    """An object of a class that the checkpoint names. It is described, and never built.

    It can be assigned back to the checkpoint that it was fetched from.
    """

    def __init__(self, description: str, handle: str | None = None) -> None:
        self.description = description
        self._handle = handle

    def __deepcopy__(self, memo: object) -> "Opaque":
        return self

    def __repr__(self) -> str:
        return self.description

    def __reduce__(self) -> Any:
        raise UsageError(f"{self.description} stands for an object, and cannot be stored; use `cp`")


def _decode(value: Any, tensor: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    kind, body = value["$type"], value["value"]
    if kind in ("tensor", "encoded"):
        return tensor(value)
    if kind == "dict":
        return {_decode(key, tensor): _decode(item, tensor) for key, item in body}
    if kind == "tuple":
        return tuple(_decode(item, tensor) for item in body)
    if kind == "opaque":
        # A quantized module needs its dtype.
        if body.startswith("torch.") and "torch" in sys.modules:
            torch = sys.modules["torch"]
            if isinstance(known := vars(torch).get(body[6:]), torch.dtype | torch.qscheme):
                return known
        return Opaque(body, value.get("handle"))
    return wire.decode(value)


def fetch(
    attachment: Attachment,
    path: str,
    state_dict: bool = False,
    device: Any = None,
    alias: bool = False,
    fetched_paths: set[str] | None = None,
) -> Any:
    params = {"path": path, "stateDict": state_dict}
    receiver: Any = None
    if device is not None:
        from graftd.api.device_fetch import fetch_to

        fetched, receiver = fetch_to(attachment, params, device, alias)
    elif (fetched := attachment.ask("fetch", params))["views"]:
        from graftd.api.tensors import Receiver

        receiver = Receiver(fetched, None, alias)
    if fetched_paths is not None:
        fetched_paths.add(fetched["path"])

    def tensor(described: Any) -> Any:
        from graftd.api.tensors import Receiver

        return (receiver or Receiver(fetched, None, alias)).build(described)  # meta has no bytes

    value = _decode(fetched["value"], tensor)
    if state_dict:
        value = OrderedDict(value)
        if fetched["metadata"]:
            vars(value)["_metadata"] = OrderedDict(_decode(fetched["metadata"], tensor))
    return value


def digest(value: Any) -> object:
    """A digest to compare a value by, to see changes made in place. NaN equals NaN."""
    if isinstance(value, Reference):
        return id(value)
    if isinstance(value, list | tuple):
        return type(value), [digest(item) for item in value]
    if isinstance(value, dict):
        return [(repr(key), digest(item)) for key, item in value.items()]
    if type(value).__module__.partition(".")[0] in ("torch", "numpy") and hasattr(value, "shape"):
        from graftd.api.tensors import tensor_digest

        return tensor_digest(value)
    return type(value), repr(value)


class _Uploader(io.RawIOBase):
    def __init__(self, attachment: Attachment) -> None:
        self.pending = bytearray()
        self.upload: int | None = None
        self._attachment = attachment

    def write(self, piece: Any) -> int:
        view = memoryview(piece).cast("B") if memoryview(piece).nbytes else memoryview(b"")
        for start in range(0, len(view), _PIECE_BYTES):
            self.pending += view[start : start + _PIECE_BYTES]
            if len(self.pending) >= _PIECE_BYTES:
                params = {"data": bytes(self.pending), "upload": self.upload}
                self.upload = self._attachment.call("graftd/upload", params)["upload"]
                self.pending.clear()
        return len(view)


def _with_handles(value: Any, handles: list[str], within: tuple[int, ...] = ()) -> Any:
    """Replace each `Opaque` by its handle. What holds none is returned as it is."""
    if isinstance(value, Opaque) and value._handle:
        handles.append(value._handle)
        return value._handle
    value = dict(value) if isinstance(value, Result) else value
    if type(value) not in (dict, OrderedDict, list, tuple) or id(value) in within:
        return value
    is_dict = isinstance(value, dict)
    items = value.values() if is_dict else value
    new = [_with_handles(item, handles, (*within, id(value))) for item in items]
    if all(map(operator.is_, items, new)):
        return value
    return type(value)(zip(value, new, strict=True) if is_dict else new)


def put(
    attachment: Attachment,
    values: dict[str, Any],
    remove: Sequence[str] = (),
    computed_from: Sequence[str] = (),
    unchanged: Sequence[str] = (),
    label: str | None = None,
    script: Sequence[str] = (),
    requires_grad: dict[str, bool] | None = None,
) -> dict[str, Any]:
    """Set and remove nodes as one edit, and return the protocol's result."""
    flags = (requires_grad or {}).items()
    attachment.open()
    uploader, handles = _Uploader(attachment), list[str]()
    try:
        sent = _with_handles(list(values.values()), handles)
        if "torch" in sys.modules:
            from graftd.api.tensors import save

            save(sent, uploader)
        else:
            pickle.dump(sent, uploader, protocol=4)
    except Error:
        raise
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
        raise UsageError(f"that value cannot be stored in a checkpoint: {error}") from None
    params = {
        "paths": list(values),
        "data": bytes(uploader.pending),
        "upload": uploader.upload,
        "remove": list(remove),
        "computedFrom": list(computed_from),
        "unchanged": list(unchanged),
        "label": label,
        "script": list(script),
        "freeze": [path for path, flag in flags if not flag],
        "unfreeze": [path for path, flag in flags if flag],
        "handles": handles,
    }
    result: dict[str, Any] = attachment.ask("put", params)
    attachment.find_footing()
    return result
