"""Browse and edit model checkpoints, in the same session as terminals and editors.

    import graftd

    ckpt = graftd.open("model.pt")
    ckpt.rm("/optimizer")
    ckpt.save("small.safetensors")

Importing this is cheap: torch is imported only when a tensor is asked for.
"""

from graftd_protocol import __version__
from graftd_protocol.errors import (
    CancelledError,
    ChecksumError,
    ClusterError,
    ConflictError,
    DaemonError,
    DeviceError,
    DiskError,
    Error,
    ExistsError,
    FormatError,
    InternalError,
    LossyError,
    NotFoundError,
    SourceChangedError,
    TruncatedError,
    UnsavedError,
    UsageError,
    VersionError,
)

TYPE_CHECKING = False  # importing typing would add a tenth to a one-shot call
if TYPE_CHECKING:
    from graftd.api.checkpoint import Checkpoint, open, reindex
    from graftd.api.events import Change
    from graftd.api.run import Run
    from graftd.api.values import Opaque
    from graftd.api.warning import CheckpointWarning
else:

    def __getattr__(name):
        import importlib

        homes = {
            "open": "checkpoint",
            "reindex": "checkpoint",
            "Checkpoint": "checkpoint",
            "CheckpointWarning": "warning",
            "Change": "events",
            "Opaque": "values",
            "Run": "run",
        }
        if name not in homes:
            raise AttributeError(f"module 'graftd' has no attribute {name!r}")
        return getattr(importlib.import_module(f"graftd.api.{homes[name]}"), name)


__all__ = [
    "CancelledError",
    "Change",
    "Checkpoint",
    "CheckpointWarning",
    "ChecksumError",
    "ClusterError",
    "ConflictError",
    "DaemonError",
    "DeviceError",
    "DiskError",
    "Error",
    "ExistsError",
    "FormatError",
    "InternalError",
    "LossyError",
    "NotFoundError",
    "Opaque",
    "Run",
    "SourceChangedError",
    "TruncatedError",
    "UnsavedError",
    "UsageError",
    "VersionError",
    "__version__",
    "open",
    "reindex",
]
