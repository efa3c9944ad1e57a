"""`resize`: more or fewer rows."""

from typing import Annotated, Literal

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, edit
from graftd_daemon.commands.tensors.targets import tensors_named
from graftd_daemon.core.edits.reshape import Resize
from graftd_daemon.core.tensor.derived import axis_of, require_dense
from graftd_daemon.core.tree import select
from graftd_daemon.models.hf import vocabulary
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.units import counted


@edit(
    "resize", "Tensors", "resize transformer/wte 50260", "resize fc 12 --init zeros", follows=True
)
def resize(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "a tensor, or the layer whose weight it is")],
    rows: Annotated[int, Arg("ROWS", "text", "the new size of its first axis")],
    init: Annotated[
        Literal["mean", "zeros"], Flag("--init", "what new rows hold; mean by default", "HOW")
    ] = "mean",
    force: Annotated[bool, Flag("-f --force", "go ahead even if rows are dropped")] = False,
) -> None:
    """Add rows to an embedding or a layer, or drop its last ones. Old rows stay bit-exact.

    Its bias follows, and for a table of tokens so do the head and the config's `vocab_size`.
    """
    if rows < 1:
        raise UsageError("ROWS must be 1 or more")
    at, node = select.select_one(call.root, path)
    if not node.is_leaf and "weight" in node.children:
        at = (*at, "weight")
    [(at, tensor)] = tensors_named(call.root, paths.spell(at))
    old = tensor.shape[axis_of(require_dense(tensor, at), 0, at)]
    if rows < old and not force:
        raise UsageError(
            f"this would drop the last {counted(old - rows, 'row')} of {paths.spell(at)}; "
            "add -f to go ahead"
        )
    if rows != old:
        change = Resize((at,), rows, init)
        for each in [change, *(vocabulary.companions(call.root, change) if call.follows else ())]:
            call.edit.apply(each)
