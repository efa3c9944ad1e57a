"""The `.meta` file beside a TF1 checkpoint, whose saver asks for each variable by name."""

from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import Data, inline
from graftd_daemon.formats.tensorflow import messages
from graftd_daemon.formats.tensorflow.bundle import text_of
from graftd_protocol.errors import FormatError
from graftd_protocol.units import listed

_V1_ONLY = ("Restore", "RestoreSlice")


def updated(
    meta: Data, file: str, renames: dict[str, str], changed: list[str], was_v1: bool
) -> Data:
    """Rename variables in a `.meta` graph, and report the edits that it cannot follow.

    `changed` are the variables that are gone, or have another shape or dtype.
    """
    try:
        proto = messages.parse(MetaGraphDef, meta.read(), file)
    except FormatError:
        progress.warn(f"{file} is stale: it cannot be read, so it still has the old names")
        return meta
    nodes = proto.graph_def.node
    lists = {n.input[1] for n in nodes if n.op in ("SaveV2", "RestoreV2") and len(n.input) > 1}
    asked: set[str] = set()
    for node in nodes:
        if node.name in lists and node.op == "Const":
            values = node.attr["value"].tensor.string_val
            names = list(map(text_of, values))
            values[:] = [renames.get(n, n).encode("utf-8", "surrogateescape") for n in names]
            asked.update(names)
    if was_v1 and any(node.op in _V1_ONLY for node in nodes):
        progress.warn(f"{file} is stale: its saver reads only V1 files; restore with a new Saver")
    elif stale := [name for name in (*changed, *renames) if (name in asked) == (name in changed)]:
        progress.warn(
            f"{file} is stale: its graph still has {listed(stale)} as before; "
            "restore into a graph that your code builds"
        )
    if asked.isdisjoint(renames):
        return meta
    progress.notice(f"the saver in {file} now asks for the new names; its graph keeps the old ones")
    return inline(proto.SerializeToString())
