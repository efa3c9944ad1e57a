"""The `dynamic-batch` command."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, edit
from graftd_daemon.core import progress
from graftd_daemon.graph import address, batch_size
from graftd_daemon.graph.validity import spelled
from graftd_daemon.graph.view import graph_of
from graftd_protocol.errors import UsageError


@edit(
    "dynamic-batch", "Graphs", "dynamic-batch", "dynamic-batch images masks --name N", since="0.2.0"
)
def dynamic_batch(
    call: Call,
    inputs: Annotated[
        tuple[str, ...], Arg("INPUT", "path", "those that hold the batch; all by default")
    ] = (),
    name: Annotated[str, Flag("--name", "what ONNX calls the size", "NAME")] = "batch",
    force: Annotated[bool, Flag("-f --force", "even if some nodes keep the old size")] = False,
) -> None:
    """Let a graph that has a fixed batch size take any.

    The inputs' first size is opened. Reshapes to the old size and the outputs' shapes follow.
    """
    if not (name.isidentifier() and name.isascii()):
        raise UsageError(f"{name!r} is not a name for a size; write one like batch or N")
    graph = graph_of(call.root)
    named = [address.node(graph, text) for text in inputs]
    chosen, batch = batch_size.fixed_inputs(graph, named)
    if targets := batch_size.trace(graph, chosen, batch, force):
        call.edit.apply(splice := batch_size.reshaping(graph, targets))
        graph = graph_of(splice.apply(graph.root))
    call.edit.apply(batch_size.widening(graph, chosen, name))
    also = f", with a new shape at {spelled(targets)}" if targets else ""
    progress.notice(
        f"the batch size of {spelled(chosen)} is open{also}. Only shapes were followed, so check "
        "that a batch gives what its samples give one by one"
    )
