"""How these formats are recognised. Every open imports this, so it must stay light."""

from graftd_daemon.core.tensor.data import Data
from graftd_daemon.formats import archive, signatures
from graftd_daemon.formats.api import Candidate, Format
from graftd_protocol.errors import FormatError

SIGNATURE = b"\x89HDF\r\n\x1a\n"
KERAS_WEIGHTS = "model.weights.h5"


def user_block_size(file: Data) -> int | None:
    """Where the signature is: at 0, or at a power of two from 512 on."""
    offset = 0
    while offset < file.nbytes:
        if file.read(offset, len(SIGNATURE)) == SIGNATURE:
            return offset
        offset = 2 * offset or 512
    return None


def _is_hdf5(candidate: Candidate) -> bool:
    if not candidate.head or candidate.head.startswith(SIGNATURE):
        return bool(candidate.head)
    # A tensor of another format may hold any bytes, a whole HDF5 file among them.
    others = signatures.zip_archive, signatures.safetensors, signatures.pickle
    if any(claims(candidate) for claims in others):
        return False
    return user_block_size(candidate.file.extent()) is not None


def _is_keras(candidate: Candidate) -> bool:
    head = candidate.head
    if not signatures.zip_archive(candidate):
        return False
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    if first in (b"metadata.json", b"config.json", KERAS_WEIGHTS.encode()):
        return True
    try:
        return first.startswith(b"assets/") and KERAS_WEIGHTS in archive.read_members(
            candidate.file.extent()
        )
    except FormatError:
        return False


ROWS = [
    Format("hdf5", "HDF5", "hdf5.files", _is_hdf5, (".h5", ".hdf5", ".hdf"), separator="/"),
    Format("keras", "a Keras archive", "keras.keras_zip", _is_keras, (".keras",), separator="/"),
]
