"""Commands that rearrange a tensor's elements, and read none of them."""

import re
from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, edit
from graftd_daemon.commands.framework.weights import stored
from graftd_daemon.commands.tensors import slice_parts
from graftd_daemon.commands.tensors.targets import tensors_named
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.reshape import Reshape, Slice, Transpose
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import biases
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

Tensors = Annotated[str, Arg("PATH", "path", "a tensor or a pattern")]


def _targets(root: Node, text: str) -> tuple[Path, ...]:
    return tuple(path for path, _ in tensors_named(root, text))


def _numbers(words: list[int | str], what: str) -> tuple[int, ...]:
    """`2 3`, `2,3` and `[2, 3]` are all the same."""
    text = " ".join(map(str, words))
    try:
        return tuple(int(piece) for piece in re.findall(r"[^\s,()\[\]]+", text))
    except ValueError:
        raise UsageError(f"{what} must be whole numbers, not {text!r}") from None


@edit(
    "slice",
    "Tensors",
    "slice fc/weight[:10]",
    "slice 'layers/*/conv/weight' :,0:3",
    "slice classifier[[3,7,281]]",
    "slice 'model/layers/*/self_attn[[0,1,4,5]]'",
    follows=True,
)
def slice_tensors(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a tensor or a pattern, perhaps with its [INDEX]")],
    index: Annotated[str | None, Arg("INDEX", "text", "as in Python, such as 0:10,::2")] = None,
    heads: Annotated[
        int | None, Flag("--heads", "how many an attention layer has, if no config says", "N")
    ] = None,
) -> None:
    """Keep part of a tensor. The rest is left out of the saved file.

    The index of a layer is that of its weight, of an attention layer it counts heads, and of a
    mixture it counts experts. The bias follows if PATH is the layer or the index has a list.
    """
    if index is None:
        plain, parsed = select.split_index(path)
        if parsed is None:
            raise UsageError(f"say which part to keep, as in `slice {path}[0:10]`")
        path, index = plain, path[len(plain) :]
    if index.startswith("[") and index.endswith("]"):
        index = index[1:-1]
    root, found = call.root, stored(call.root, path)
    named = [at for at, node in found if isinstance(node.value, AnyTensor)]
    weights = named or [biases.weight_of(at, node) for at, node in found]
    if not all(isinstance(tree.get(root, at).value, AnyTensor) for at in weights):
        for each in slice_parts.of_modules(root, weights, index, heads, call.follows):
            call.edit.apply(each)
        return
    if done := slice_parts.already_cut(call, weights, index):
        progress.notice(f"{listed(list(map(paths.spell, done)), 3)} has had this slice already")
    if not (targets := tuple(at for at in weights if at not in done)):
        return
    call.edit.apply(change := Slice(targets, index))
    if call.follows and (not named or "[" in index):
        for follower in slice_parts.companions(call, change):
            call.edit.apply(follower)
    if call.follows:
        slice_parts.notice_biases(root, call.edit.root, change)


@edit("transpose", "Tensors", "transpose fc/weight", "transpose conv/kernel 3 2 0 1", follows=True)
def transpose(
    call: Call,
    path: Tensors,
    axes: Annotated[
        list[int | str] | None, Arg("AXIS", "text", "two to swap, or all in their new order")
    ] = None,
) -> None:
    """Swap or permute a tensor's axes. A matrix needs none named."""
    call.edit.apply(Transpose(_targets(call.root, path), _numbers(axes or [], "the axes")))


@edit("reshape", "Tensors", "reshape fc/weight 10 -1", "reshape proj/weight 64,3,1,1", follows=True)
def reshape(
    call: Call,
    path: Tensors,
    shape: Annotated[list[int | str], Arg("SIZE", "text", "the new shape; one size may be -1")],
) -> None:
    """Give a tensor another shape with the same elements, in row-major order."""
    call.edit.apply(Reshape(_targets(call.root, path), _numbers(shape, "the shape")))
