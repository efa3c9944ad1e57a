"""A run of 20 checkpoints, each the first two layers of the dense workload: 205 MB."""

import os
import shutil

from benchmarks.harness import row, timed

WRITE = """
import sys, torch
dense = torch.load(sys.argv[1], mmap=True)
model = {k: w.clone() for k, w in dense.items() if ".layers.0." in k or ".layers.1." in k}
noise = {key: 0.001 * torch.randn_like(weight) for key, weight in model.items()}
for step in range(21):
    model = {key: weight + noise[key] for key, weight in model.items()}
    torch.save({"model": model, "step": step}, f"{sys.argv[2]}/step-{step:02}.pt")
"""
LOOP = """
import glob, sys, torch
before = {}
for file in sorted(glob.glob(sys.argv[1] + "/*.pt")):
    weights = {key: weight.float() for key, weight in torch.load(file)["model"].items()}
    for key, weight in weights.items():
        print(key, weight.norm().item(), before and (weight - before[key]).norm().item())
    before = weights
"""


@row
def timeline(bench):
    run, spare, last = bench.file("run"), bench.file("spare.pt"), bench.file("run/step-20.pt")
    os.makedirs(run, exist_ok=True)
    bench.script(WRITE, bench.file("dense.pt"), run)
    os.rename(last, spare)
    os.sync()

    def first_time():
        shutil.rmtree(os.path.join(bench.daemon.home, "cache"), ignore_errors=True)
        return timed(lambda: bench.graftd(run, "timeline"))

    def one_more():
        os.rename(spare, last)  # which makes it a new version
        seconds = timed(lambda: bench.graftd(run, "timeline"))
        os.rename(last, spare)
        return seconds

    added, _ = bench.memory(first_time)
    bench.limit("memory added by `timeline` of 20 checkpoints", added, 150, "MB")
    title = "`timeline` of 20 checkpoints"
    bench.compare(title, first_time, "a torch loop", lambda: bench.script(LOOP, run), 0.1)
    bench.compare("`timeline` after one more appears", one_more, "the first time", first_time, 0.15)
    shutil.rmtree(run)
    bench.remove("spare.pt")
