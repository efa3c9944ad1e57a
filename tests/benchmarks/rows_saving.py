"""Saving and converting, synced to the disk on both sides."""

import threading

from benchmarks.harness import row, timed

CONVERT = """
import os, sys, torch
from safetensors.torch import save_file
save_file(torch.load(sys.argv[1]), sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""


def _rename_and_save(bench):
    script = f"mv lm_head head; save '{bench.file('out.pt')}'"
    bench.graftd("--private", bench.file("dense.pt"), "-c", script)


@row
def save(bench):
    bench.warm("dense.pt")
    bench.remove("out.pt")
    added, peak = bench.memory(lambda: _rename_and_save(bench))
    bench.limit("memory added by opening and saving dense.pt", added, 150, "MB")
    bench.limit("the daemon's peak while saving dense.pt", peak, 250, "MB")

    bench.compare(
        "rename and save dense.pt",
        lambda: _rename_and_save(bench),
        "`cp` and `sync`",
        lambda: bench.copy("dense.pt", "out.pt"),
        1.15,
        before=lambda: bench.remove("out.pt"),
        runs=9,  # a disk's speed varies more than anything else here
    )
    bench.remove("out.pt")


@row
def latency_during_a_save(bench):
    client = bench.daemon.connect()
    client.open(bench.file("dense.pt"))
    saver = threading.Thread(
        target=bench.graftd, args=(bench.file("dense.pt"), "save", bench.file("out.pt"))
    )
    saver.start()
    seconds = []
    while saver.is_alive():
        seconds.append(timed(lambda: client.do("ls", path="/model")))
    slow = sorted(seconds)[len(seconds) * 99 // 100]
    bench.limit("`graftd/ls` during a save, 99th percentile", slow * 1000, 50, "ms")
    bench.graftd(bench.file("out.pt"), "close")
    bench.remove("out.pt")


@row
def convert(bench):
    dense, out = bench.file("dense.pt"), bench.file("out.safetensors")
    bench.warm("dense.pt")
    bench.compare(
        "dense.pt to safetensors",
        lambda: bench.graftd("--private", dense, "save", out),
        "`torch.load` and `save_file`",
        lambda: bench.script(CONVERT, dense, out),
        0.7,
        before=lambda: bench.remove("out.safetensors"),
    )
    bench.restart(worker=True)
    added, _ = bench.memory(
        lambda: bench.graftd(dense, "export", "/", out, "--dtype", "float16", "-f")
    )
    bench.limit("memory added by exporting dense.pt as float16", added, 150, "MB")
    bench.remove("out.safetensors")
