"""Casting and averaging, saved and synced, and long chains of edits."""

from functools import partial

import numpy as np

import graftd
from benchmarks.harness import row

_SAVE = """
torch.save(result, sys.argv[1])
os.fsync(os.open(sys.argv[1], os.O_RDONLY))
"""
CAST = f"""
import os, sys, torch
result = {{key: tensor.half() for key, tensor in torch.load(sys.argv[2]).items()}}
{_SAVE}"""
AVERAGE = f"""
import os, sys, torch
ours, theirs = map(torch.load, sys.argv[2:])
result = {{key: ((t.float() + theirs[key]) / 2).to(t.dtype) for key, t in ours.items()}}
{_SAVE}"""


@row
def cast_and_average(bench):
    dense, tuned, out = map(bench.file, ("dense.pt", "tuned.pt", "out.pt"))
    bench.warm("dense.pt", "tuned.pt")
    for title, edit, code in (
        ("`cast` dense.pt to float16", "cast / float16", CAST),
        ("`avg` dense.pt with tuned.pt", f"avg '{tuned}'", AVERAGE),
    ):

        def ours(edit=edit):
            bench.graftd("--private", dense, "-c", f"{edit}; save '{out}'")

        bench.restart(worker=True)
        bench.remove("out.pt")
        added, _ = bench.memory(ours)
        bench.compare(
            f"{title} and save",
            ours,
            "a torch script",
            lambda code=code: bench.script(code, out, dense, tuned),
            1,
            before=lambda: bench.remove("out.pt"),
        )
        if code is CAST:
            clear = partial(bench.remove, "out.pt")
            copy = partial(bench.copy, "dense.pt", "out.pt")
            bench.compare(f"{title} and save", ours, "`cp` and `sync`", copy, 1.5, before=clear)
        bench.limit(f"memory added by {title}", added, 150, "MB")
    bench.remove("out.pt")


@row
def splits_and_concats(bench):
    """Two columns at a time are cut out of a matrix of 64 MB, as attention heads are pruned."""
    file = bench.file("matrix.npz")
    np.savez(file, w=np.random.default_rng(0).random((4096, 4096), np.float32))

    def pruned(rounds):
        ckpt = graftd.open(file, private=True)
        for number in range(rounds):
            left, width = 17 * number + 1, 4096 - 2 * number
            ckpt.split("w", ["a", "x", "b"], dim=1, sizes=[left, 2, width - left - 2])
            ckpt.rm("x")
            ckpt.concat(["a", "b"], "w", dim=1)
        return lambda: ckpt.hash("w")

    title = "Read a tensor after 200 rounds of `split` and `concat` on axis 1"
    bench.compare(title, pruned(200), "the same after 20", pruned(20), 12)
    bench.remove("matrix.npz")
