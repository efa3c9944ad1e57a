"""A daemon on a file system that misbehaves. Run as a script, with the names of its quirks.

While the file `armed` is in its home, `STEP ACTION` there makes that step of a save go wrong.
"""

import errno
import fcntl
import os
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path


def start(daemon, *quirks):
    from support.daemons import wait_until

    process = subprocess.Popen([sys.executable, "-P", __file__, *quirks], env=daemon.env)
    wait_until(lambda: os.path.exists(daemon.socket))
    return process


def arm(daemon, step, action, calls="rename link unlink mkdir"):
    """`die` or `stop` before a step, `fail` it, or `break` it and all later ones."""
    Path(daemon.home, "armed").write_text(f"{step} {action} {calls}")


def disarm(daemon):
    """Returns whether the step was reached."""
    Path(daemon.home, "armed").unlink()
    reached = Path(daemon.home, "reached")
    was_reached = reached.exists()
    reached.unlink(missing_ok=True)
    return was_reached


def _refuse(number):
    raise OSError(number, os.strerror(number))


def _before(module, name, hook):
    call = getattr(module, name)

    def hooked(*arguments, **options):
        hook(*arguments)
        return call(*arguments, **options)

    setattr(module, name, hooked)


def _name(call, source, target="", *_):
    """A rename that only puts a written file in the staged tree is not a step of the commit."""
    is_staged = call == "rename" and str(target).startswith(f"{os.path.dirname(source)}/new/")
    return "collect" if is_staged else call


def _count_steps(home):
    counting = threading.Lock()  # shards are written on several threads

    def hook_for(call):
        def hook(*arguments):
            with counting:
                count(*arguments)

        def count(*arguments):
            if not (home / "armed").exists() or any(str(home) in str(a) for a in arguments):
                return
            step, action, *calls = (home / "armed").read_text().split()
            if _name(call, *arguments) not in calls:
                return
            (home / "armed").write_text(" ".join([str(int(step) - 1), action, *calls]))
            if int(step) == 0 or (int(step) < 0 and action == "break"):
                (home / "reached").touch()
                if action == "die":
                    os._exit(9)
                if action == "stop":
                    signal.raise_signal(signal.SIGSTOP)
                else:
                    _refuse(errno.EIO)

        return hook

    for call in ("rename", "link", "unlink", "mkdir"):
        _before(os, call, hook_for(call))


def _keep_open_files_as_nfs_does():
    unlink = os.unlink

    def renaming(path, *, dir_fd=None):
        status = os.stat(path, dir_fd=dir_fd, follow_symlinks=False)
        held = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
        if not any(os.path.exists(h) and os.path.samestat(os.stat(h), status) for h in held):
            return unlink(path, dir_fd=dir_fd)
        hidden = os.path.join(os.path.dirname(path), f".nfs{status.st_ino:024x}")
        os.rename(path, hidden, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    os.unlink = renaming


def _serve(quirks):
    home = Path(os.environ["GRAFTD_HOME"])
    if "no-links" in quirks:
        _before(os, "link", lambda *_: _refuse(errno.ENOSYS))
    if "no-folder-renames" in quirks:
        _before(os, "rename", lambda old, _: os.path.isdir(old) and _refuse(errno.ENOTSUP))
    if "no-chmod" in quirks:
        _before(os, "chmod", lambda path, _: str(home) in str(path) or _refuse(errno.EPERM))
    if "no-tmpfile" in quirks:
        del os.O_TMPFILE
    if "no-flock" in quirks:

        def refuse_outside_the_home(file, _):
            number = file if isinstance(file, int) else file.fileno()
            if str(home) not in os.readlink(f"/proc/self/fd/{number}"):
                _refuse(errno.ENOLCK)

        _before(fcntl, "flock", refuse_outside_the_home)
    if "no-fullfsync" in quirks:
        fcntl.F_FULLFSYNC = 51
        _before(fcntl, "fcntl", lambda _, what, *rest: what == 51 and _refuse(errno.ENOTSUP))
    if "nfs-names" in quirks:
        _keep_open_files_as_nfs_does()
    if "other-host" in quirks:
        system = os.uname()
        os.uname = lambda: type(system)((system[0], "elsewhere", *system[2:]))
    if "small-disk" in quirks:
        statvfs = os.statvfs
        os.statvfs = lambda path: os.statvfs_result(
            (4096, 4096, 999, 25, 25, *statvfs(path)[5:])  # 100 KiB free
        )
    if "torn-writes" in quirks:
        _before(os, "fsync", lambda number: _tear(number, home))
    _count_steps(home)
    sys.argv[1:] = []
    runpy.run_module("graftd_daemon", run_name="__main__")


def _tear(number, home):
    path = os.readlink(f"/proc/self/fd/{number}")
    if str(home) not in path and not os.path.isdir(path):
        os.ftruncate(number, os.fstat(number).st_size // 2)


if __name__ == "__main__":
    _serve(sys.argv[1:])
