"""Put a picture on disk, whole or not at all."""

import os

from graftd_daemon.formats import write
from graftd_protocol.errors import ExistsError, UsageError


def vet(file: str, force: bool) -> None:
    """Refuse any name but a .png, so that -f after a slip of the hand cannot cost a checkpoint."""
    write.require_absolute(file)
    if not file.lower().endswith(".png"):
        raise UsageError(f"pictures are saved as PNG, so {file} needs a name that ends in .png")
    if os.path.lexists(file) and not force:
        raise ExistsError.for_file(f"{file} already exists")


def save(file: str, png: bytes, force: bool) -> None:
    write.write_bytes(file, png, lambda: vet(file, force))
