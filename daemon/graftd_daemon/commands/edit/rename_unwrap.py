"""Commands that change names."""

from typing import Annotated

from msgspec.structs import replace

from graftd_daemon.commands.edit.mv_cp_rm import select_all
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Here, edit
from graftd_daemon.core import patterns, progress, tree
from graftd_daemon.core.edits.change import Move, Put
from graftd_daemon.core.edits.rename import Renamer, renames
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container
from graftd_daemon.models import anatomy, weight_copies
from graftd_daemon.models.torch import masks, optimizer_links
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.paths import Path

_WRAPPER_CLASSES = ("DataParallel", "DistributedDataParallel", "OptimizedModule")


class Renamed(Edited, kw_only=True):
    renamed: int


def _followers(root: Node, scopes: list[Path]) -> set[Path]:
    """Tables keyed by a model's names. They follow it, so they must not be renamed twice."""
    tables = [(at, list(owners.values())) for at, owners in masks.tables(root)]
    tables += [
        ((*each.optimizer, "state"), list(each.weights)) for each in optimizer_links.bindings(root)
    ]
    return {
        at
        for at, weights in tables
        if any(path[: len(scope)] == scope for path in weights[:1] for scope in scopes)
    }


def _keeping(move: Move, modules: list[Path]) -> Move:
    """A move that unwraps, but for the `module` of each of these averages."""
    pairs = []
    for old, new in move.pairs:
        for module in (module for module in modules if weight_copies.is_within(old, module)):
            tail = anatomy.unwrapped(old[len(module) :])
            new = (*new[: -len(tail)], module[-1], *tail)
        pairs += [(old, new)] if old != new else []
    return replace(move, pairs=tuple(pairs))


def _rename(call: Call, path: str, renamer: Renamer, kept: list[Path] | None = None) -> int:
    root = call.edit.root
    matches = select_all(root, [path])
    spared = _followers(root, [at for at, _ in matches]) if call.follows else set()
    moves: list[Move] = renames(root, matches, renamer, spared)
    if kept:
        moves = [new for move in moves if (new := _keeping(move, kept)).pairs]
    for move in moves:
        call.edit.apply(move)
    return sum(len(move.pairs) for move in moves)


@edit(
    "rename",
    "Edit",
    "rename '^encoder' backbone",
    r"rename 'layer(\d)' 'stages.\1' model",
    follows=True,
)
def rename(
    call: Call,
    regex: Annotated[str, Arg("REGEX", "raw", "a Python regular expression")],
    replacement: Annotated[str, Arg("REPLACEMENT", "raw", r"its replacement; \1 is a group")],
    path: Here = "/",
) -> Renamed:
    """Replace text in keys, at any depth.

    It sees each key as the framework spells it, such as `layer1.0.conv1.weight`, or with slashes
    in TensorFlow. Keys keep their order.
    """
    try:
        count = _rename(
            call, path, lambda keys: patterns.sub(regex, replacement, [key for key, _ in keys])
        )
    except patterns.PatternError as error:
        raise UsageError(f"cannot replace {regex!r} by {replacement!r}: {error}") from None
    if not count:
        raise NotFoundError(
            f"{paths.printable(regex)} changes no key at or below {path}; "
            "keys are spelled as the framework does, such as layer1.0.weight"
        )
    return Renamed(renamed=count)


def _wrapped_module(node: Node) -> Node | None:
    is_wrapper = isinstance(node.value, Container) and node.value.type_name.endswith(
        tuple(f".{name}" for name in _WRAPPER_CLASSES)
    )
    inner = (node.children[name] for name in anatomy.WRAPPERS if name in node.children)
    return next(inner, None) if is_wrapper else None


def _averages_below(root: Node, path: str) -> list[Path]:
    """The `module` directories that an average needs. One that PATH names itself is unwrapped."""
    scopes, kept = [at for at, _ in select_all(root, [path])], []
    for module in weight_copies.own_modules(root):
        home = paths.spell(module[:-1])
        if module in scopes or (module[:-1] and module[:-1] in scopes):
            progress.warn(f"{home} now has the model's keys, and no longer those of an average")
        elif any(weight_copies.is_within(module, scope) for scope in scopes):
            progress.notice(f"{home} keeps `module`, which its average needs; --no-follow drops it")
            kept.append(module)
    return kept


@edit("unwrap", "Edit", "unwrap", "unwrap state_dict", follows=True)
def unwrap(call: Call, path: Here = "/") -> Renamed:
    """Drop what DataParallel, torch.compile and FSDP add to keys: `module`, `_orig_mod` and so on.

    They go as whole segments, wherever they stand before a key's last. A pickled wrapper is
    replaced by its module. An AveragedModel keeps its own `module`, unless PATH names it.
    """

    def bare(keys: list[tuple[str, str]]) -> list[str]:
        return [mark.join(anatomy.unwrapped(tuple(key.split(mark)))) for key, mark in keys]

    kept = _averages_below(call.root, path) if call.follows else []
    count = _rename(call, path, bare, kept)
    found = [match for at, node in select_all(call.root, [path]) for match in tree.walk(node, at)]
    for at, _ in reversed([match for match in found if _wrapped_module(match[1])]):
        if inner := _wrapped_module(tree.get(call.edit.root, at)):
            call.edit.apply(Put(((at, inner),), "the module that it wraps", (at,)))
            count += 1
    if not count and not kept:
        progress.notice(f"no key at or below {path} has a wrapper's prefix")
    return Renamed(renamed=count)
