"""Linux calls that Python lacks, each with a fallback for systems that lack them too."""

import contextlib
import ctypes
import fcntl
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_SYNC_FILE_RANGE_WRITE = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# A Python that was built for an old glibc, as conda-forge's is, has none of these.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _ALL_SEALS = 1033, 0b1111  # against more seals, shrinking, growing and writing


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
    """The descriptor of memory that other processes can map. On macOS it is a temporary file."""
    if hasattr(_LIBC, "memfd_create"):
        descriptor: int = _LIBC.memfd_create(b"graftd", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        import tempfile

        folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.TemporaryFile(dir=folder) as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, nbytes)
    return descriptor


def seal(descriptor: int) -> None:
    """Make shared memory unchangeable, by this process and by any that receives it."""
    if hasattr(_LIBC, "memfd_create"):
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _ALL_SEALS)


def reuse_free_memory() -> None:
    """Have glibc keep some freed memory, or each NumPy temporary faults its pages in anew."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def release_free_memory() -> None:
    """Hand the allocator's free pages back, after reading a header has churned through many."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
