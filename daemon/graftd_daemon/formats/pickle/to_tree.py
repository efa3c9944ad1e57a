"""From a pickle's raw graph to a tree."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import progress, tree
from graftd_daemon.core.construction import Construction
from graftd_daemon.core.limits import MAX_DEPTH, MAX_NODES
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.tensor import Encoded, Storage, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import Entry, build, nested, sequence
from graftd_daemon.core.tree.node import ITEM, Node, Slot
from graftd_daemon.core.values import (
    Blob,
    Container,
    Python2String,
    Reference,
    Scalar,
    Symbol,
    Value,
)
from graftd_daemon.formats.pickle import omegaconf
from graftd_daemon.formats.pickle.known_calls import Recogniser, StorageId, name_of, text
from graftd_daemon.formats.pickle.recipes import MODULE_TABLES
from graftd_daemon.formats.pickle.vm import NO_STATE, Call, Members, Pairs, Pickle
from graftd_protocol.errors import FormatError

Storages = Callable[[Call], tuple[Storage, StorageId] | None]

_HIDDEN = Slot(hidden=True)
_PYTHON2 = Slot(python2=True)
_DICT_CLASSES = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_READ_TEXT_BELOW = 1 << 20


class _Lifted(NamedTuple):
    node: Node
    size: int  # nodes below it, a shared one counted every time it appears
    tensors: int
    height: int


class _Lifter:
    def __init__(self, pickle: Pickle, storages: Storages) -> None:
        self.shared = pickle.shared
        self.storages = storages
        self.finished: dict[int, _Lifted] = {}
        self.enclosing: dict[int, int] = {}
        self.size = self.tensors = self.depth = self.deepest = 0
        self.has_configs = False
        self.task = progress.current()
        self.recogniser = Recogniser(self.lift, storages)

    def lift(self, raw: Any) -> Node:
        self.size += 1
        if not self.size % 4096:  # one list may hold millions
            self.task.advance()
            self.reach(self.depth)
        kind = type(raw)
        if kind not in (Call, tuple, Pairs, list, Members):
            return Node(_atom(raw))
        key = id(raw)
        is_alone = kind is Call and raw.form and key not in self.shared
        if is_alone and self.depth < self.deepest and (tensor := self.recogniser.repeated(raw)):
            self.tensors += 1
            return Node(tensor)
        if key in self.enclosing:
            return Node(Reference(self.enclosing[key]))
        if key in self.finished:
            node, size, tensors, height = self.finished[key]
            self.size, self.tensors = self.size + size, self.tensors + tensors
            self.reach(self.depth + height)
            return node
        size, tensors, deepest = self.size, self.tensors, self.deepest
        self.depth += 1
        self.deepest = 0
        self.reach(self.depth)
        identity = self.enclosing[key] = fresh()
        node = self.call(raw, identity) if kind is Call else self.builtin(raw, identity)
        del self.enclosing[key]
        self.depth -= 1
        if key in self.shared:
            counts = self.size - size, self.tensors - tensors, self.deepest - self.depth
            self.finished[key] = _Lifted(node, *counts)
        self.deepest = max(deepest, self.deepest)
        return node

    def reach(self, depth: int) -> None:
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise FormatError(f"it is nested more than {MAX_DEPTH:,} levels deep")
        if self.size > MAX_NODES:
            raise FormatError(f"it expands to more than {MAX_NODES:,} nodes")

    def builtin(self, raw: Any, identity: int) -> Node:
        self.task.advance()
        if type(raw) is Pairs:
            return build(Container("dict", identity, "."), self.entries(raw.items))
        if type(raw) is Members:
            members = [self.lift(member) for member in raw.elements]
            return sequence(Container(raw.kind, identity), members, _HIDDEN)
        return sequence(Container(type(raw).__name__, identity), [self.lift(item) for item in raw])

    def entries(self, items: list[Any], role: str = "") -> list[Entry]:
        plain, python2 = (Slot(role), Slot(role, python2=True)) if role else (ITEM, _PYTHON2)
        entries: list[Entry] = []
        for key, raw in zip(items[::2], items[1::2], strict=True):
            if type(key) is str:
                entries.append(nested(key, self.lift(raw), plain))
            elif type(key) is Python2String and key.text.encode() == key.raw:
                entries.append(nested(key.text, self.lift(raw), python2))
            else:
                slot = Slot(role, key=self.lift(key))
                entries.append(nested("", self.lift(raw), slot))
        return entries

    def part(self, role: str, raw: Any, hidden: bool = True) -> Entry:
        """A whole part of an object. It is hidden, unless that would hide a tensor."""
        before = self.tensors
        node = self.lift(raw)
        return nested(f"__{role}__", node, Slot(role, hidden and self.tensors == before))

    def call(self, call: Call, identity: int) -> Node:
        if type(call.args) is not tuple:
            raise FormatError("its pickle is damaged: a call's arguments are not a tuple")
        value = self.recogniser.value(call)
        if value is not None:
            self.tensors += isinstance(value, Tensor | Encoded)
            return Node(value)
        if kind := _legacy_class(call):
            return Node(kind)
        call.function = _legacy_class(call.function) or call.function
        name, args, items = name_of(call), call.args, call.items
        if name.endswith("._reconstructor") and args:
            name = name_of(args[0])
        self.has_configs = self.has_configs or name.startswith("omegaconf.")
        recipe = Construction(call.opcode, call.function if name_of(call) else None)
        if (
            name == "collections.Counter"
            and len(args) == 1
            and type(args[0]) is Pairs
            and not items
        ):
            recipe, items, args = replace(recipe, items_are_argument=True), args[0].items, ()
        elif name == "collections.OrderedDict" and len(args) == 1 and _is_pair_list(args[0]):
            items, args = [part for pair in args[0] for part in pair] + (items or []), ()
        parts = (
            [] if name_of(call) or call.function is None else [self.part("function", call.function)]
        )
        parts += [] if call.kwargs is None else [self.part("kwargs", call.kwargs)]
        if items is None and call.elements is None and name not in _DICT_CLASSES:
            if call.state is NO_STATE:
                return self.record(Container("call", identity, None, name, recipe), args, parts)
            kind_name = "object"
        else:
            kind_name = "list" if items is None and call.elements is not None else "dict"
        parts += [self.part("args", args)] if args else []
        if kind_name == "dict" and call.elements:
            parts.append(self.part("elements", call.elements))
        body = self.entries(items or [])
        if kind_name == "list":
            body = [nested(str(i), self.lift(raw)) for i, raw in enumerate(call.elements or ())]
        if kind_name == "object" and self.is_module(call.state):
            kind_name, recipe = "module", replace(recipe, has_state=True)
            parts += self.module(call.state.items)
        elif call.state is not NO_STATE:
            recipe, state = self.state(call, recipe, hidden=kind_name != "object")
            parts += state
        separator = "." if kind_name == "dict" else None
        return build(Container(kind_name, identity, separator, name, recipe), body + parts)

    def record(self, container: Container, args: tuple[Any, ...], parts: list[Entry]) -> Node:
        """An object made of its arguments alone: a named tuple, a path, a torch.Size."""
        before = self.tensors
        fields = [self.lift(arg) for arg in args]
        assert isinstance(container.recipe, Construction)
        is_class = container.recipe.opcode == "newobj"
        slot = ITEM if is_class or self.tensors > before else _HIDDEN
        if slot is ITEM:
            container = replace(
                container, kind="tuple" if args else "object", fixed_length=bool(args)
            )
        children = dict(sequence(container, fields, slot).children)
        for rank, (name, value, below, role) in enumerate(parts, len(fields)):
            children[name] = Node(value, below, rank, role)
        return Node(container, children)

    def own_dict(self, raw: Any) -> bool:
        return type(raw) is Pairs and id(raw) not in self.shared

    def state(
        self, call: Call, recipe: Construction, hidden: bool
    ) -> tuple[Construction, list[Entry]]:
        state, slots = call.state, None
        is_pair = type(state) is tuple and len(state) == 2
        if is_pair and self.own_dict(state[1]) and (state[0] is None or self.own_dict(state[0])):
            state, slots = state
        if slots is None and not self.own_dict(state):
            return recipe, [self.part("state", state, hidden)]
        recipe = replace(recipe, has_state=state is not None, has_slots=slots is not None)
        if slots is None and call.items and _same_items(call.items, state.items):
            return replace(recipe, items_are_state=True), []
        entries = self.entries(state.items if state else [], "attribute")
        entries += self.entries(slots.items if slots else [], "slot")
        if hidden:
            entries = [_concealed(entry) for entry in entries]
        return recipe, entries

    def is_module(self, state: Any) -> bool:
        if not self.own_dict(state):
            return False
        tables = [
            raw
            for key, raw in zip(state.items[::2], state.items[1::2], strict=True)
            if text(key) in MODULE_TABLES
        ]
        return len(tables) == len(MODULE_TABLES) and all(
            id(raw) not in self.shared and _dict_items(raw) is not None for raw in tables
        )

    def module(self, items: list[Any]) -> list[Entry]:
        """List a module's parameters, buffers and children. Their tables stay too, emptied."""
        entries: list[Entry] = []
        for key, raw in zip(items[::2], items[1::2], strict=True):
            table, before = text(key), self.tensors
            if table in MODULE_TABLES:
                members = self.entries(_dict_items(raw) or [], table)
                entries += [
                    _concealed(member) if isinstance(member[1], Scalar) else member
                    for member in members
                ]
                raw = Pairs([]) if type(raw) is Pairs else Call("reduce", raw.function, ())
                before = self.tensors
            [entry] = self.entries([key, raw], "attribute")
            entries.append(_concealed(entry) if self.tensors == before else entry)
        return entries


