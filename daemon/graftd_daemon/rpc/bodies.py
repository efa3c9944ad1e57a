"""Message bodies, in JSON or msgpack."""

import json
import re
from collections.abc import Sized
from itertools import islice
from typing import Any

import msgspec

from graftd_daemon.core.limits import MAX_REQUEST_VALUES
from graftd_protocol import paths
from graftd_protocol.errors import FrameError

_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,[{]', re.DOTALL)


def _count_values(body: bytes, packed: bool) -> None:
    """Refuse a body of too many values: decoding holds the GIL, and each may take 70 bytes."""
    left = MAX_REQUEST_VALUES

    def spend(count: int) -> None:
        nonlocal left
        left -= count
        if left < 0:
            raise FrameError(f"the body holds more than {MAX_REQUEST_VALUES:,} values")

    def drop(container: Sized) -> None:
        spend(len(container) or 1)

    if packed:
        import msgpack

        most = {"max_array_len": left, "max_map_len": left}
        msgpack.unpackb(body, list_hook=drop, object_pairs_hook=drop, strict_map_key=False, **most)
    elif sum(map(body.count, b",[{")) > left:  # some of those may be inside strings
        spend(sum(1 for _ in islice(_JSON_TOKEN.finditer(body), left + 1)))


def decode(body: bytes, packed: bool) -> Any:
    try:
        if len(body) > MAX_REQUEST_VALUES:
            _count_values(body, packed)
        if packed:
            return msgspec.msgpack.decode(body)
        try:
            return msgspec.json.decode(body)
        except msgspec.DecodeError:
            return json.loads(body)  # it takes the lone surrogates of a name that is not UTF-8
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise FrameError(
            f"the body is not valid {'msgpack' if packed else 'JSON'}: {error}"
        ) from None


def can_echo(value: object) -> bool:
    """Whether a value from a request can be sent back, in either encoding."""
    try:
        return value is not None and bool(encode(value, True) and encode(value, False))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return False


def _without_surrogates(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    return "\n".join(map(paths.printable, value.split("\n"))) if isinstance(value, str) else value


def encode(message: object, packed: bool) -> bytes:
    """Encode a message as msgpack or strict JSON, in which a stray NaN becomes null."""
    try:
        return msgspec.msgpack.encode(message) if packed else msgspec.json.encode(message)
    except UnicodeError:
        plain = msgspec.to_builtins(message, builtin_types=(bytes,) if packed else ())
        return encode(_without_surrogates(plain), packed)
