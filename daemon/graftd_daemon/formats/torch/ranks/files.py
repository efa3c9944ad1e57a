"""Read the ranks' files one by one, and name those that are missing, damaged or out of place."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping

from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import to_array
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.formats import safetensors, signatures
from graftd_daemon.formats.api import Candidate, Checkpoint
from graftd_daemon.formats.pickle.storages import extras_of
from graftd_daemon.formats.torch import legacy as torch_legacy
from graftd_daemon.formats.torch import zip as torch_zip
from graftd_daemon.formats.torch.ranks import names
from graftd_protocol.errors import FormatError
from graftd_protocol.units import counted, listed

MOST_RANKS = 100_000
MISSING = "is missing"

Faults = dict[str, str]  # for each file's name, the rest of a sentence about it


def _read(candidate: Candidate) -> Checkpoint | str:
    progress.current().advance()
    if not candidate.is_file:
        return MISSING
    try:
        if signatures.zip_archive(candidate):
            return torch_zip.read(candidate)
        if signatures.safetensors(candidate):
            return safetensors.read(candidate)
        if signatures.torch_legacy(candidate):
            return torch_legacy.read(candidate)
        return f"is damaged ({signatures.explain(candidate)})"
    except FormatError as error:
        return f"is damaged ({error})"


def read_all(folder: Candidate, wanted: Iterable[str]) -> tuple[dict[str, Checkpoint], Faults]:
    """Read the files of these names. Those that do not open are returned second."""
    wanted = list(wanted)
    results = folder.map(lambda name: _read(names.child(folder, name)), wanted)
    files, faults = {}, {}
    stems = {os.path.splitext(name)[0]: name for name in wanted}
    for name, result in zip(wanted, results, strict=True):
        if isinstance(result, str):
            faults[name] = result
            continue
        # torch names the folder inside a file after the file, so a renamed rank shows.
        inner = extras_of(result, "torch")
        saved_as = stems.get(inner.folder, name) if isinstance(inner, torch_zip.Layout) else name
        if saved_as == name:
            files[name] = result
        else:
            faults[name] = f"was saved as {saved_as}, so it is another rank's"
    return files, faults


def spelled(faults: Faults) -> str:
    by_reason: dict[str, list[str]] = {}
    for name in sorted(faults, key=tree.natural):
        by_reason.setdefault(faults[name], []).append(name)
    clauses = [
        f"{files[0]} {reason}" if len(files) == 1 else f"each of {listed(files, 4)} {reason}"
        for reason, files in by_reason.items()
    ]
    return "; ".join(clauses[:4]) + ("; and more" if clauses[4:] else "")


def refusal(faults: Faults, affected: Iterable[str], advice: str = "") -> FormatError:
    """The error for files without which some tensors cannot be made whole."""
    tensors = list(affected)
    what = f"{counted(len(tensors), 'tensor')}: {listed(tensors, 12)}" if tensors else "all tensors"
    return FormatError(
        f"{spelled(faults)}. That affects {what}. "
        f"Copy every rank's file of one save into the folder{advice}"
    )


def dissenters(stated: Mapping[str, object], what: str) -> Faults:
    """The files that state another value than most do. Of two equal camps, the first is trusted."""
    if not stated:
        return {}
    [(usual, _)] = Counter(stated.values()).most_common(1)
    witness = next(name for name, value in stated.items() if value == usual)
    return {
        name: f"is of another save: its {what} is {value}, and that of {witness} is {usual}"
        for name, value in stated.items()
        if value != usual
    }


def strangers(held: Mapping[str, Mapping[str, object]]) -> tuple[Faults, list[str]]:
    """The files whose tensors differ from most files' in name or form, and those tensors."""
    tables = {name: frozenset(table.items()) for name, table in held.items()}
    if not tables:
        return {}, []
    [(usual, _)] = Counter(tables.values()).most_common(1)
    witness = next(name for name, table in tables.items() if table == usual)
    odd = {name: table ^ usual for name, table in tables.items() if table != usual}
    reason = f"holds other tensors than {witness}, so it is of another model or pipeline stage"
    affected = {key for table in odd.values() for key, _ in table}
    return dict.fromkeys(odd, reason), sorted(affected, key=tree.natural)


def literal(node: Node | None, *path: str) -> object:
    """The plain value at a path, or None. An enum, a `torch.Size` or a 0-D tensor gives its own."""
    node = tree.find(node, path) if node else None
    if node is None:
        return None
    value = node.value
    if isinstance(value, Container) and value.kind == "call":
        return literal(node, "0")
    if isinstance(value, Tensor) and not value.shape and value.dtype != "bfloat16":
        return to_array(value, ReadContext()).item()
    try:
        return keys.to_python(node)
    except keys.NotLiteralError:
        return None


def integer(node: Node | None, *path: str) -> int | None:
    found = literal(node, *path)
    return found if type(found) is int else None


def sizes(node: Node | None, *path: str) -> tuple[int, ...] | None:
    found = literal(node, *path)
    if isinstance(found, list | tuple) and all(type(n) is int and n >= 0 for n in found):
        return tuple(found)
    return None


def items(node: Node | None, *path: str) -> dict[str, Node]:
    """The entries of the container at a path, by their keys as text."""
    node = tree.find(node, path) if node else None
    found = tree.entries(node) if node else []
    return {keys.key_text(at, child): child for at, child in found if not child.slot.hidden}


def stated_ranks(root: Node) -> int | None:
    """Among how many ranks Megatron or DeepSpeed says that each weight is divided."""
    return integer(root, "args", "tensor_model_parallel_size") or integer(root, "mp_world_size")


def differing_steps(files: Mapping[str, Checkpoint]) -> Faults:
    """The files that a trainer wrote at another step than the rest."""
    for key in ("global_steps", "global_step", "iteration", "step"):
        steps = {name: integer(file.root, key) for name, file in files.items()}
        if faults := dissenters({name: n for name, n in steps.items() if n is not None}, key):
            return faults
    return {}
