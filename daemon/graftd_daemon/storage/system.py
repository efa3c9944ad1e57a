"""Linux calls that Python lacks, each with a fallback for systems that lack them too."""

import contextlib
import ctypes
import fcntl
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_SYNC_FILE_RANGE_WRITE = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def start_writeback(descriptor: int, offset: int, count: int) -> None:
    """Have the disk start on a range now, so that the final fsync has little left to wait for."""
    if hasattr(_LIBC, "sync_file_range"):
        span = ctypes.c_int64(offset), ctypes.c_int64(count)
        _LIBC.sync_file_range(descriptor, *span, _SYNC_FILE_RANGE_WRITE)


def sync_file(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
        with contextlib.suppress(OSError):  # SMB refuses it, and fsync reports any real fault
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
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


def reuse_free_memory() -> None:
    """Have glibc keep some freed memory, or each NumPy temporary faults its pages in anew."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def release_free_memory() -> None:
    """Hand the allocator's free pages back, after reading a header has churned through many."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
