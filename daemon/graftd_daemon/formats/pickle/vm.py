"""Run a pickle's opcodes to build a graph of plain records. No key is ever hashed."""

import codecs
import pickle as op
import re
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from graftd_daemon.core import progress
from graftd_daemon.core.limits import MAX_NODES
from graftd_daemon.core.tensor.data import Data, inline
from graftd_daemon.core.values import Blob, Python2String, Symbol
from graftd_protocol.errors import FormatError, TruncatedError

_WINDOW = 64 << 10
_MARGIN = 300  # more than any opcode with a one-byte length takes
_MOST_ARGUMENTS = 8  # a tuple no longer than this may describe a tensor, which is one node
_LONGEST_LINE = 256 << 20
NO_STATE: Any = object()


@dataclass(slots=True, eq=False, repr=False)
class Pairs:
    """A dict, as keys and values in turn."""

    items: list[Any]


@dataclass(slots=True, eq=False, repr=False)
class Members:
    """A set or frozenset."""

    kind: str
    elements: list[Any]


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """An object: how it would be made, and what would then be put in it."""

    opcode: str  # reduce, newobj, instance or persistent
    function: Any
    args: Any
    kwargs: Any = None
    state: Any = NO_STATE
    elements: list[Any] | None = None
    items: list[Any] | None = None
    form: Hashable = None  # equal for tensors that, as they were made, differ only in their key


class Pickle(NamedTuple):
    root: Any
    protocol: int
    end: int
    shared: set[int]  # the ids of records that are referred to more than once
    persistent: list[Call]


# The width of the length, and the kind of the value that follows it.
_COUNTED = {
    op.SHORT_BINUNICODE[0]: (1, "str"),
    op.BINUNICODE[0]: (4, "str"),
    op.BINUNICODE8[0]: (8, "str"),
    op.SHORT_BINBYTES[0]: (1, "bytes"),
    op.BINBYTES[0]: (4, "bytes"),
    op.BINBYTES8[0]: (8, "bytes"),
    op.BYTEARRAY8[0]: (8, "bytearray"),
    op.SHORT_BINSTRING[0]: (1, "python2"),
    op.BINSTRING[0]: (4, "python2"),
    op.LONG1[0]: (1, "int"),
    op.LONG4[0]: (4, "int"),
}
# From these lengths on a value stays in the file: it is most likely an array's bytes.
_LEFT_IN_FILE = {"str": 16 << 10, "bytes": 1024, "python2": 1024, "bytearray": 0, "int": 1 << 62}
_CONSTANTS = {op.NONE[0]: None, op.NEWTRUE[0]: True, op.NEWFALSE[0]: False, op.EMPTY_TUPLE[0]: ()}
_unpack_u32 = struct.Struct("<I").unpack_from
_unpack_puts = struct.Struct("<7I").unpack

# A tensor as torch.save spells it, once its function, classes and device are in the memo.
_PARTS = {b"int": rb"(?:K.|M..|J....)", b"put": rb"r(....)"}
_PARTS[b"sizes"] = rb"%(int)b\x85|%(int)b{2}\x86|%(int)b{3}\x87|\(%(int)b{4,8}t" % _PARTS
_TENSOR = re.compile(
    rb"h(.\(\(h.h.)X(.)\0\0\0([0-9]{1,20})%(put)bh(.)(%(int)b)t%(put)bQ"  # its storage
    rb"(%(int)b)(%(sizes)b)%(put)b(%(sizes)b)%(put)b"  # offset, shape and strides
    rb"([\x88\x89])h(.)\)R%(put)bt%(put)bR%(put)b" % _PARTS,  # requires_grad, and no hooks
    re.DOTALL,
).match
_PUTS = (4, 7, 10, 12, 15, 16, 17)  # the numbers of its groups
_FIELDS = tuple(number for number in range(1, 18) if number not in _PUTS)


@lru_cache(maxsize=4096)
def _number(opcodes: bytes) -> Any:
    """The integer, or the tuple of them, that some opcodes make."""
    return load(inline(opcodes + op.STOP)).root


