"""Put several finished files in a folder so that a reader sees all of the old or all of the new.

Where the system can swap two folders in one step:

    1. build a twin of the folder: the new files, and hard links to everything else
    2. swap, which is the commit
    3. bring the original folder up to date too, and swap back

Step 3 keeps the folder itself, so a shell or a trainer that is inside it is not left in a deleted
one. Elsewhere (NFS, a mount point) the new files are gathered in a hidden folder and renamed in,
with the file that loaders start from removed first and restored last. No mix ever loads, and if
the daemon dies in between, `finish_interrupted` completes the commit on the next open.
"""

import contextlib
import json
import os
import shutil

from graftd_daemon.storage import system
from graftd_daemon.storage.output import Output, remove, temporary_path

_PENDING = ".graftd-commit"
_MANIFEST = ".graftd-manifest"
_MOST_LINKS = 20_000


def create_folder(folder: str, files: dict[str, Output]) -> None:
    staging = temporary_path(os.path.dirname(folder))
    try:
        _gather(staging, files)
        os.rename(staging, folder)
    finally:
        remove(staging)
    system.sync_folder(os.path.dirname(folder))


def update_folder(
    folder: str, files: dict[str, Output], superseded: list[str], whole_folder: bool = True
) -> None:
    """The last of `files` is the one that loaders start from.

    `whole_folder` is false for a checkpoint that merely lies in a folder among other things.
    """
    if len(files) == 1 and not superseded:
        [(name, output)] = files.items()
        output.replace(os.path.join(folder, name))
        return
    staging = temporary_path(folder)
    try:
        _gather(staging, files)
        if not whole_folder or not _swap_in(folder, staging, list(files), superseded):
            with open(os.path.join(staging, _MANIFEST), "w", encoding="ascii") as manifest:
                json.dump([list(files), superseded], manifest)
                manifest.flush()
                os.fsync(manifest.fileno())
            os.rename(staging, os.path.join(folder, _PENDING))
            system.sync_folder(folder)
            finish_interrupted(folder)
    finally:
        remove(staging)


def _gather(staging: str, files: dict[str, Output]) -> None:
    os.mkdir(staging)
    for name, output in files.items():
        path = os.path.join(staging, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        output.name(path)
    _sync_tree(staging)


def _sync_tree(top: str) -> None:
    for folder, _, _ in os.walk(top):
        system.sync_folder(folder)


def _link_tree(source: str, target: str, skipped: set[str], budget: list[int]) -> None:
    os.makedirs(target, exist_ok=True)
    with os.scandir(source) as entries:
        for entry in entries:
            budget[0] -= 1
            if budget[0] < 0:
                raise OSError("too many files to link")
            if entry.path in skipped:
                continue
            twin = os.path.join(target, entry.name)
            if entry.is_dir(follow_symlinks=False):
                _link_tree(entry.path, twin, skipped, budget)
            else:
                os.link(entry.path, twin, follow_symlinks=False)


def _swap_in(folder: str, staging: str, names: list[str], superseded: list[str]) -> bool:
    twin = temporary_path(os.path.dirname(folder))
    skipped = {staging, *(os.path.join(folder, name) for name in names + superseded)}
    try:
        try:
            _link_tree(folder, twin, skipped, [_MOST_LINKS])
            _link_tree(staging, twin, set(), [_MOST_LINKS])
            shutil.copymode(folder, twin)
            _sync_tree(twin)
        except OSError:
            return False
        before = set(os.listdir(twin))
        if not system.exchange(folder, twin):
            return False
        system.sync_folder(os.path.dirname(folder))
        with contextlib.suppress(OSError):  # the commit stands, whichever folder ends up holding it
            _move_in(twin, os.path.join(twin, os.path.basename(staging)), names, superseded)
            if system.exchange(folder, twin):
                system.sync_folder(os.path.dirname(folder))
                for name in set(os.listdir(twin)) - before:  # somebody wrote it in that instant
                    os.rename(os.path.join(twin, name), os.path.join(folder, name))
        return True
    finally:
        remove(twin)


def _move_in(folder: str, staging: str, names: list[str], superseded: list[str]) -> None:
    """Safe to repeat after a crash: a file that has left `staging` is already in place."""
    waiting = [name for name in names if os.path.lexists(os.path.join(staging, name))]
    for name in (*waiting[-1:], *superseded):
        remove(os.path.join(folder, name))
    for name in waiting:
        if name == waiting[-1]:
            system.sync_folder(folder)
        os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        os.rename(os.path.join(staging, name), os.path.join(folder, name))
    system.sync_folder(folder)
    remove(staging)


def finish_interrupted(folder: str) -> None:
    pending = os.path.join(folder, _PENDING)
    try:
        # One that came with a download must not be able to remove anything.
        if os.path.islink(pending) or os.stat(pending).st_uid != os.getuid():
            return
        with open(os.path.join(pending, _MANIFEST), encoding="ascii") as manifest:
            names, superseded = json.load(manifest)
        targets = [os.path.join(folder, name) for name in names + superseded]
    except (OSError, ValueError, TypeError):
        return
    inside = os.path.realpath(folder) + os.sep
    if all(
        (os.path.realpath(os.path.dirname(target)) + os.sep).startswith(inside)
        and not os.path.isdir(target)
        for target in targets
    ):
        _move_in(folder, pending, names, superseded)
