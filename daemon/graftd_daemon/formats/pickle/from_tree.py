"""From a tree to a pickle."""

import dataclasses
import pickle as op
from collections.abc import Callable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.construction import Construction
from graftd_daemon.core.limits import MAX_DEPTH
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.core.values import (
    Blob,
    Container,
    NumpyScalar,
    Python2String,
    Reference,
    Scalar,
    Symbol,
    Value,
)
from graftd_daemon.formats import flat_table
from graftd_daemon.formats.api import Job
from graftd_daemon.formats.pickle import omegaconf
from graftd_daemon.formats.pickle.emit import Emitter
from graftd_daemon.formats.pickle.recipes import MODULE_TABLES
from graftd_daemon.formats.pickle.tensor_calls import (
    PlannedStorage,
    TensorDumper,
    can_dump,
    is_array,
)
from graftd_protocol.errors import Error
from graftd_protocol.paths import Path

ClassSources = dict[tuple[str, str], tuple[Value, Value]]

_LEAVES = Scalar, Python2String, Blob, NumpyScalar, Symbol
_BATCH = 1000


def _is_unread_storage(value: Container, node: Node) -> bool:
    """Whether it is a storage of unknown kind, whose key would be wrong after renumbering."""
    if not isinstance(value.recipe, Construction) or value.recipe.opcode != "persistent":
        return False
    parts = (child.value for _, child in tree.walk(node, hidden=True))
    return any(part and part.describe() == "'storage'" for part in parts)


