"""`split` and `concat`: one tensor into several, and several into one."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, edit
from graftd_daemon.core import tree
from graftd_daemon.core.edits.split_concat import Batch, Concat, Split
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import ExistsError, NotFoundError, UsageError
from graftd_protocol.units import listed

Axis = Annotated[int, Flag("--dim --axis", "the axis; 0 by default, and -1 is the last", "N")]
Groups = Annotated[
    int, Flag("--groups", "the parts alternate in this many groups, such as one a head", "N")
]
Keep = Annotated[bool, Flag("--keep", "keep the sources too")]


def _places(root: Node, sources: list[str], targets: list[str]) -> Iterator[Batch]:
    """Once for each match of the pattern, if any, that all the words start with."""
    words = [paths.split(word) for word in (*sources, *targets)]
    levels = zip(*(word[:-1] for word in words), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    prefix = "/".join(words[0][:shared])
    is_repeated, missed = select.is_pattern(prefix), list[NotFoundError]()
    bases = [paths.spell(at) for at, _ in select.select(root, prefix)] if is_repeated else [prefix]
    if prefix == "/**":
        bases.append("/")
    for base in bases:
        texts = ["/".join([base, *word[shared:]]) for word in words]
        try:
            found = [at for text in texts[: len(sources)] for at, _ in select.select(root, text)]
        except NotFoundError as error:
            if is_repeated and not any(_exists(root, text) for text in texts[: len(sources)]):
                missed.append(error)
                continue
            raise
        names = [name for text in texts[len(sources) :] for name in select.expand_braces(text)]
        yield tuple(found), tuple(select.destination(root, name) for name in names)
    if len(missed) == len(bases):
        raise NotFoundError(f"nothing matches {sources[0]}")


def _exists(root: Node, text: str) -> bool:
    try:
        return any(select.select(root, name) for name in select.expand_braces(text)[:1])
    except NotFoundError:
        return False


def _batches(root: Node, sources: list[str], targets: list[str], groups: int) -> tuple[Batch, ...]:
    """A layer stands for each of its tensors: its weight, and its bias."""
    if groups < 1 or not sources or not targets:
        raise UsageError("this needs sources, destinations, and 1 or more --groups")
    batches: list[Batch] = []
    for olds, news in _places(root, sources, targets):
        inner = [[at for at, _ in tree.tensors(tree.get(root, old))] for old in olds]
        inner = [[()] if names[:1] == [()] else names for names in inner]
        if not inner[0] or any(sorted(names) != sorted(inner[0]) for names in inner):
            raise UsageError(f"{listed(list(map(paths.spell, olds)))}: no tensors, or not the same")
        for name in inner[0]:
            batches.append((tuple(old + name for old in olds), tuple(new + name for new in news)))
    arrivals = Counter(path for _, news in batches for path in news)
    consumed = {path for olds, _ in batches for path in olds}
    for path, count in arrivals.items():
        if count > 1 or (tree.find(root, path) and path not in consumed):
            raise ExistsError(f"{paths.spell(path)} is taken; `rm` it, or choose another name")
    return tuple(batches)


@edit(
    "split",
    "Tensors",
    "split qkv/weight q k v --sizes 512,128,128",
    "split 'h/*/attn/c_attn' 'h/*/attn/{q,k,v}' --dim -1",
    follows=True,
)
def split(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a tensor, or a layer for each of its tensors")],
    destinations: Annotated[list[str], Arg("DEST", "path", "the names of the parts")],
    sizes: Annotated[
        list[int] | None, Flag("--sizes", "the parts' sizes; equal by default", "N,...")
    ] = None,
    dim: Axis = 0,
    groups: Groups = 1,
    keep: Keep = False,
) -> None:
    """Cut a tensor into parts, which take its place.

    By default the parts lie one after another, as in QQQKKKVVV. With `--groups 3` they alternate,
    as in QKVQKVQKV. A pattern that every name starts with repeats the edit for each match.
    """
    batches = _batches(call.root, [path], destinations, groups)
    for olds, news in batches:
        if len(olds) > 1:
            raise UsageError(f"{path} matches several nodes; start each DEST with the same pattern")
        if len(news) < 2 or (sizes and (len(sizes) != len(news) or min(sizes) < 0)):
            raise UsageError(
                "split needs two or more destinations, and with --sizes a size for each"
            )
    call.edit.apply(Split(batches, dim, groups, keep, tuple(sizes or ())))


@edit("concat", "Tensors", "concat 'h/*/attn/{q,k,v}' 'h/*/attn/qkv' --groups 12", follows=True)
def concat(
    call: Call,
    sources: Annotated[list[str], Arg("SRC", "path", "tensors, or layers with the same tensors")],
    destination: Annotated[str, Arg("DEST", "path", "the name of the result")],
    dim: Axis = 0,
    groups: Groups = 1,
    keep: Keep = False,
) -> None:
    """Join tensors into one, which takes their place. It is the inverse of `split`."""
    batches = _batches(call.root, sources, [destination], groups)
    if any(len(olds) < 2 or len(news) > 1 for olds, news in batches):
        raise UsageError("concat needs two or more sources, and one destination")
    call.edit.apply(Concat(batches, dim, groups, keep))
