"""Codes narrower than a float: unpacking them, and looking up what they stand for."""

from functools import cache
from typing import Any

from graftd_daemon.encodings.float4 import VALUES
from graftd_protocol.errors import FormatError


def unpacked(words: Any, bits: int, count: int) -> Any:
    """The first `count` codes of each row, which is one little-endian run of bits, as uint8."""
    import numpy as np

    raw = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return raw[:, :count]
    if bits == 4:
        wide = raw.astype("<u2")
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)[:, :count]
    byte, shift = np.divmod(np.arange(count) * bits, 8)
    following = np.minimum(byte + 1, raw.shape[1] - 1)
    pairs = raw.take(byte, axis=1) | raw.take(following, axis=1).astype(np.uint16) << 8
    return (pairs >> shift.astype(np.uint16) & (1 << bits) - 1).astype(np.uint8)


def looked_up_pairs(packed: Any, table: Any, high_first: bool = False) -> Any:
    """The float32 values of bytes that each hold two indices into a table of 16."""
    import numpy as np

    low, high = np.tile(table, 16), np.repeat(table, 16)
    both = np.stack([high, low] if high_first else [low, high], 1).astype(np.float32)
    return both.view(np.uint64).ravel().take(packed.view(np.uint8), mode="wrap").view(np.float32)


def float4_values(packed: Any) -> Any:
    return looked_up_pairs(packed, VALUES)


def float4_levels() -> Any:
    import numpy as np

    return np.array(VALUES, np.float32)


def integers(bits: int) -> Any:
    """What unsigned codes stand for."""
    import numpy as np

    return np.arange(1 << bits, dtype=np.float32)


@cache
def byte_values(dtype: Any) -> Any:
    """What each byte stands for, in a dtype of one byte."""
    import numpy as np

    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def as_floats(numbers: Any) -> Any:
    """A new float32 array. Float8 is looked up, which is several times faster than converting."""
    import numpy as np

    if numbers.dtype.name.startswith("float8"):
        return byte_values(numbers.dtype).take(numbers.view(np.uint8), mode="wrap")
    return numbers.astype(np.float32)


def powers_of_two(exponents: Any) -> Any:
    """The scales that E8M0 bytes stand for. 255 is that type's NaN."""
    import ml_dtypes
    import numpy as np

    return as_floats(exponents.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu))


def checked_groups(groups: Any, count: int) -> Any:
    """A `g_idx`, which says which of `count` scales each column takes."""
    if groups.min() < 0 or groups.max() >= count:
        raise FormatError(
            f"a quantized weight's g_idx is damaged: it names groups outside 0 to {count - 1}"
        )
    return groups
