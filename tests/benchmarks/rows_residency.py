"""Handing resident tensors to another process."""

import graftd
from benchmarks.harness import row, timed


@row
def resident_state_dict(bench):
    import torch

    with graftd.open(bench.file("dense.pt")) as checkpoint:
        checkpoint.load()
        bench.compare(
            "`state_dict()` of a resident dense.pt",
            checkpoint.state_dict,
            "`torch.load(mmap=True)`",
            lambda: torch.load(bench.file("dense.pt"), mmap=True),
            1,
            runs=15,
        )


@row
def gpu(bench):
    import torch
    from safetensors.torch import load_file

    fetch = '`state_dict(device="cuda")` of'
    jobs = "`load --to cuda`", f"{fetch} resident tensors", f"{fetch} tensors that are not resident"
    if not torch.cuda.is_available():
        for job in jobs:
            bench.skip(job, "no GPU")
        return

    def synchronised(action):
        return lambda: timed(lambda: (action(), torch.cuda.synchronize()))

    bench.warm("dense.pt", "dense.safetensors")
    with graftd.open(bench.file("dense.pt")) as checkpoint:
        pinned = torch.empty(checkpoint.load(to="cuda")["bytes"], dtype=torch.uint8).pin_memory()
        bench.compare(
            jobs[0],
            lambda: checkpoint.load(to="cuda"),
            "a pinned host-to-device copy",
            synchronised(pinned.cuda),
            1.25,
            before=checkpoint.unload,
        )
        ours = synchronised(lambda: checkpoint.state_dict(device="cuda"))
        name = 'safetensors\' `load_file(device="cuda")`'
        peer = synchronised(lambda: load_file(bench.file("dense.safetensors"), device="cuda"))
        checkpoint.load(to="cuda")
        bench.compare(jobs[1], ours, name, peer, 0.05)
        checkpoint.unload()
        bench.compare(jobs[2], ours, name, peer, 0.7)
