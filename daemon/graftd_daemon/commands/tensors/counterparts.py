"""Pair this checkpoint's tensors with those of others, for `avg` and `merge`."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Annotated

from graftd_daemon.commands.framework import globs, other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg
from graftd_daemon.commands.tensors.merge_source import Keyed, is_real, keyed
from graftd_daemon.core import progress, tree
from graftd_daemon.core.dtypes import ITEM_SIZES
from graftd_daemon.core.edits.change import tensor_at
from graftd_daemon.core.edits.edit import Edit, Rules
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.tree.rewrite import map_tensors
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.open import canonical
from graftd_daemon.models import anatomy, quantized
from graftd_daemon.models.quantized import guard
from graftd_daemon.models.quantized.dequantize import Dequantize, dequantize
from graftd_daemon.sessions.journal.loans import Borrowing, Loan
from graftd_protocol import paths
from graftd_protocol.errors import Error, NotFoundError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Files = Annotated[list[str], Arg("FILE", "checkpoint", "the others, as FILE, FILE::PATH or a glob")]

_MOST_CHECKPOINTS = 1000


def expanded(call: Call, files: list[str], base: str | None = None) -> list[str]:
    """The other checkpoints. A glob leaves out this one, and the base."""
    found = globs.expanded(call, files, _file_of(base) if base else "")
    if not 0 < len(found) < _MOST_CHECKPOINTS:
        name = call.command.name
        raise UsageError(f"{name} takes from 1 to {_MOST_CHECKPOINTS - 1} other checkpoints")
    return found


def _file_of(text: str) -> str:
    file = paths.split_file(text)[0]
    return canonical(text if file is None else paths.unescape(file))


def decode(edit: Edit, places: Iterable[Path]) -> list[Path]:
    """Make plain the quantized weights at these logical paths, and return which those were."""
    groups, coded = quantized.groups(edit.root), quantized.logical(edit.root)
    found = [at for at in places if at in groups or _is_coded(tensor_at(coded, at))]
    dequantize(edit, [groups[at] for at in found if at in groups])
    if blocks := tuple((at, "float32") for at in found if at not in groups):
        edit.apply(Dequantize(blocks))
    return found


def _is_coded(tensor: AnyTensor) -> bool:
    """Whether it is a quantized tensor that has values. A sparse one has an ordinary dtype."""
    return isinstance(tensor, Encoded) and bool(tensor.decoder) and tensor.dtype not in ITEM_SIZES


class Scope:
    """The part of a checkpoint that a merge reaches. Keys start from `top`."""

    def __init__(self, root: Node, pattern: str) -> None:
        matches = [at for at, _ in select.outermost(select.select(root, pattern))]
        homes = [tree.owner(root, at)[0] for at in matches] if matches[1:] else matches
        shared = takewhile(lambda names: len(set(names)) == 1, zip(*homes, strict=False))
        self.top: Path = tuple(names[0] for names in shared)
        self.pattern = pattern
        self._matches = {at[len(self.top) :] for at in matches}

    def tensors(self, root: Node, top: Path) -> Keyed:
        """The tensors in scope, in this checkpoint or in another whose keys start from `top`."""
        return {
            key: (at, tensor)
            for key, (at, tensor) in keyed(top, tree.get(root, top)).items()
            if any(at[len(top) : end] in self._matches for end in range(len(top), len(at) + 1))
        }


class Counterparts:
    """This checkpoint's floating-point tensors in a scope, for which others' are then taken."""

    def __init__(self, call: Call, scope: Scope, force: bool) -> None:
        self._call, self._scope = call, scope
        self.own = scope.tensors(call.edit.root, scope.top)
        self.sources: list[Checkpoint] = []
        ties: dict[object, list[str]] = {}
        for key, (at, tensor) in self.own.items():
            if is_real(tensor):
                ties.setdefault(require_dense(tensor, at).tie, []).append(key)
        self.groups = list(ties.values())  # the keys of each tensor, which may have several
        if not self.groups:
            raise UsageError(f"there is no floating-point tensor at or below {scope.pattern}")
        self._refuse_adapter(force)
        everything = tree.tensors(tree.get(call.edit.root, scope.top))
        if len(keyed(scope.top, tree.get(call.edit.root, scope.top))) < len(everything):
            done = "averaged" if call.command.name == "avg" else "merged"
            progress.warn(f"the state of optimizers, schedulers and callbacks is not {done}")

    @property
    def kept(self) -> int:
        return len(self.own) - sum(map(len, self.groups))

    def _refuse_adapter(self, force: bool) -> None:
        places = (self.own[names[0]][0] for names in self.groups)
        if factor := next((at for at in places if anatomy.is_factor(at)), None):
            text = (
                f"{paths.spell(factor)} is a factor of an adapter, and merging factors apart "
                "does not merge the updates"
            )
            if not force:
                raise UsageError(
                    f"{text}. For their mean, open the base model and run `merge-lora ADAPTER "
                    "--scale X` with each one's share. `-f` merges the factors anyway"
                )
            progress.warn(text)

    def take(self, text: str, is_strict: bool) -> list[Tensor]:
        """Borrow a tensor for each group from `FILE` or `FILE::PATH`.

        A strict merge decodes quantized weights, and refuses a key that only the other has.
        """
        other = other_checkpoint.resolve(self._call, text)
        source, (there, found) = other.checkpoint, select.only(other.matches, text)
        logical, loan = quantized.logical(source.root), Loan.of(source)
        there = there or self._place_in(logical)
        guard.require_plain(source.root, [] if is_strict else [there], source.path)
        theirs = self._scope.tensors(logical, there)
        if isinstance(found.value, Tensor) and "" in theirs and not _is_coded(theirs[""][1]):
            theirs[""] = there, found.value  # it may be a view, as FILE::PATH[0] is
        keys = self._keys_in(theirs, source.path, is_strict)
        chosen = _borrowed(source, [theirs[key] for key in keys], loan, is_strict)
        for key, tensor in zip(keys, chosen, strict=True):
            at, mine = self.own[key]
            if mine.shape != tensor.shape or not is_real(tensor):
                raise UsageError(
                    f"{paths.spell(at)} is {mine.dtype} {list(mine.shape)} here, "
                    f"and {tensor.dtype} {list(tensor.shape)} in {source.path}"
                )
        self._call.edit.remark(Borrowing(loan))
        self.sources.append(source)
        return chosen

    def _place_in(self, other: Node) -> Path:
        """Where the keys start in another checkpoint: in the same directory, or at its top."""
        top = self._scope.top
        if not tree.find(other, top):
            return ()
        if not self.own.keys().isdisjoint(self._scope.tensors(other, top)):
            return top
        # A training checkpoint's /model may hold a model that has a `model` of its own.
        bare = self._scope.tensors(other, ())
        return () if all(any(key in bare for key in names) for names in self.groups) else top

    def _keys_in(self, theirs: Keyed, file: str, is_strict: bool) -> list[str]:
        """The other checkpoint's key for each group."""
        found = [next((key for key in names if key in theirs), None) for names in self.groups]
        present = [key for key in found if key is not None]  # a bare tensor's key is empty
        used = {theirs[key][1].tie for key in present}
        absent = [names[0] for names, key in zip(self.groups, found, strict=True) if key is None]
        extra = [
            key
            for key, (_, tensor) in theirs.items()
            if key not in self.own and tensor.tie not in used
            if is_real(tensor) or _is_coded(tensor)
        ]
        if absent:
            instead = f", and only it has {listed(extra)}" if extra else ""
            raise NotFoundError(f"{file} lacks {listed(absent)}{instead}; `fit` compares the keys")
        if extra and is_strict:
            raise UsageError(f"only {file} has {listed(extra)}; `fit` compares the keys")
        if extra:
            progress.warn(f"only {file} has {listed(extra)}, which is left out")
        for names in self.groups:
            if len({theirs[key][1].tie for key in names if key in theirs}) > 1:
                progress.warn(
                    f"{listed(names)} are tied here and not in {file}, so only the first counts"
                )
        return present


def _borrowed(
    source: Checkpoint, wanted: list[tuple[Path, AnyTensor]], loan: Loan, decodes: bool
) -> list[Tensor]:
    """Take tensors through a loan, which holds what is stored: for some, codes and scales."""
    groups = quantized.groups(source.root)
    coded = {at for at, tensor in wanted if decodes and (at in groups or _is_coded(tensor))}
    stored = {part for at in coded for part in (groups[at].stored if at in groups else [at])}

    def lend(tensor: AnyTensor, at: Path | None) -> AnyTensor:
        return loan.borrow(tensor, at) if at is not None and at in stored else tensor

    root = map_tensors(source.root, lend) if coded else source.root
    scratch = Edit(root, root, Rules((), ()))
    try:
        with progress.Task().running():  # its notices would tell of an edit that is not made
            decode(scratch, coded)
    except Error as error:
        raise type(error)(f"in {source.path}, {error}") from None
    return [
        require_dense(tensor_at(scratch.root, at) if at in coded else loan.borrow(tensor, at), at)
        for at, tensor in wanted
    ]
