"""Errors, each with the JSON-RPC code that carries it between processes."""


class Error(Exception):
    """Anything graftd refuses or fails to do. The message names the cause and the next step."""

    code = 1000


class UsageError(Error):
    """A command, flag or parameter is wrong."""

    code = -32602


class UnknownMethodError(UsageError):
    code = -32601


class InvalidRequestError(UsageError):
    code = -32600


class FrameError(UsageError):
    """The bytes on the connection are not a message."""

    code = -32700


class InternalError(Error):
    """A fault in graftd itself. The daemon's log has the traceback."""

    code = -32603


class CancelledError(Error):
    code = -32800


class NotFoundError(Error):
    """A path, pattern, file or session names nothing."""

    code = 1001


class ExistsError(Error):
    """The destination is taken. `force` replaces it."""

    code = 1002
    # Set where only a file is in the way, so that a client may ask and then send `force`.
    obstacle: str | None = None

    @classmethod
    def for_file(cls, obstacle: str) -> "ExistsError":
        """The error for a file in the way, from a clause such as "a.pt already exists"."""
        error = cls(f"{obstacle}; add -f to overwrite")
        error.obstacle = obstacle
        return error


class FormatError(Error):
    """A file is damaged, or is not a checkpoint."""

    code = 1003


class UnreadFormatError(FormatError):
    """graftd does not read this format, which says nothing of the file's health.

    It travels under the code of `FormatError`.
    """


class ChecksumError(FormatError):
    """Stored bytes do not match the checksum stored with them."""

    code = 1004


class TruncatedError(FormatError):
    code = 1005


class SourceChangedError(Error):
    """A file changed on disk after it was opened."""

    code = 1006


class ConflictError(Error):
    """The session has moved on, or the work of another author is in the way."""

    code = 1007


class UnsavedError(Error):
    """Going on would drop unsaved edits."""

    code = 1008


class LossyError(Error):
    """The target format cannot hold some values."""

    code = 1009


class DiskError(Error):
    """The operating system refused a read or a write."""

    code = 1010


class DeviceError(Error):
    """A device is absent or full, or the worker that drives it died."""

    code = 1011


class DaemonError(Error):
    """The daemon cannot be reached or started."""

    code = 1012


class VersionError(DaemonError):
    code = 1013


class ClusterError(Error):
    """A cluster cannot be started or reached, or one of its workers cannot do the work."""

    code = 1014


class HandleError(Exception):
    """A CUDA IPC handle cannot be made or opened. The message is a clause that says why."""


def from_code(code: int, message: str) -> Error:
    kinds: list[type[Error]] = [Error]
    for kind in kinds:
        if kind.code == code:
            return kind(message)
        kinds += kind.__subclasses__()
    return Error(message)


def from_os_error(error: OSError, subject: str | None = None) -> Error:
    subject = subject or error.filename
    reason = error.strerror or str(error)
    kind = NotFoundError if isinstance(error, FileNotFoundError) else DiskError
    return kind(f"{subject}: {reason}" if subject else reason)
