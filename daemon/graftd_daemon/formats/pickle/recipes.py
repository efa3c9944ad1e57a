"""The names with which torch and NumPy pickle their objects."""

from graftd_daemon.core.values import Symbol

ORDERED_DICT = Symbol("collections", "OrderedDict")
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "QInt8Storage": "qint8",
    "QUInt8Storage": "quint8",
    "QInt32Storage": "qint32",
    "QUInt4x2Storage": "quint4x2",
    "QUInt2x4Storage": "quint2x4",
}
STORAGE_CLASSES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}

# The integers under each quantized type, and how many values share one of them.
QUANTIZED = {
    "qint8": ("int8", 1),
    "quint8": ("uint8", 1),
    "qint32": ("int32", 1),
    "quint4x2": ("uint8", 2),
    "quint2x4": ("uint8", 4),
}

NUMPY_DTYPES = {
    "b1": "bool",
    **{f"i{size}": f"int{8 * size}" for size in (1, 2, 4, 8)},
    **{f"u{size}": f"uint{8 * size}" for size in (1, 2, 4, 8)},
    **{f"f{size}": f"float{8 * size}" for size in (2, 4, 8)},
    **{f"c{size}": f"complex{8 * size}" for size in (8, 16)},
}
NUMPY_CODES = {dtype: code for code, dtype in NUMPY_DTYPES.items()}
