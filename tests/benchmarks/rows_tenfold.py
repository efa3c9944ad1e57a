"""How time and memory grow with ten times the tensors, and with ten times the bytes.

Few machines can cache ten times dense.pt. So scans are measured twice: in the cache, from a third
of its size, and on the disk, beside the growth of a plain read and a plain copy.
"""

import os
import shutil
import subprocess

from benchmarks.harness import row, timed

GROWTH = 12


def _tenfold(bench, name):
    """graftd writes it, since torch would need it all in memory."""
    copies = "; ".join(f"cp 0 {number}" for number in range(1, 10))
    script = f"mv '/*' /0/; {copies}; save -f '{bench.file('10x-' + name)}'"
    bench.graftd("--private", bench.file(name), "-c", script)
    bench.restart()
    return bench.file("10x-" + name)


def _uncache(*files):
    for file in files:
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@row
def tensors(bench):
    """Only many.pt: the header would be more than safetensors allows."""
    large = _tenfold(bench, "many.pt")
    bench.compare(
        "open many.pt with ten times the tensors",
        lambda: bench.graftd(large, "ls"),
        "the usual size",
        lambda: bench.graftd(bench.file("many.pt"), "ls"),
        GROWTH,
        before=bench.restart,
    )
    bench.restart()
    _, peak = bench.memory(lambda: bench.graftd(large, "ls"))
    bench.limit("the daemon's peak with that open", peak, 4000, "MB")
    bench.remove("10x-many.pt")


@row
def cached(bench):
    for name in ("dense.pt", "tuned.pt"):
        script = f"slice **/weight 1::3; save -f '{bench.file('third-' + name)}'"
        bench.graftd("--private", bench.file(name), "-c", script)
        _tenfold(bench, "third-" + name)
    names = [f"{size}third-{name}" for size in ("", "10x-") for name in ("dense.pt", "tuned.pt")]
    bench.warm(*names)
    bench.restart(worker=True)

    def scan(command, size):
        client = bench.daemon.connect()
        client.open(bench.file(f"{size}third-dense.pt"), private=True)
        params = {"other": bench.file(f"{size}third-tuned.pt")} if command == "diff" else {}
        seconds = timed(lambda: client.do(command, **params))
        client.close()
        return seconds

    for command in ("stats", "check", "diff"):
        bench.compare(
            f"`{command}` of 7 GB in the cache",
            lambda command=command: scan(command, "10x-"),
            "a tenth of that",
            lambda command=command: scan(command, ""),
            GROWTH,
        )
    bench.remove(*names)


@row
def size(bench):
    dense, out = bench.file("dense.pt"), bench.file("out.pt")
    if shutil.disk_usage(bench.folder).free < 22 * os.path.getsize(dense):
        return bench.skip("ten times the bytes", "the disk is too small")
    large, peaks = _tenfold(bench, "dense.pt"), []

    def run(file, script, status=0):
        seconds = []

        def call():
            seconds.append(
                timed(lambda: bench.graftd("--private", file, "-c", script, status=status))
            )

        peaks.append(bench.memory(call)[0])
        return seconds[0]

    def fresh():
        bench.remove("out.pt", "out.safetensors")
        bench.restart(worker=True)
        _uncache(dense, large)

    def copy(file):
        subprocess.run(["sh", "-c", 'cp "$0" "$1" && sync "$1"', file, out], check=True)

    for title, floor in (("a plain read", bench.warm), ("`cp` and `sync`", copy)):
        bench.compare(
            f"{title} with ten times the bytes",
            lambda floor=floor: floor(large),
            "the usual size",
            lambda floor=floor: floor(dense),
            None,
            before=fresh,
            runs=1,
        )
    for title, script in (
        ("`ls`", "ls"),
        ("`stats`", "stats"),
        ("`check`", "check"),
        ("convert to safetensors", f"save '{bench.file('out.safetensors')}'"),
        ("save", f"save '{out}'"),
    ):
        bench.compare(
            f"{title} with ten times the bytes",
            lambda script=script: run(large, script),
            "the usual size",
            lambda script=script: run(dense, script),
            GROWTH,
            before=fresh,
            runs=1,
        )
    bench.compare(
        "save with ten times the bytes",
        lambda: run(large, f"save '{out}'"),
        "`cp` and `sync`",
        lambda: copy(large),
        1.15,
        before=fresh,
        runs=1,
    )
    bench.remove("out.pt")
    tuned = _tenfold(bench, "tuned.pt")
    bench.compare(
        "`diff` with ten times the bytes",
        lambda: run(large, f"diff '{tuned}'", 1),
        "the usual size",
        lambda: run(dense, f"diff '{bench.file('tuned.pt')}'", 1),
        GROWTH,
        before=lambda: (fresh(), _uncache(tuned, bench.file("tuned.pt"))),
        runs=1,
    )
    bench.limit("the most memory that any of those added", max(peaks), 150, "MB")
    return bench.remove("10x-dense.pt", "10x-tuned.pt")
