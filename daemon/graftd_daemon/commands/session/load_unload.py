"""Commands that keep tensors resident."""

from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag, Here, Param, Result, query
from graftd_daemon.commands.programs.daemon import Held
from graftd_daemon.core import progress
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tree import keys, select
from graftd_protocol.errors import UsageError


class Residence(Result, kw_only=True):
    """`tensors` and `bytes` are what was named; `resident` is all that the session now holds."""

    tensors: int
    bytes: int
    resident: list[Held]


def _storages(call: Call, path: str) -> tuple[int, dict[Data, str]]:
    found = select.select_tensors(call.root, path)
    labels = {p.storage.data: keys.label(call.root, at) for at, t in found for p in t.parts}
    return len(found), labels


def _residence(call: Call, tensors: int, storages: dict[Data, str]) -> Residence:
    call.registry.announce_sessions()
    held = call.session.residency.bytes_by_device().items()
    return Residence(
        tensors=tensors,
        bytes=sum(data.nbytes for data in storages),
        resident=[Held(device=device, bytes=nbytes) for device, nbytes in held],
    )


@query("load", "Session", "load", "load model --to cuda:0", ordered=True)
def load(
    call: Call,
    path: Here = "/",
    to: Annotated[str, Flag("--to", "cpu for shared memory, or a GPU", "DEVICE", "device")] = "cpu",
    uuid: Annotated[str | None, Param("the UUID of the GPU that the caller means")] = None,
) -> Residence:
    """Keep tensors resident, so that scripts get them without reading the disk.

    This is not an edit, and does not change the device that is saved. Scans of a resident tensor
    run where it is.
    """
    count, storages = _storages(call, path)
    if not count:
        raise UsageError(f"there is no tensor at or below {path}")
    device = call.registry.budget.resolve(to, uuid)
    if uuid and device != (to if ":" in to else f"{to}:0"):
        progress.notice(f"your {to} is the daemon's {device}, and is listed as that")
    call.session.residency.load(storages, device)
    return _residence(call, count, storages)


@query("unload", "Session", "unload", "unload optimizer", ordered=True)
def unload(call: Call, path: Here = "/") -> Residence:
    """Free resident tensors. At the root, also those that edits have since removed."""
    count, storages = _storages(call, path)
    is_root = [at for at, _ in select.select_parts(call.root, path)] == [()]
    residency = call.session.residency
    residency.unload(None if is_root else residency.with_twins(set(storages)))
    return _residence(call, count, storages)
