"""How time and memory grow with ten times the tensors, and with ten times the bytes.

Few machines can cache the larger files, so here both sizes are read from the disk.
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
        lambda: subprocess.run(["sh", "-c", 'cp "$0" "$1" && sync "$1"', large, out], check=True),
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
