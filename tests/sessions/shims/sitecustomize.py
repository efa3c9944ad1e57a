"""Makes a Python process act as on another machine or file system, as its environment says.

SHIM_HOST    its host name
SHIM_FLOCK   the errno of every `flock`, or `local` for locks that other machines do not see
SHIM_STALE   a held file without a name gives ESTALE: on `read`, or on `fstat` too
SHIM_FULL    a file: while it exists, nothing under GRAFTD_HOME can grow
SHIM_DIE     the process dies just before it first removes a file of this name
"""

import errno
import fcntl
import os


def fail(number):
    raise OSError(number, os.strerror(number))


def before(name, check):
    real = getattr(os, name)

    def call(target, *rest, **options):
        check(target)
        return real(target, *rest, **options)

    setattr(os, name, call)


def path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")


def refuse_if_unlinked(descriptor):
    if path_of(descriptor).endswith((".pt (deleted)", ".safetensors (deleted)")):
        fail(errno.ESTALE)


def refuse_if_full(descriptor):
    is_full = os.path.exists(os.environ["SHIM_FULL"])
    if is_full and path_of(descriptor).startswith(os.environ["GRAFTD_HOME"]):
        fail(errno.ENOSPC)


def die_at(path):
    if os.path.basename(path) == os.environ["SHIM_DIE"]:
        os._exit(9)


if host := os.environ.get("SHIM_HOST"):
    system, _, *others = os.uname()
    os.uname = lambda: os.uname_result((system, host, *others))
if flock := os.environ.get("SHIM_FLOCK"):
    fcntl.flock = lambda *_: None if flock == "local" else fail(getattr(errno, flock))
if stale := os.environ.get("SHIM_STALE"):
    before("preadv", refuse_if_unlinked)
    if stale == "fstat":
        before("fstat", refuse_if_unlinked)
if os.environ.get("SHIM_FULL"):
    before("write", refuse_if_full)
if os.environ.get("SHIM_DIE"):
    before("unlink", die_at)
