"""Message bodies, in JSON or msgpack."""

import json
from typing import Any

import msgspec

from graftd_protocol import paths
from graftd_protocol.errors import FrameError


def decode(body: bytes, packed: bool) -> Any:
    try:
        if packed:
            return msgspec.msgpack.decode(body)
        try:
            return msgspec.json.decode(body)
        except msgspec.DecodeError:
            return json.loads(
                body
            )  # which takes the lone surrogates of a file name that is not UTF-8
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise FrameError(
            f"the body is not valid {'msgpack' if packed else 'JSON'}: {error}"
        ) from None


def _without_surrogates(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    return "\n".join(map(paths.printable, value.split("\n"))) if isinstance(value, str) else value


def encode(message: object, packed: bool) -> bytes:
    """Strict JSON: results tag what it cannot hold, and a stray NaN becomes null."""
    try:
        return msgspec.msgpack.encode(message) if packed else msgspec.json.encode(message)
    except UnicodeError:
        plain = msgspec.to_builtins(message, builtin_types=(bytes,) if packed else ())
        return encode(_without_surrogates(plain), packed)
