"""Values that JSON cannot carry exactly, as objects tagged with `$type`.

Node rejects a bare NaN, rounds integers past 2**53 and reorders integer-like keys. So:

    {"$type": "float", "value": "nan"}          also "inf" and "-inf"
    {"$type": "int", "value": "1180591620717411303424"}
    {"$type": "bytes", "value": "00ff"}         hexadecimal
    {"$type": "str", "value": "eda080"}         a string with a lone surrogate, as hexadecimal
    {"$type": "tuple", "value": [1, 2]}
    {"$type": "complex", "value": [1.0, 2.0]}
    {"$type": "dict", "value": [[key, value], ...]}
"""

from graftd_protocol.errors import UsageError

_EXACT = 1 << 53
_INFINITY = float("inf")


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {"$type": kind, "value": value}


def encode(value: object) -> object:
    if isinstance(value, float):
        return value if abs(value) < _INFINITY else _tagged("float", repr(float(value)))
    if isinstance(value, int):
        if abs(value) <= _EXACT:
            return value
        # Python refuses to print very long integers in decimal.
        return _tagged("int", str(value) if value.bit_length() < 10_000 else hex(value))
    if isinstance(value, str):
        if value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value):
            return value
        return _tagged("str", value.encode("utf-8", "surrogatepass").hex())
    if isinstance(value, bytes | bytearray):
        return _tagged("bytes", value.hex())
    if isinstance(value, complex):
        return _tagged("complex", [encode(value.real), encode(value.imag)])
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return _tagged("tuple", [encode(item) for item in value])
    if isinstance(value, dict):
        return _tagged("dict", [[encode(key), encode(item)] for key, item in value.items()])
    if value is None:
        return None
    raise UsageError(f"a {type(value).__name__} is not a literal value")


def decode(value: object) -> object:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$type" not in value:
        return {key: decode(item) for key, item in value.items()}
    kind, body = value["$type"], value.get("value", "")
    try:
        match kind:
            case "float":
                return float(body)
            case "int":
                return int(body, 0)
            case "bytes":
                return bytes.fromhex(body)
            case "str":
                return bytes.fromhex(body).decode("utf-8", "surrogatepass")
            case "tuple":
                return tuple(map(decode, body))
            case "complex":
                return complex(*(float(str(decode(part))) for part in body))
            case "dict":
                return {decode(key): decode(item) for key, item in body}
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"malformed {kind} value: {error}") from None
    raise UsageError(f"unknown $type {kind!r}")
