"""Whether a disk has room for a save, and what takes the room if it has not."""

import os

from graftd_daemon.storage import descriptors, output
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
    device = os.stat(folder).st_dev
    if held := {file.ref for file in descriptors.held() if file.ref.stamp.device == device}:
        size = format_size(sum(ref.stamp.size for ref in held))
        names = listed(sorted({os.path.basename(ref.path) for ref in held}))
        lines.append(
            f"graftd holds {size} there in files that were deleted or "
            f"replaced, for undo or unsaved edits: {names}. `close` frees them"
        )
    temporary = filter(output.is_temporary, os.listdir(folder))
    if left := [name for name in temporary if not descriptors.is_folder_of_links(name)]:
        lines.append(f"Other saves, running or cut short, have files in {listed(sorted(left))}")
    return "\n".join(lines)
