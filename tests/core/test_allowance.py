"""Limits are read from the process's own cgroup and those above it."""

import os

import pytest

from graftd_daemon.core import allowance

MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V2 = "30 20 0:26 {root} TOP rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "36 27 0:32 / TOP rw - tmpfs tmpfs rw\n"
    "37 36 0:33 / TOP/memory rw - cgroup cgroup rw,memory\n"
    "38 36 0:34 / TOP/set rw - cgroup cgroup rw,cpuset\n"
    "39 36 0:35 / TOP/cpu,cpuacct rw shared:1 master:2 - cgroup cgroup rw,cpu,cpuacct"
)
SYSTEMS = {
    "slurm": (
        "0::/slurm/job_7/step_0",
        V2.format(root="/"),
        {
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/job_7/step_0/cpu.max": "max 100000",
            "slurm/job_7/memory.max": "1000",
            "slurm/job_8/memory.max": "5",
            "slurm/memory.max": "2000",
            "slurm/cpu.max": "250000 100000",
        },
        (1000, 3),
    ),
    "container": (
        "0::/docker/abc",
        V2.format(root="/docker/abc"),
        {"memory.max": "900", "memory.high": "800", "cpu.max": "50000 100000"},
        (800, 1),
    ),
    "version 1": (
        "4:memory:/slurm/job\n3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/",
        V1,
        {
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/slurm/job/memory.limit_in_bytes": "700",
            "cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/job/cpu.cfs_quota_us": "400000",
            "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        },
        (700, 4),
    ),
    "no limit": ("0::/user", V2.format(root="/"), {"user/memory.max": "max"}, (MACHINE, None)),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "limits"), SYSTEMS.values(), ids=SYSTEMS)
def test_the_tightest_limit_counts(tmp_path, groups, mounts, files, limits):
    texts = {"cgroup": groups, "mountinfo": mounts.replace("TOP", f"{tmp_path}/top")}
    for name, text in (texts | {f"top/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (allowance.memory_bytes(tmp_path), allowance.core_quota(tmp_path)) == limits


def test_a_system_without_cgroups_has_the_whole_machine(tmp_path):
    assert (allowance.memory_bytes(tmp_path), allowance.core_quota(tmp_path)) == (MACHINE, None)
