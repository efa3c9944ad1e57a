"""One thing that a check found."""

from typing import Literal

from msgspec import Struct

# damage   data is lost or wrong, or the checkpoint will not load
# warning  suspicious, though some healthy checkpoints are like that
Severity = Literal["damage", "warning"]
Topic = Literal[
    "file",
    "checksum",
    "nan",
    "inf",
    "zeros",
    "index",
    "layers",
    "config",
    "pickle",
    "missing",
    "shape",
    "extra",
    "tokenizer",
    "scale",
    "ranks",
    "variance",
]


class Finding(Struct, omit_defaults=True):
    """For NaN and Inf, `count` is how many there are and `index` is where the first one is."""

    severity: Severity
    kind: Topic
    message: str
    path: str | None = None
    count: int | None = None
    index: list[int] | None = None
