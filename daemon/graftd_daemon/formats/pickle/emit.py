"""The opcodes for plain values. Wherever it can, this keeps to those that `weights_only` takes."""

import pickle as op
import struct
from _compat_pickle import NAME_MAPPING
from collections.abc import Iterator
from typing import NamedTuple

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, inline, stream
from graftd_daemon.core.values import Blob, Python2String, Symbol
from graftd_daemon.formats.pickle import latin1

# Python only translates these old names while it reads protocols below 3.
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "exceptions": "builtins"}
_RENAMED: dict[tuple[str, str], tuple[str, str]] = NAME_MAPPING
_ENCODE = Symbol("_codecs", "encode")
_STREAM_FROM = 4096


class _Latin1Text(NamedTuple):
    data: Data
    nbytes: int


class Emitter:
    def __init__(self, protocol: int) -> None:
        self.protocol = max(protocol, 2)
        self.out = bytearray()
        self.needs = self.protocol
        self._pieces: list[bytearray | Data | _Latin1Text] = [self.out]
        self._memo_size = 0
        self._shared: dict[object, bytes] = {}

    @property
    def nbytes(self) -> int:
        sizes = (len(p) if isinstance(p, bytearray) else p.nbytes for p in self._pieces)
        return 3 + sum(sizes)

    def chunks(self, context: ReadContext) -> Iterator[bytes | memoryview]:
        yield op.PROTO + bytes([self.needs])
        for piece in self._pieces:
            if isinstance(piece, bytearray):
                yield memoryview(piece)
            elif isinstance(piece, _Latin1Text):
                yield from latin1.encoded(piece.data)
            else:
                yield from stream(piece, "an array in the pickle", context)
        yield op.STOP

    def _stream(self, piece: Data | _Latin1Text) -> None:
        if isinstance(piece, Data) and piece.nbytes < _STREAM_FROM:
            self.out += piece.read()
        else:
            self.out = bytearray()
            self._pieces += piece, self.out

    def require(self, protocol: int) -> None:
        self.needs = max(self.needs, protocol)

    def remember(self) -> bytes:
        """Memoize the top of the stack, and return the opcode that fetches it."""
        index, self._memo_size = self._memo_size, self._memo_size + 1
        if index < 256:
            self.out += op.BINPUT + bytes([index])
            return op.BINGET + bytes([index])
        packed = index.to_bytes(4, "little")
        self.out += op.LONG_BINPUT + packed
        return op.LONG_BINGET + packed

    def _length(self, short: bytes, long: bytes, nbytes: int) -> None:
        if nbytes >> 32:
            self.require(4)
        self.out += (
            long + struct.pack("<Q", nbytes) if nbytes >> 32 else short + struct.pack("<I", nbytes)
        )

    def text(self, text: str) -> None:
        encoded = text.encode("utf-8", "surrogatepass")
        self._length(op.BINUNICODE, op.BINUNICODE8, len(encoded))
        self.out += encoded

    def common_text(self, text: str) -> None:
        if text in self._shared:
            self.out += self._shared[text]
        else:
            self.text(text)
            self._shared[text] = self.remember()

    def symbol(self, symbol: Symbol) -> None:
        key = module, name = symbol.module, symbol.name
        if key in self._shared:
            self.out += self._shared[key]
            return
        if self.protocol >= 3:
            module, name = _RENAMED.get(key, (_RENAMED_MODULES.get(module, module), name))
        if "." in name or "\n" in module + name or not (module + name).isprintable():
            self.require(4)
            self.text(module)
            self.text(name)
            self.out += op.STACK_GLOBAL
        else:
            self.out += op.GLOBAL + f"{module}\n{name}\n".encode()
        self._shared[key] = self.remember()

    def integer(self, number: int) -> None:
        if 0 <= number < 256:
            self.out += op.BININT1 + bytes([number])
        elif 0 <= number < 65536:
            self.out += op.BININT2 + number.to_bytes(2, "little")
        elif -(1 << 31) <= number < 1 << 31:
            self.out += op.BININT + number.to_bytes(4, "little", signed=True)
        else:
            raw = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
            short = len(raw) < 256
            self.out += (
                op.LONG1 + bytes([len(raw)]) if short else op.LONG4 + struct.pack("<I", len(raw))
            )
            self.out += raw

    def python2_string(self, data: Data) -> None:
        size = data.nbytes
        short = size < 256
        self.out += (
            op.SHORT_BINSTRING + bytes([size]) if short else op.BINSTRING + struct.pack("<I", size)
        )
        self._stream(data)

    def long_text(self, data: Data | _Latin1Text) -> None:
        self._length(op.BINUNICODE, op.BINUNICODE8, data.nbytes)
        self._stream(data)

    def binary(self, data: Data) -> None:
        if self.protocol >= 3:
            self._length(op.BINBYTES, op.BINBYTES8, data.nbytes)
            self._stream(data)
            return
        self.symbol(_ENCODE)
        if isinstance(data, latin1.Latin1):
            self.long_text(data.text)
        elif data.nbytes < _STREAM_FROM:
            self.text(data.read().decode("latin-1"))
        else:
            self.long_text(_Latin1Text(data, sum(map(len, latin1.encoded(data)))))
        self.common_text("latin1")
        self.out += op.TUPLE2 + op.REDUCE

    def _blob(self, blob: Blob) -> None:
        if blob.kind == "bytearray":
            self.symbol(Symbol("__builtin__", "bytearray"))
            self.binary(blob.data)
            self.out += op.TUPLE1 + op.REDUCE
        else:
            emit = {"str": self.long_text, "python2": self.python2_string}
            emit.get(blob.kind, self.binary)(blob.data)

    def literal(self, value: object) -> None:
        """Emit a scalar, a blob, a symbol, or a tuple, list or dict of them."""
        if value is None or isinstance(value, bool):
            self.out += op.NONE if value is None else op.NEWTRUE if value else op.NEWFALSE
        elif isinstance(value, int):
            self.integer(value)
        elif isinstance(value, str):
            self.text(value)
        elif isinstance(value, tuple | list):
            self.out += op.MARK if isinstance(value, tuple) else op.EMPTY_LIST + op.MARK
            for item in value:
                self.literal(item)
            self.out += op.TUPLE if isinstance(value, tuple) else op.APPENDS
        elif isinstance(value, float):
            self.out += op.BINFLOAT + struct.pack(">d", value)
        elif isinstance(value, bytes):
            self.binary(inline(value))
        elif isinstance(value, complex):
            self.call(Symbol("__builtin__", "complex"), value.real, value.imag)
        elif isinstance(value, Symbol):
            self.symbol(value)
        elif isinstance(value, Python2String):
            self.python2_string(inline(value.raw))
        elif isinstance(value, Blob):
            self._blob(value)
        else:
            assert isinstance(value, dict)
            self.out += op.EMPTY_DICT + op.MARK
            for part in (part for pair in value.items() for part in pair):
                self.literal(part)
            self.out += op.SETITEMS

    def call(self, function: Symbol, *args: object) -> None:
        self.symbol(function)
        self.literal(args)
        self.out += op.REDUCE


def dumps(value: object, protocol: int) -> bytes:
    emitter = Emitter(protocol)
    emitter.literal(value)
    return b"".join(emitter.chunks(ReadContext()))
