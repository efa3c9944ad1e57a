"""Put a picture on disk, whole or not at all."""

import os

from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats import write
from graftd_daemon.formats.api import PlannedFile
from graftd_protocol.errors import ExistsError, UsageError


def vet(file: str, force: bool) -> None:
    """Only a .png can be written, so that -f after a slip of the hand cannot cost a checkpoint."""
    write.require_absolute(file)
    if not file.lower().endswith(".png"):
        raise UsageError(f"pictures are saved as PNG, so {file} needs a name that ends in .png")
    if os.path.lexists(file) and not force:
        raise ExistsError.for_file(f"{file} already exists")


def save(file: str, png: bytes, force: bool) -> None:
    plan = PlannedFile(0, lambda output: output.write(png))
    write.execute(plan, file, lambda _: vet(file, force), read_back=False, context=ReadContext())
