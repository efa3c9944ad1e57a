"""The rule that keeps torchao's metadata true. Its loader finds a file's tensors by these notes."""

import json
from collections.abc import Callable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Put, Remove
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.quantized.index import group_at, logical
from graftd_daemon.models.quantized.settings import METADATA, Settings
from graftd_protocol.paths import Path

_NAMES = "tensor_names"
_PLAIN = '{"_type": "Tensor"}'


def _weights(root: Node) -> dict[str, Path]:
    return {".".join(path): path for path, _ in tree.tensors(logical(root))}


def _inherited(trail: Trail, root: Node, old: dict[str, Path], notes: Settings) -> dict[str, str]:
    """The note of each weight, under the names that it has now."""
    found = {}
    for key, path in old.items():
        group, note = group_at(trail.before, path), notes.note(key)
        for heir in trail.heirs(group.stored[0] if group else path) if note else ():
            now = group_at(root, heir.path)
            found[".".join(now.path if now else heir.path)] = str(note)
    return found


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    table = root.children.get(METADATA)
    if table is None or _NAMES not in table.children:
        return
    notes, old, new = Settings(metadata=table), _weights(trail.before), _weights(root)
    if not any('"_type"' in (notes.note(key) or "") for key in old):
        return  # another program's list
    inherited = _inherited(trail, root, old, notes)
    wanted = {
        key: inherited.get(key) or (notes.note(key) if group_at(root, path) else _PLAIN)
        for key, path in new.items()
    }
    if old.keys() != new.keys():
        wanted[_NAMES] = json.dumps(list(new))
    changed = [(key, note) for key, note in wanted.items() if note and note != notes.note(key)]
    gone = [(METADATA, key) for key in old if key not in new and key in table.children]
    if gone:
        apply(Remove(tuple(gone)))
    if changed:
        entries = (((METADATA, key), from_python(note)) for key, note in changed)
        apply(Put(tuple(entries), "torchao's note"))
    if gone or changed:
        progress.notice("torchao's list of tensors in the metadata follows")
    if unnoted := [key for key, note in wanted.items() if not note and key not in old]:
        progress.warn(f"torchao will not load {unnoted[0]}, which the metadata does not describe")