def _concealed(entry: Entry) -> Entry:
    key, value, children, slot = entry
    if key == "_metadata" and isinstance(value, Container) and value.kind == "dict":
        value, children = _unsplit(value, children)
    return key, value, children, replace(slot, hidden=True)


def _unsplit(container: Container, children: Any) -> tuple[Value | None, Any]:
    """Keep the module paths in `_metadata` as whole names, since `a` and `a.b` are both dicts."""
    entries = [
        nested(keys.key_text(relative, child), child, child.slot)
        for relative, child in tree.entries(Node(container, children))
    ]
    node = build(replace(container, separator=None, irregular=False), entries)
    return node.value, node.children


def _atom(raw: Any) -> Value:
    if type(raw) is Blob and raw.kind != "bytearray" and raw.data.nbytes < _READ_TEXT_BELOW:
        content = raw.data.read()
        if raw.kind != "str":
            return Scalar(content) if raw.kind == "bytes" else Python2String(content)
        try:
            return Scalar(content.decode("utf-8", "surrogatepass"))
        except UnicodeError:
            raise FormatError("its pickle is damaged: a string is not UTF-8") from None
    return raw if isinstance(raw, Value) else Scalar(raw)


def _legacy_class(raw: Any) -> Symbol | None:
    """Find the class that the non-zip format names by a persistent id, beside its source code."""
    found = class_source(raw.args[0]) if type(raw) is Call and raw.opcode == "persistent" else None
    return found[0] if found else None


