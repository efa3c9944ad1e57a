"""Build the tree of an Orbax checkpoint, or of a manager's step that holds several items."""

import os
from typing import Any

import msgspec

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.limits import MAX_DEPTH
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree.build import build, from_python, nested, sequence
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, new_dict
from graftd_daemon.formats import side_files
from graftd_daemon.formats.api import Candidate, Checkpoint, inside
from graftd_daemon.formats.hf.reader import read_json
from graftd_daemon.formats.orbax.arrays import Store
from graftd_daemon.storage.sources import Extent, SourceFile
from graftd_protocol import urls
from graftd_protocol.errors import FormatError, UnreadFormatError

_TREE = "_METADATA"
_SEQUENCE = 1  # the type of a key; 2 is a dict's
_EMPTY: dict[str, object] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}


class _Key(msgspec.Struct, frozen=True):
    key: str | int
    key_type: int


class _Kind(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Kind


class _Metadata(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False


def _nest(leaves: list[tuple[list[_Key], Node]], depth: int = 0) -> Node:
    """Build the node that holds these values, whose keys agree up to `depth`."""
    if any(len(keys) == depth for keys, _ in leaves):
        if leaves[1:]:
            raise FormatError(f"{_TREE} gives two values one name")
        return leaves[0][1]
    groups: dict[str, list[tuple[list[_Key], Node]]] = {}
    for keys, node in leaves:
        groups.setdefault(str(keys[depth].key), []).append((keys, node))
    children = {name: _nest(group, depth + 1) for name, group in groups.items()}
    positions = [str(position) for position in range(len(children))]
    if leaves and leaves[0][0][depth].key_type == _SEQUENCE and set(positions) == set(children):
        return sequence(Container("list", fresh()), (children[name] for name in positions))
    return build(new_dict(), (nested(name, node) for name, node in children.items()))


class _Item:
    """The folder of one tree."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.files = {n: SourceFile(os.path.join(folder, n)) for n in side_files.names_in(folder)}
        try:
            self._metadata = found = msgspec.convert(read_json(self.files[_TREE]), _Metadata)
        except (msgspec.ValidationError, KeyError) as error:
            raise FormatError(f"{_TREE} is damaged: {error}") from None
        self._is_ocdbt = any(name.startswith(("manifest.ocdbt", "ocdbt.")) for name in self.files)
        is_dense, driver = (
            found.store_array_data_equal_to_fill_value,
            "zarr3" if found.use_zarr3 else "zarr",
        )
        self._store = Store(folder, self._is_ocdbt, driver, is_dense)
        if not is_dense and not self._is_ocdbt:
            progress.notice("its writer left out chunks of zeros, so a lost one reads as zeros too")
        self._extents: dict[str, list[Extent]] = {}  # by their top folder or file
        for name, file in self.files.items():
            self._extents.setdefault(name.partition("/")[0], []).append(file.extent())

    def _value(self, name: str, kind: _Kind) -> Node:
        if kind.value_type in _EMPTY:
            return from_python(_EMPTY[kind.value_type])
        if kind.skip_deserialize:
            raise UnreadFormatError(
                f"cannot read {name}, which an early Orbax put in the file `checkpoint`; "
                "restore it with Orbax and save it again"
            )
        if kind.value_type == "string":
            file = self.files.get("_strings.json")
            if not isinstance(strings := file and read_json(file), dict) or name not in strings:
                raise FormatError(f"the string {name} is missing from _strings.json")
            return from_python(strings[name])
        inside(self._folder, name)
        # A database's files are never rewritten, so its manifest stands for them all.
        home = "manifest.ocdbt" if self._is_ocdbt else name.partition("/")[0]
        tensor = self._store.tensor(name, tuple(self._extents.get(home, ())))
        if kind.value_type != "scalar" or tensor.shape:
            return Node(tensor)
        import numpy as np

        number = np.frombuffer(tensor.storage.data.read(), dtypes.to_numpy(tensor.dtype))
        return from_python(number.item())

    def tree(self) -> Node:
        leaves = []
        for leaf in self._metadata.tree_metadata.values():
            progress.current().advance()
            if len(keys := leaf.key_metadata) > MAX_DEPTH:
                raise FormatError(f"{_TREE} nests more than {MAX_DEPTH:,} levels")
            name = ".".join(str(key.key) for key in keys)
            leaves.append((keys, self._value(name, leaf.value_metadata)))
        return _nest(leaves)


def _stated_items(folder: Candidate) -> list[str]:
    file = folder.beside(os.path.join(folder.path, "_CHECKPOINT_METADATA"))
    stated: Any = read_json(file.file) if file.is_file else None
    handlers = stated.get("item_handlers") if isinstance(stated, dict) else None
    return list(handlers) if isinstance(handlers, dict) else []


def _read_step(folder: Candidate) -> tuple[Node, list[SourceFile], list[str]]:
    trees, sources, unread = {}, list[SourceFile](), []
    for name in folder.names:
        part = folder.beside(os.path.join(folder.path, name))
        if _TREE in part.names:
            item = _Item(part.path)
            trees[name] = item.tree()
            sources += item.files.values()
        elif "metadata" in part.names:  # what `JsonSave` writes
            sources.append(SourceFile(os.path.join(part.path, "metadata")))
            trees[name] = from_python(read_json(sources[-1]))
        elif part.is_folder:
            unread.append(name)
    problems = [f"the item {n} is missing" for n in _stated_items(folder) if n not in folder.names]
    problems += [f"{name} has no {_TREE}, so it is not shown" for name in unread]
    if not trees:
        raise UnreadFormatError(f"cannot read an Orbax checkpoint that has no {_TREE}")
    if list(trees) == ["default"]:
        return trees["default"], sources, problems
    return build(new_dict(), (nested(*item) for item in trees.items())), sources, problems


def read(candidate: Candidate) -> Checkpoint:
    if urls.is_url(candidate.path):
        raise UnreadFormatError("cannot read an Orbax checkpoint on a server; copy it here first")
    if _TREE in candidate.names:
        item = _Item(candidate.path)
        root, sources, problems = item.tree(), list(item.files.values()), list[str]()
    else:
        root, sources, problems = _read_step(candidate)
    if ".orbax-checkpoint-tmp" in candidate.path:
        problems.append("its name says that Orbax had not finished saving it")
    return Checkpoint(root, "orbax", candidate.path, tuple(sources), None, tuple(problems))
