"""Join the storages that a torch pickle names to the bytes that its file keeps for them."""

from collections.abc import Callable
from typing import NamedTuple

from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data, verify
from graftd_daemon.core.tensor.tensor import Storage
from graftd_daemon.formats.api import Checkpoint, Job
from graftd_daemon.formats.pickle.known_calls import StorageId, storage_id
from graftd_daemon.formats.pickle.tensor_calls import PlannedStorage
from graftd_daemon.formats.pickle.vm import Call


class PickleDetails(NamedTuple):
    """What the three pickle formats remember of a file, besides its tree."""

    protocol: int
    extras: object = None  # each format's own


def resolver(
    find: Callable[[StorageId], Data], views: dict[int, StorageId] | None = None
) -> Callable[[Call], tuple[Storage, StorageId] | None]:
    """Make the function that finds a persistent id's storage. It records views in `views`."""
    storages: dict[str, Storage] = {}

    def resolve(call: Call) -> tuple[Storage, StorageId] | None:
        described = storage_id(call.args[0]) if call.opcode == "persistent" else None
        if described is None:
            return None
        if described.key not in storages:
            storages[described.key] = Storage(fresh(), find(described), described.device)
        if views is not None and described.view_count is not None:
            identity = fresh()
            described = views[identity] = described._replace(identity=identity)
        return storages[described.key], described

    return resolve


def protocol_for(job: Job, format_name: str) -> int:
    """Choose the pickle protocol: the source's for a save, else 2 for torch's safe loader or 4."""
    details = job.source.details
    if (
        isinstance(details, PickleDetails)
        and not job.exporting
        and job.source.format == format_name
    ):
        return details.protocol
    return 4 if format_name == "pickle" else 2


def extras_of(source: Checkpoint, format_name: str) -> object:
    own = source.format == format_name
    return source.details.extras if own and isinstance(source.details, PickleDetails) else None


def verified(storage: PlannedStorage, context: ReadContext) -> Data:
    """A storage's bytes. If they are not the original whole, its checksum is verified now."""
    if storage.data is not storage.original:
        verify(storage.original, storage.label, context)
    return storage.data