def class_source(identifier: Any) -> tuple[Symbol, Value, Value] | None:
    if type(identifier) is not tuple or len(identifier) != 4 or text(identifier[0]) != "module":
        return None
    _, kind, *texts = identifier
    plain = all(type(raw) in (str, Python2String, Blob, type(None)) for raw in texts)
    return (kind, _atom(texts[0]), _atom(texts[1])) if plain and type(kind) is Symbol else None


def _is_pair_list(raw: Any) -> bool:
    return type(raw) is list and all(type(pair) in (list, tuple) and len(pair) == 2 for pair in raw)


def _dict_items(raw: Any) -> list[Any] | None:
    if type(raw) is Pairs:
        return raw.items
    if type(raw) is not Call or name_of(raw) != "collections.OrderedDict":
        return None
    if raw.state is not NO_STATE or type(raw.args) is not tuple:
        return None
    if len(raw.args) == 1 and _is_pair_list(raw.args[0]):
        return [part for pair in raw.args[0] for part in pair]
    return None if raw.args else raw.items or []


def _same_items(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        one is other or (type(one) is type(other) in (str, int, float) and one == other)
        for one, other in zip(first, second, strict=True)
    )


def lift(pickle: Pickle, storages: Storages) -> Node:
    lifter = _Lifter(pickle, storages)
    try:
        root = lifter.lift(pickle.root)
        return omegaconf.shown(root) if lifter.has_configs else root
    finally:
        vars(lifter).clear()  # it refers to itself, which would keep the raw graph alive
