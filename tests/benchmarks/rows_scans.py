"""stats, check and diff, against torch loops over tensors that are already in memory."""

import torch

from benchmarks.harness import row, timed


def _statistics(tensors):
    for tensor in tensors.values():
        wide = tensor.float()
        wide.min(), wide.max(), wide.mean(), wide.std()
        (wide == 0).sum(), wide.isnan().sum(), wide.isinf().sum()


def _finite(tensors):
    for tensor in tensors.values():
        torch.isfinite(tensor).all()


def _equal(tensors, others):
    for key, tensor in tensors.items():
        torch.equal(tensor, others[key])


@row
def scans(bench):
    dense, tuned = bench.file("dense.pt"), bench.file("tuned.pt")
    loaded, other = torch.load(dense), torch.load(tuned)
    bench.warm("dense.pt", "tuned.pt")

    def scan(name, **params):
        """In a session of its own, so that no result is remembered."""
        client = bench.daemon.connect()
        client.open(dense, private=True)
        seconds = timed(lambda: client.do(name, **params))
        client.close()
        return seconds

    for name, params, title, peer_name, peer, target in (
        ("stats", {}, "`stats` of dense.pt", "a torch loop", lambda: _statistics(loaded), 0.05),
        ("check", {}, "`check` of dense.pt", "`torch.isfinite`", lambda: _finite(loaded), 0.25),
        (
            "diff",
            {"other": tuned},
            "`diff` dense.pt with tuned.pt",
            "`torch.equal`",
            lambda: _equal(loaded, other),
            0.5,
        ),
    ):
        bench.restart(worker=True)
        added, _ = bench.memory(lambda name=name, params=params: scan(name, **params))
        bench.compare(title, lambda n=name, p=params: scan(n, **p), peer_name, peer, target)
        bench.limit(f"memory added by `{name}`", added, 150, "MB")
