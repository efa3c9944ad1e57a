"""Element types, under torch's names."""

from typing import TYPE_CHECKING, Any

from graftd_protocol.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
FLOATS = frozenset(("float64", "float32", "float16", "bfloat16", *FLOAT8))
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

# Types whose elements are opaque groups of bits, with the type that shows them.
_RAW = {
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), "uint8"),
    "bits16": "uint16",
    "complex32": "uint32",
}

ITEM_SIZES = {
    **dict.fromkeys(("bool", "int8", "uint8", *FLOAT8, *_RAW), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16", "bits16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32", "complex32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}

_ALIASES = {
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    "bf16": "bfloat16",
    "long": "int64",
}


def canonical(name: str) -> str:
    name = name.lower().removeprefix("torch.")
    return _ALIASES.get(name, name)


def parse(name: str) -> str:
    dtype = canonical(name)
    if dtype not in ITEM_SIZES:
        raise UsageError(f"unknown dtype {name!r}; try float32, float16, bfloat16 or int64")
    return dtype


def word_size(dtype: str) -> int:
    """The size of the unit that has a byte order: a complex number has two."""
    return ITEM_SIZES[COMPLEX_PARTS.get(dtype, dtype)]


def to_numpy(dtype: str) -> "np.dtype[Any]":
    import numpy as np

    if dtype == "bfloat16" or dtype in FLOAT8:
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
        return extended
    return np.dtype(_RAW.get(dtype, dtype))
