"""Linux calls that Python lacks, each with a fallback for systems that lack them too."""

import ctypes
import fcntl
import os
import sys

_LIBC = ctypes.CDLL(None, use_errno=True)
_CURRENT_FOLDER = -100
_RENAME_EXCHANGE = 2
_SYNC_FILE_RANGE_WRITE = 2


def start_writeback(descriptor: int, offset: int, count: int) -> None:
    """Have the disk start on a range now, so that the final fsync has little left to wait for."""
    if hasattr(_LIBC, "sync_file_range"):
        span = ctypes.c_int64(offset), ctypes.c_int64(count)
        _LIBC.sync_file_range(descriptor, *span, _SYNC_FILE_RANGE_WRITE)


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. False where the system or the file system cannot."""
    one, other = os.fsencode(first), os.fsencode(second)
    if hasattr(_LIBC, "renameat2"):
        here = _CURRENT_FOLDER
        return bool(_LIBC.renameat2(here, one, here, other, _RENAME_EXCHANGE) == 0)
    return hasattr(_LIBC, "renamex_np") and _LIBC.renamex_np(one, other, _RENAME_EXCHANGE) == 0


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network file systems refuse, and order renames without it
    finally:
        os.close(descriptor)


def shared_memory(nbytes: int) -> int:
    """The descriptor of memory that other processes can map."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("graftd", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    else:
        import tempfile

        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, nbytes)
    return descriptor


def seal(descriptor: int) -> None:
    """Make shared memory unchangeable, by this process and by any that receives it."""
    if hasattr(os, "memfd_create"):
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)


def release_free_memory() -> None:
    """Hand the allocator's free pages back, after reading a header has churned through many."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
