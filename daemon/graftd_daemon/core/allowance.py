"""How much of the machine this process may use, as Slurm, systemd or a container has set it."""

import contextlib
import os
from collections.abc import Iterator
from math import ceil
from pathlib import Path


def _groups(controller: str, proc: str) -> Iterator[Path]:
    """The folders of this process's cgroups, of either version, and of all those above them."""
    try:
        memberships, mounts = (
            os.fsdecode(Path(proc, name).read_bytes()).splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for mount in mounts:
            _, _, _, root, top, *_, kind, _, options = mount.split(" ")
            is_wanted = kind == "cgroup" and controller in options.split(",")
            if is_wanted if controllers else kind == "cgroup2":
                # A container may have only its own group mounted.
                inner = (
                    Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
                )
                yield from (top / folder for folder in (inner, *inner.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in some files of a cgroup. There are none where it sets no limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (folder / name).read_bytes().split()]
        if min(numbers) > 0:
            return numbers
    return []


def memory_bytes(proc: str = "/proc/self") -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _groups("memory", proc):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder, name)
    return min(limits)


def core_quota(proc: str = "/proc/self") -> int | None:
    """How many cores' worth of time this process may take, if that is limited."""
    found = (
        _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for folder in _groups("cpu", proc)
    )
    return min((ceil(quota / period) for quota, period in filter(None, found)), default=None)


CORE_QUOTA = core_quota()


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, CORE_QUOTA or usable or 1)
