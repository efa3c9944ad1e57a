"""Whether a disk has room for a save, and what takes the room if it has not."""

import contextlib
import os
import stat

from graftd_daemon.storage import output
from graftd_protocol.errors import DiskError
from graftd_protocol.units import format_size, listed


def require(folder: str, nbytes: int) -> None:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return
    free = (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize
    if disk.f_blocks and free < nbytes:  # some FUSE mounts report no size at all
        raise DiskError(
            f"No space left in {folder}: this needs {format_size(nbytes)}, and "
            f"{format_size(free)} is free; nothing was changed. {advice(folder)}"
        )


def advice(folder: str) -> str:
    lines = ["Old files stay until the new ones are whole, so free some space or save elsewhere"]
    if held := _deleted_files(os.stat(folder).st_dev):
        lines.append(
            f"graftd holds {format_size(sum(held.values()))} there in files that were deleted or "
            f"replaced, for undo or unsaved edits: {listed(sorted(held))}. `close` frees them"
        )
    if left := [name for name in os.listdir(folder) if output.is_temporary(name)]:
        lines.append(f"Other saves, running or cut short, have files in {listed(sorted(left))}")
    return "\n".join(lines)


def _deleted_files(device: int) -> dict[str, int]:
    """The sizes of the files on a disk that only this process's descriptors keep, by name."""
    sizes: dict[str, int] = {}
    seen = set()
    for number in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError):
            status = os.fstat(int(number))
            is_deleted = stat.S_ISREG(status.st_mode) and not status.st_nlink
            if is_deleted and status.st_dev == device and status.st_ino not in seen:
                seen.add(status.st_ino)
                name = os.readlink(f"/proc/self/fd/{number}").removesuffix(" (deleted)")
                name = os.path.basename(name)
                name = "an earlier save" if name.startswith("#") else name  # made by O_TMPFILE
                sizes[name] = sizes.get(name, 0) + status.st_blocks * 512
    return sizes
