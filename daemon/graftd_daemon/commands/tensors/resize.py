"""`resize`: a longer or shorter axis."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, edit
from graftd_daemon.commands.tensors.targets import tensors_named
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.edits.change import tensor_at
from graftd_daemon.core.edits.reshape import Resize
from graftd_daemon.core.tensor.derived import axis_of, require_dense
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import biases
from graftd_daemon.models.biases import Bias
from graftd_daemon.models.hf import vocabulary
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.units import counted


def _companions(root: Node, change: Resize, bias: Bias | None) -> Iterator[Resize]:
    [path] = change.targets
    if bias and not bias.is_sure:
        doubt = biases.doubt(path, bias, len(tensor_at(root, path).shape))
        progress.warn(f"{doubt}; --bias follow or --bias keep says otherwise")
    if change.axis == 0 and (bias is None or bias.axis in (0, None)):
        yield from vocabulary.companions(root, change)
    elif bias and bias.axis == change.axis:
        progress.notice(f"{paths.spell(bias.path)} follows: {counted(change.rows, 'row')}")
        yield replace(change, targets=(bias.path,), axis=0)
    elif bias and bias.axis is None:
        progress.notice(f"{paths.spell(bias.path)} has the length of no axis, and is left as it is")
    elif bias and change.axis == 0:
        progress.notice(f"these are the layer's inputs; --dim {bias.axis} resizes its outputs")


@edit(
    "resize",
    "Tensors",
    "resize transformer/wte 50260",
    "resize fc 12 --init zeros",
    "resize conv1 4 --dim 1 --init repeat",
    follows=True,
)
def resize(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a tensor, or the layer whose weight it is")],
    rows: Annotated[int, Arg("ROWS", "text", "the new size of the axis")],
    init: Annotated[
        Literal["mean", "zeros", "random", "repeat"],
        Flag("--init", "what new rows hold; mean by default", "HOW"),
    ] = "mean",
    force: Annotated[bool, Flag("-f --force", "go ahead even if rows are dropped")] = False,
    dim: Annotated[int | None, Flag("--dim", "the axis; the first by default", "D")] = None,
    seed: Annotated[int, Meta(ge=0, lt=1 << 32), Flag("--seed", "for --init random", "N")] = 0,
    bias: Annotated[
        Literal["follow", "keep"] | None,
        Flag("--bias", "whether the bias is resized too, where shapes cannot tell", "HOW"),
    ] = None,
) -> None:
    """Add rows or channels to a layer, or drop its last ones. The old ones stay bit-exact.

    Its bias follows, and for a table of tokens so do the head and the config's `vocab_size`.
    """
    if rows < 1:
        raise UsageError("ROWS must be 1 or more")
    at = biases.weight_of(*select.select_one(call.root, path))
    [(at, tensor)] = tensors_named(call.root, paths.spell(at))
    axis = axis_of(require_dense(tensor, at), dim or 0, at)
    old, own = tensor.shape[axis], biases.bias_of(call.root, at, tensor)
    if own and bias:
        own = Bias(own.path, axis)
    follows = call.follows and not (own and bias == "keep")
    if rows == old:
        return
    if own and not own.is_sure and dim is None and follows and tensor.shape[2:]:
        raise UsageError(
            f"{paths.spell(at)} has as many channels in as out, so say which axis is meant: the "
            "outputs are --dim 0 of a convolution, and --dim 1 of a transposed one"
        )
    if rows < old and not force:
        dropped = counted(old - rows, "row") if axis == 0 else f"{old - rows:,} along axis {axis}"
        raise UsageError(
            f"this would drop the last {dropped} of {paths.spell(at)}; add -f to go ahead"
        )
    if rows > old and init == "random" and tensor.dtype not in dtypes.FLOATS:
        raise UsageError(
            f"--init random needs floating point, and {paths.spell(at)} is {tensor.dtype}"
        )
    change = Resize((at,), rows, init, axis, seed, is_any_axis=dim is not None)
    for each in [change, *(_companions(call.root, change, own) if follows else ())]:
        call.edit.apply(each)
