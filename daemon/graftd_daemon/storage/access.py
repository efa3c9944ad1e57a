"""Who may read a saved file: nobody who could not read the one that it replaces or copies."""

import contextlib
import errno
import os
import stat
import sys
from typing import NamedTuple

_ACL, _DEFAULT_ACL, _NFS_ACL = (
    "system.posix_acl_access",
    "system.posix_acl_default",
    "system.nfs4_acl",
)


class Access(NamedTuple):
    """Where a new file or folder gets its permissions from."""

    umask: int  # the client's
    like: str | None = None  # what it is a copy of, which limits them
    replaces: str | None = None  # what it takes the place of, which gives them

    def apply(self, path: str) -> None:
        if self.replaces and os.path.isfile(self.replaces):
            mode = _inherit(path, self.replaces)
        else:
            mode = self._new_mode(path)
        try:
            os.chmod(path, mode)
        except OSError as error:
            # SMB, FAT and object stores give all files the mode that they were mounted with.
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise

    def _new_mode(self, path: str) -> int:
        own = os.stat(path)
        if _attribute(os.path.dirname(path), _DEFAULT_ACL):
            mode = stat.S_IMODE(own.st_mode)  # it stands in for the umask, as for any program
        elif stat.S_ISDIR(own.st_mode):
            mode = (0o777 & ~self.umask) | (own.st_mode & stat.S_ISGID)
        else:
            mode = 0o666 & ~self.umask
        if self.like and os.path.exists(self.like):
            model = os.stat(self.like)
            limit = model.st_mode
            if model.st_gid != own.st_gid or _attribute(self.like, _ACL) != _attribute(path, _ACL):
                limit = _for_any_group(limit)
            mode &= limit | stat.S_IRWXU | stat.S_ISGID
        elif self.like and os.path.isabs(self.like):
            mode &= stat.S_IRWXU  # it was deleted, so who could read it is not known
        return mode


def _attribute(path: str, name: str) -> bytes | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(path, name)
    return None


def _for_any_group(mode: int) -> int:
    """The mode with only those rights for the group and for others that both have."""
    shared = mode & (mode >> 3) & 0o7
    return (mode & 0o700) | (shared << 3) | shared


def _inherit(path: str, former: str) -> int:
    """Give a file the owner, group and ACL of another. Returns the mode that is then safe."""
    status = os.stat(former)
    for owner in (status.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(path, owner, status.st_gid)
            break
    mode = status.st_mode & 0o777
    for name in (_ACL, _NFS_ACL):
        acl = _attribute(former, name)
        if sys.platform == "linux" and acl != _attribute(path, name):
            try:
                if acl:
                    os.setxattr(path, name, acl)
                else:
                    os.removexattr(path, name)  # it came from the folder's default
            except OSError:
                mode &= 0o700
    return mode if os.stat(path).st_gid == status.st_gid else _for_any_group(mode)