class _Survey:
    """A first pass, since a storage can only be trimmed once all its views are known."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.views: dict[int, list[Tensor]] = {}
        self.labels: dict[int, str] = {}
        self.containers: dict[int, Node] = {}
        self.lost: set[Value] = set()
        self._references: list[tuple[Path, Reference]] = []
        self._visit((), job.root)
        for path, reference in self._references:
            if reference.identity not in self.containers:
                job.lose(path, "a reference to an object that is no longer there")
                self.lost.add(reference)

    def _visit(self, path: Path, node: Node) -> None:
        value = node.value
        if node.slot.key is not None:
            self._visit(path, node.slot.key)
        if isinstance(value, Tensor | Encoded) and can_dump(value):
            for part in () if is_array(value) else value.parts:
                self.views.setdefault(part.storage.identity, []).append(part)
                self.labels.setdefault(part.storage.identity, ".".join(self.job.origin + path))
            if value.traits.attributes is not None:
                self._visit(path, value.traits.attributes)
        elif isinstance(value, Container) and _is_unread_storage(value, node):
            self.job.lose(path, "a storage of a kind that graftd does not know")
            self.lost.add(value)
            return
        elif isinstance(value, Container):
            progress.current().advance()
            self.containers.setdefault(value.identity, node)
        elif isinstance(value, Reference):
            self._references.append((path, value))
        elif value is not None and not isinstance(value, _LEAVES):
            self.job.lose(path, value)
            self.lost.add(value)
        for name, child in node.children.items():
            if child.slot.role != "annotation":
                self._visit((*path, name), child)


def _same(one: Node, other: Node) -> bool:
    """Whether two appearances of one object are still alike, after edits made through either."""
    first, second = one.value, other.value
    if first is not second:
        if isinstance(first, Tensor | Encoded) and isinstance(second, Tensor | Encoded):
            return first.identity == second.identity and first.tie == second.tie
        if isinstance(first, Scalar) and isinstance(second, Scalar):
            return first.describe() == second.describe() and first.value == second.value
        if isinstance(first, Symbol) and isinstance(second, Symbol):
            return first.describe() == second.describe()
        if not (isinstance(first, Container) and isinstance(second, Container)):
            return False
    return one.children is other.children or (
        len(one.children) == len(other.children)
        and all(
            (twin := other.children.get(name)) and twin.rank == child.rank and _same(child, twin)
            for name, child in one.children.items()
        )
    )


class Dumper:
    """Builds the pickle at once, apart from large values, which are read as it is written."""

    def __init__(
        self,
        job: Job,
        protocol: int,
        emit_storage: Callable[[Emitter, PlannedStorage], None],
        class_sources: ClassSources | None = None,
    ) -> None:
        flat_table.notice_dropped_annotations(job.root)
        losses, self._survey = len(job.lost), _Survey(job)
        if any(map(omegaconf.is_shown, self._survey.containers.values())):
            del job.lost[losses:]
            job = dataclasses.replace(job, root=omegaconf.stored(job.root))
            self._survey = _Survey(job)
        for _ in range(2):
            self.emitter, survey = Emitter(protocol), self._survey
            self._tensors = TensorDumper(
                self.emitter, survey.views, survey.labels, emit_storage, self._dump
            )
            self._class_sources = dict(class_sources or {})
            self._written: dict[int, list[tuple[Node, bytes]]] = {}
            self._enclosing: dict[int, bytes] = {}
            self._depth = 0
            self._dump(job.root)
            if protocol >= 3 or self.emitter.needs < 3:
                break
            protocol = (
                self.emitter.needs
            )  # start again: from 3 on, Python 2's names are not translated
        self.storages = list(self._tensors.storages.values())
        del self._tensors, self._survey, self._written

    def _dump(self, node: Node) -> None:
        value, emitter = node.value, self.emitter
        if value is None or value in self._survey.lost:
            emitter.literal(None)
        elif isinstance(value, Tensor | Encoded | Container):
            self._shared(node, value)
        elif isinstance(value, Scalar):
            emitter.literal(value.value)
        elif isinstance(value, Reference):
            if value.identity in self._enclosing:
                emitter.out += self._enclosing[value.identity]
            else:
                self._dump(self._survey.containers[value.identity])
        elif isinstance(value, Symbol):
            self._symbol(value)
        elif isinstance(value, NumpyScalar):
            self._tensors.numpy_scalar(value)
        else:
            emitter.literal(value)

    def _symbol(self, symbol: Symbol) -> None:
        source = self._class_sources.pop((symbol.module, symbol.name), None)
        if source is None:
            self.emitter.symbol(symbol)
            return
        self.emitter.out += op.MARK
        for field in (Scalar("module"), symbol, *source):
            self._dump(Node(field))
        self.emitter.out += op.TUPLE + op.BINPERSID

    def _shared(self, node: Node, value: Tensor | Encoded | Container) -> None:
        for earlier, fetch in self._written.get(value.identity, ()):
            if _same(earlier, node):
                self.emitter.out += fetch
                return
        if not isinstance(value, Container):
            self._tensors.dump(value)
            self._written.setdefault(value.identity, []).append((node, self.emitter.remember()))
            return
        if value.identity in self._written and value.identity not in self._enclosing:
            progress.warn(
                f"a {value.type_label()} that had several names was edited through only some of "
                "them, so it is now saved as separate objects"
            )
        self._depth += 1
        if self._depth > 2 * MAX_DEPTH:
            raise Error("an object is made from itself, or is nested too deeply to be pickled")
        progress.current().advance()
        outer = self._enclosing.pop(value.identity, None)
        self._container(node, value)
        self._enclosing.pop(value.identity)
        if outer is not None:
            self._enclosing[value.identity] = outer
        self._depth -= 1

    def _created(self, node: Node, container: Container) -> None:
        fetch = self._enclosing[container.identity] = self.emitter.remember()
        self._written.setdefault(container.identity, []).append((node, fetch))

    def _container(self, node: Node, container: Container) -> None:
        emitter, parts = self.emitter, dict[str, list[Located]]()
        for entry in tree.entries(node):
            parts.setdefault(entry[1].slot.role, []).append(entry)
        body, recipe, kind = parts.get("", []), container.recipe, container.kind
        separator = container.separator or "."
        if isinstance(recipe, Construction):
            self._construct(container, recipe, parts)
        elif kind in ("set", "frozenset"):
            emitter.symbol(Symbol("__builtin__", kind))
            emitter.out += op.EMPTY_LIST
            self._elements(body)
            emitter.out += op.TUPLE1 + op.REDUCE
        elif kind == "tuple":
            self._tuple(body)
        else:
            emitter.out += op.EMPTY_LIST if kind == "list" else op.EMPTY_DICT
        self._created(node, container)
        for _, extra in parts.get("elements", ()):
            self._elements(tree.entries(extra))
        if kind == "list":
            self._elements(body)
        elif kind == "dict" and not (
            isinstance(recipe, Construction) and recipe.items_are_argument
        ):
            self._items(body, separator)
        if isinstance(recipe, Construction):
            self._state(container, recipe, parts)

    def _construct(
        self, container: Container, recipe: Construction, parts: dict[str, list[Located]]
    ) -> None:
        emitter, body = self.emitter, parts.get("", [])
        if recipe.opcode == "persistent":
            self._dump(body[0][1])
            emitter.out += op.BINPERSID
            return
        if recipe.opcode == "instance":
            emitter.out += op.MARK
        self._dump(parts["function"][0][1] if "function" in parts else Node(recipe.function))
        if "args" in parts:
            args = tree.entries(parts["args"][0][1])
        else:
            args = body if container.kind in ("tuple", "call") else []
        if recipe.opcode == "instance":
            for _, arg in args:
                self._dump(arg)
            emitter.out += op.OBJ
        elif recipe.items_are_argument:
            self._dict(body)
            emitter.out += op.TUPLE1 + op.REDUCE
        else:
            self._tuple(args)
            for _, kwargs in parts.get("kwargs", ()):
                self._dump(kwargs)
                emitter.require(4)
            plain = op.NEWOBJ if recipe.opcode == "newobj" else op.REDUCE
            emitter.out += op.NEWOBJ_EX if "kwargs" in parts else plain

    def _state(
        self, container: Container, recipe: Construction, parts: dict[str, list[Located]]
    ) -> None:
        emitter, attributes = self.emitter, parts.get("attribute", [])
        if "state" in parts and attributes:
            raise Error(f"{container.type_label()} keeps its own state, and takes no new attribute")
        if "state" in parts:
            self._dump(parts["state"][0][1])
        elif container.kind == "module":
            self._module(attributes, parts)
        elif recipe.has_state or attributes:
            self._dict(parts.get("", []) + attributes if recipe.items_are_state else attributes)
        elif recipe.has_slots:
            emitter.literal(None)
        else:
            return
        if recipe.has_slots:
            self._dict(parts.get("slot", []))
            emitter.out += op.TUPLE2
        emitter.out += op.BUILD

    def _module(self, attributes: list[Located], parts: dict[str, list[Located]]) -> None:
        self.emitter.out += op.EMPTY_DICT + op.MARK
        for relative, child in attributes:
            self._key(relative, child, ".")
            self._dump(child)
            if relative[0] in MODULE_TABLES:
                self._items(parts.get(relative[0], []), ".")
        self.emitter.out += op.SETITEMS

    def _tuple(self, items: list[Located]) -> None:
        if items:
            self.emitter.out += op.MARK
        for _, item in items:
            self._dump(item)
        self.emitter.out += op.TUPLE if items else op.EMPTY_TUPLE

    def _elements(self, items: list[Located]) -> None:
        for start in range(0, len(items), _BATCH):
            self.emitter.out += op.MARK
            for _, item in items[start : start + _BATCH]:
                self._dump(item)
            self.emitter.out += op.APPENDS

    def _dict(self, items: list[Located]) -> None:
        self.emitter.out += op.EMPTY_DICT
        self._items(items, ".")

    def _key(self, relative: Path, node: Node, separator: str) -> None:
        if node.slot.key is not None:
            self._dump(node.slot.key)
        elif node.slot.python2:
            self.emitter.python2_string(inline(separator.join(relative).encode()))
        else:
            self.emitter.text(keys.key_text(relative, node, separator))

    def _items(self, items: list[Located], separator: str) -> None:
        items = [item for item in items if item[1].value not in self._survey.lost]
        for start in range(0, len(items), _BATCH):
            self.emitter.out += op.MARK
            for relative, child in items[start : start + _BATCH]:
                self._key(relative, child, separator)
                self._dump(child)
            self.emitter.out += op.SETITEMS