def _cut_short() -> TruncatedError:
    return TruncatedError("the file is truncated: its pickle stops before its end")


def _listed(target: Any) -> list[Any]:
    if type(target) is Call:
        target.elements = target.elements or []
        return target.elements
    if type(target) is not list:
        raise TypeError("it appends to something that is not a list")
    return target


class Machine:
    def __init__(self, data: Data, start: int) -> None:
        self.data = data
        self.base = start
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.shared: set[int] = set()
        self.persistent: list[Call] = []
        self.symbols: dict[tuple[str, str], Symbol] = {}
        self.forms: dict[Hashable, Hashable] = {}
        self.protocol = 0
        self.placed = 0  # entries of containers, each of which will be a node

    def held(self) -> int:
        return len(self.stack) + len(self.marks) + len(self.memo)

    def run(self) -> Pickle:
        """Run the pickle. A state dict's opcodes are here, commonest first; `rare` has the rest."""
        stack, marks, memo = self.stack, self.marks, self.memo
        push, pop, task = stack.append, stack.pop, progress.current()
        fetched: set[int] = set()
        window, at, refill_at = b"", 0, 0
        while True:
            if at >= refill_at:
                task.advance()
                if max(self.held(), self.placed) > MAX_NODES:
                    raise FormatError(f"its pickle holds more than {MAX_NODES:,} objects")
                self.base, at = self.base + at, 0
                window = self.data.read(self.base, _WINDOW)
                if not window:
                    raise _cut_short()
                refill_at = _WINDOW - _MARGIN if len(window) == _WINDOW else len(window)
                window += bytes(_MARGIN)
            code = window[at]
            at += 1
            if code == 0x72:  # LONG_BINPUT
                memo[_unpack_u32(window, at)[0]] = stack[-1]
                at += 4
            elif code == 0x4B:  # BININT1
                push(window[at])
                at += 1
            elif code == 0x68:  # BINGET
                if window[at + 1] == 0x28 and (end := self.tensor(window, at - 1, fetched)):
                    at = end
                    continue
                push(memo[window[at]])
                fetched.add(window[at])
                at += 1
            elif code == 0x28:  # MARK
                marks.append(len(stack))
            elif code == 0x74:  # TUPLE
                mark = marks.pop()
                if len(stack) - mark > _MOST_ARGUMENTS:
                    self.placed += len(stack) - mark
                stack[mark:] = (tuple(stack[mark:]),)
            elif code == 0x52:  # REDUCE
                args = pop()
                stack[-1] = Call("reduce", stack[-1], args)
            elif code == 0x86:  # TUPLE2
                second = pop()
                stack[-1] = stack[-1], second
            elif code == 0x58 and (size := _unpack_u32(window, at)[0]) < refill_at - at - 4:
                at += 4 + size  # BINUNICODE, where it lies within the window
                push(window[at - size : at].decode("utf-8", "surrogatepass"))
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code == 0x51:  # BINPERSID
                stack[-1] = Call("persistent", None, (stack[-1],))
                self.persistent.append(stack[-1])
            elif code == 0x94:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif code == 0x71:  # BINPUT
                memo[window[at]] = stack[-1]
                at += 1
            elif code == 0x6A:  # LONG_BINGET
                index = _unpack_u32(window, at)[0]
                push(memo[index])
                fetched.add(index)
                at += 4
            elif code == 0x2E:  # STOP
                self.shared.update(id(memo[index]) for index in fetched)
                return Pickle(pop(), self.protocol, self.base + at, self.shared, self.persistent)
            elif code in _COUNTED:
                at = self.counted(window, at, *_COUNTED[code])
            else:
                at = self.rare(bytes([code]), window, at)

    def tensor(self, window: bytes, at: int, fetched: set[int]) -> int:
        """Run the thirty opcodes of a plain tensor as one step. Give their end, or else 0."""
        found = _TENSOR(window, at, len(window) - _MARGIN)
        if found is None:
            return 0
        lead, size, key, device, count, offset, shape, strides, flag, hooks = found.group(*_FIELDS)
        memo, puts = self.memo, _unpack_puts(b"".join(found.group(*_PUTS)))
        if size[0] != len(key) or min(puts) < 256:  # such a put may replace what it then fetches
            return 0
        indices = lead[0], lead[4], lead[6], device[0], hooks[0]
        fetched.update(indices)
        function, tag, kind, device, hooks = objects = [memo[index] for index in indices]
        form = count, offset, shape, strides, flag, *map(id, objects)
        key, shape, strides = key.decode(), _number(shape), _number(strides)
        identifier = tag, kind, key, device, _number(count)
        stored, empty = Call("persistent", None, (identifier,)), Call("reduce", hooks, ())
        args = stored, _number(offset), shape, strides, flag == op.NEWTRUE, empty
        call = Call("reduce", function, args, form=self.forms.setdefault(form, form))
        memo.update(zip(puts, (key, identifier, shape, strides, empty, args, call), strict=True))
        self.persistent.append(stored)
        self.stack.append(call)
        return found.end()

    def counted(self, window: bytes, at: int, width: int, kind: str) -> int:
        size = int.from_bytes(window[at : at + width], "little")
        at += width
        if self.base + at + size > self.data.nbytes:
            raise _cut_short()
        if size >= _LEFT_IN_FILE[kind]:
            self.stack.append(Blob(self.data.part(self.base + at, size), kind))
            return at + size
        in_window = at + size <= len(window) - _MARGIN
        raw = window[at : at + size] if in_window else self.data.read(self.base + at, size)
        if kind == "str":
            self.stack.append(raw.decode("utf-8", "surrogatepass"))
        elif kind == "int":
            self.stack.append(int.from_bytes(raw, "little", signed=True))
        else:
            self.stack.append(raw if kind == "bytes" else Python2String(raw))
        return at + size

    def line(self, window: bytes, at: int) -> tuple[bytes, int]:
        end = window.find(b"\n", at)
        if end >= 0:
            return window[at:end], end + 1
        size = _WINDOW
        while (end := (text := self.data.read(self.base + at, size)).find(b"\n")) < 0:
            if len(text) < size:
                raise _cut_short()
            if size >= _LONGEST_LINE:
                raise FormatError(f"its pickle has a line of over {_LONGEST_LINE:,} bytes")
            size *= 4
        return text[:end], at + end + 1

    def marked(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def place(self, items: list[Any]) -> list[Any]:
        self.placed += len(items)
        return items

    def pair(self, items: list[Any]) -> None:
        if len(items) % 2:
            raise TypeError("a dict has a key without a value")
        self.placed += len(items) // 2
        target = self.stack[-1]
        target.items = target.items or []
        target.items += items

    def symbol(self, module: Any, name: Any) -> Symbol:
        if type(module) is not str or type(name) is not str:
            raise TypeError("a class is not named by strings")
        if (module, name) not in self.symbols:
            self.symbols[module, name] = Symbol(module, name)
            progress.current().imports.add(f"{module}.{name}")
        return self.symbols[module, name]

    def rare(self, code: bytes, window: bytes, at: int) -> int:
        push = self.stack.append
        match code:
            case op.BININT2:
                push(window[at] | window[at + 1] << 8)
                return at + 2
            case op.BININT:
                push(int.from_bytes(window[at : at + 4], "little", signed=True))
                return at + 4
            case op.BINFLOAT:
                push(struct.unpack_from(">d", window, at)[0])
                return at + 8
            case op.PROTO:
                self.protocol = window[at]
                if self.protocol > 5:
                    raise FormatError(f"it uses pickle protocol {self.protocol}, and 5 is the last")
                return at + 1
            case op.FRAME:
                return at + 8
            case op.GLOBAL | op.INST:
                module, at = self.line(window, at)
                name, at = self.line(window, at)
                symbol = self.symbol(module.decode(), name.decode())
                push(symbol if code == op.GLOBAL else Call("instance", symbol, (*self.marked(),)))
                return at
        if code in b"IFLSVPpg":
            text, at = self.line(window, at)
            self.textual(code, text)
        else:
            self.structural(code)
        return at

    def textual(self, code: bytes, text: bytes) -> None:
        push = self.stack.append
        match code:
            case op.INT:
                push(text == b"01" if text in (b"00", b"01") else int(text))
            case op.LONG:
                push(int(text.removesuffix(b"L")))
            case op.FLOAT:
                push(float(text))
            case op.STRING:
                raw = text[1:-1].decode("unicode_escape").encode("latin-1")
                push(Python2String(raw) if len(raw) < 1024 else Blob(inline(raw), "python2"))
            case op.UNICODE:
                push(codecs.decode(text, "raw_unicode_escape"))
            case op.PERSID:
                push(Call("persistent", None, (text.decode("ascii"),)))
                self.persistent.append(self.stack[-1])
            case op.PUT:
                self.memo[int(text) & 0xFFFFFFFF] = self.stack[-1]
            case _:
                push(self.memo[int(text)])
                self.shared.add(id(self.stack[-1]))

    def structural(self, code: bytes) -> None:
        stack = self.stack
        push, pop = stack.append, stack.pop
        match code:
            case op.TUPLE1:
                push((pop(),))
            case op.TUPLE3:
                push((pop(), pop(), pop())[::-1])
            case op.EMPTY_DICT | op.DICT:
                items = self.marked() if code == op.DICT else []
                push(Pairs([]))
                self.pair(items)
            case op.EMPTY_LIST | op.LIST:
                push(self.place(self.marked()) if code == op.LIST else [])
            case op.SETITEM | op.SETITEMS:
                items = self.marked() if code == op.SETITEMS else [pop(), pop()][::-1]
                self.pair(items)
            case op.APPEND | op.APPENDS:
                items = self.marked() if code == op.APPENDS else [pop()]
                _listed(stack[-1]).extend(self.place(items))
            case op.BUILD:
                state = pop()
                if type(stack[-1]) is not Call or stack[-1].state is not NO_STATE:
                    raise TypeError("it sets the state of something that takes none")
                stack[-1].state = state
            case op.NEWOBJ | op.NEWOBJ_EX:
                kwargs, args = pop() if code == op.NEWOBJ_EX else None, pop()
                push(Call("newobj", pop(), args, kwargs))
            case op.OBJ:
                function, *rest = self.marked()
                push(Call("instance", function, tuple(rest)))
            case op.STACK_GLOBAL:
                name = pop()
                push(self.symbol(pop(), name))
            case op.EMPTY_SET:
                push(Members("set", []))
            case op.FROZENSET:
                push(Members("frozenset", self.place(self.marked())))
            case op.ADDITEMS:
                items = self.marked()
                stack[-1].elements.extend(self.place(items))
            case op.POP:
                (self.marks if self.marks and self.marks[-1] == len(stack) else stack).pop()
            case op.POP_MARK:
                self.marked()
            case op.DUP:
                push(stack[-1])
                self.shared.add(id(stack[-1]))
            case op.EXT1 | op.EXT2 | op.EXT4 | op.NEXT_BUFFER | op.READONLY_BUFFER:
                raise FormatError("its pickle refers to data that is kept outside the file")
            case _:
                raise ValueError(f"{code!r} is not an opcode")


def load(data: Data, start: int = 0) -> Pickle:
    return finish(Machine(data, start))


def finish(machine: Machine) -> Pickle:
    """Run a machine, and report what stops it as damage."""
    try:
        return machine.run()
    except (IndexError, KeyError):
        reason = "it refers to an object that it has not made"
    except (ValueError, TypeError, AttributeError) as error:
        reason = str(error)
    raise FormatError(f"its pickle is damaged after byte {machine.base:,}: {reason}")
