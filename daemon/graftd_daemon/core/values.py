"""What a node can hold, apart from tensors."""

from graftd_daemon.core.stored import Stored, fresh
from graftd_daemon.core.tensor.data import Data


class Value(Stored, frozen=True, tag="Value"):
    """What a node holds. A format may add kinds of leaf, which these two methods show."""

    def type_label(self) -> str:
        return type(self).__name__.lower()

    def describe(self) -> str:
        return f"<{self.type_label()}>"


class Scalar(Value, frozen=True, tag="Scalar"):
    """None, a bool, a number, a string or bytes."""

    value: bool | int | float | complex | str | bytes | None

    def type_label(self) -> str:
        return "None" if self.value is None else type(self.value).__name__

    def describe(self) -> str:
        if isinstance(self.value, int) and self.value.bit_length() > 10_000:
            return f"<an integer of {self.value.bit_length():,} bits>"
        return repr(self.value)


class Python2String(Value, frozen=True, tag="Python2String"):
    """A Python 2 string: text or bytes, depending on the encoding that a loader is given."""

    raw: bytes

    @property
    def text(self) -> str:
        return self.raw.decode("utf-8", "backslashreplace")

    def type_label(self) -> str:
        return "str"

    def describe(self) -> str:
        return repr(self.text)


class Blob(Value, frozen=True, tag="Blob"):
    """A long string or bytes value that stays in its file."""

    data: Data
    kind: str  # "bytes", "bytearray", "str" (UTF-8) or "python2"

    def type_label(self) -> str:
        return "str" if self.kind == "python2" else self.kind

    def describe(self) -> str:
        return f"<{self.type_label()} of {self.data.nbytes:,} bytes>"


class NumpyScalar(Value, frozen=True, tag="NumpyScalar"):
    dtype: str
    raw: bytes
    package: str

    def item(self) -> object:
        import numpy as np

        return np.frombuffer(self.raw, self.dtype)[0].item()

    def type_label(self) -> str:
        return f"numpy.{self.dtype}"

    def describe(self) -> str:
        import numpy as np

        return str(np.frombuffer(self.raw, self.dtype)[0])


class Symbol(Value, frozen=True, tag="Symbol"):
    """The name of a class or function. It is never imported."""

    module: str
    name: str

    def type_label(self) -> str:
        return "global"

    def describe(self) -> str:
        return f"{self.module}.{self.name}"


class Reference(Value, frozen=True, tag="Reference"):
    """A link back to the enclosing container of this identity, which keeps the tree finite."""

    identity: int

    def describe(self) -> str:
        return "<reference to an enclosing object>"


class Container(Value, frozen=True, tag="Container"):
    """A dict, list or object. The children of its node are its entries."""

    kind: str  # dict, list, tuple, object, module; or set, frozenset and call, shown as leaves
    identity: int
    separator: str | None = None  # keys split here into virtual directories
    type_name: str = ""
    recipe: Stored | None = None  # what its format needs to write it back
    irregular: bool = False  # some name is not its key's plain spelling, so keys may collide
    fixed_length: bool = False
    text_only: bool = False

    @property
    def is_sequence(self) -> bool:
        return self.kind in ("list", "tuple", "set", "frozenset", "call")

    @property
    def is_directory(self) -> bool:
        return self.kind not in ("set", "frozenset", "call")

    def type_label(self) -> str:
        return self.type_name or self.kind


def new_dict(separator: str | None = ".") -> Container:
    return Container("dict", fresh(), separator)
