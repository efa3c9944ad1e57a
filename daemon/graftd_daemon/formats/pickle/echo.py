"""Write a part of a pickle back as it was read, without knowing what it means."""

import pickle as op
from typing import Any

from graftd_daemon.formats.pickle.emit import Emitter
from graftd_daemon.formats.pickle.vm import NO_STATE, Call, Members, Pairs
from graftd_protocol.errors import FormatError


class Echo:
    """Emits the records that `vm.load` makes. What they shared is still shared."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._written: dict[int, bytes] = {}

    def emit(self, raw: Any) -> None:
        emitter = self._emitter
        if id(raw) in self._written:
            emitter.out += self._written[id(raw)]
        elif isinstance(raw, tuple | list | Pairs | Members | Call):
            self._create(raw)
            self._written[id(raw)] = emitter.remember()
            self._fill(raw)
        else:
            emitter.literal(raw)

    def _marked(self, items: Any, closing: bytes) -> None:
        self._emitter.out += op.MARK
        for item in items:
            self.emit(item)
        self._emitter.out += closing

    def _create(self, raw: Any) -> None:
        if isinstance(raw, tuple):
            self._marked(raw, op.TUPLE)
        elif isinstance(raw, list | Pairs):
            self._emitter.out += op.EMPTY_LIST if isinstance(raw, list) else op.EMPTY_DICT
        elif isinstance(raw, Members) and raw.kind == "set":
            self._emitter.out += op.EMPTY_SET
        elif isinstance(raw, Members):
            self._marked(raw.elements, op.FROZENSET)
        elif raw.opcode == "persistent":
            raise FormatError("its pickle refers to data that is kept outside the file")
        elif raw.opcode == "instance":
            self._marked((raw.function, *raw.args), op.OBJ)
        else:
            self.emit(raw.function)
            self.emit(raw.args)
            if raw.kwargs is not None:
                self.emit(raw.kwargs)
                self._emitter.out += op.NEWOBJ_EX
            else:
                self._emitter.out += op.REDUCE if raw.opcode == "reduce" else op.NEWOBJ

    def _fill(self, raw: Any) -> None:
        if isinstance(raw, list):
            self._marked(raw, op.APPENDS)
        if isinstance(raw, Members) and raw.kind == "set":
            self._marked(raw.elements, op.ADDITEMS)
        if isinstance(raw, Call) and raw.elements:
            self._marked(raw.elements, op.APPENDS)
        if isinstance(raw, Pairs | Call) and raw.items:
            self._marked(raw.items, op.SETITEMS)
        if isinstance(raw, Call) and raw.state is not NO_STATE:
            self.emit(raw.state)
            self._emitter.out += op.BUILD
