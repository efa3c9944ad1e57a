"""Damaged indices must neither exhaust memory nor put a value in the wrong place."""

import pytest
import torch

import graftd
from support.daemons import status_bytes
from support.samples import saved

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def csr(offsets, columns, values=(1.0, 2.0)):
    return torch.sparse_csr_tensor(offsets, columns, values, (2, 2), check_invariants=False)


def repeated():
    indices, values = torch.zeros(1, 1).long().expand(1, 1 << 27), torch.ones(1).expand(1 << 27)
    return torch.sparse_coo_tensor(indices, values, (2,), check_invariants=False)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: csr([0, 1, 200_000_000], [0, 1]), "offsets"),
        (lambda: csr([0, 200_000_000, 2], [0, 1]), "offsets"),
        (lambda: csr([1, 2, 3], [0, 1]), "offsets"),
        (lambda: csr([0, 1, 2], [2, 1]), "outside its shape"),
        (lambda: csr([0, 1, 2], [0, -1]), "outside its shape"),
        (lambda: csr([0, 1, 2], [0, 1], torch.ones(0)), "more of them than values"),
        (repeated, "far larger"),
    ],
)
def test_they_are_refused(new_daemon, make, cause):
    daemon = new_daemon()
    with graftd.open(saved({"w": make()}, "a.pt")) as ckpt:
        for look in (ckpt.cat, ckpt.stats):
            with pytest.raises(graftd.FormatError, match=cause):
                look("w")
    assert status_bytes(daemon.pid, "VmHWM") < 300e6


def test_every_sound_layout_still_decodes(opened):
    matrix = torch.arange(24.0).reshape(4, 6).tril()
    batch = torch.stack([matrix, 2 * matrix])
    tensors = {"empty": torch.zeros(2, 2).to_sparse_csr(), "hybrid": batch.to_sparse(2)}
    tensors["hybrid_csr"] = batch.to_sparse_csr(dense_dim=1)
    for name, source in (("one", matrix), ("batch", batch)):
        tensors[f"{name}_csr"] = source.to_sparse_csr()
        tensors[f"{name}_csc"] = source.to_sparse_csc()
        tensors[f"{name}_bsr"] = source.to_sparse_bsr((2, 3))
        tensors[f"{name}_bsc"] = source.to_sparse_bsc((2, 3))
    saved({name: tensor.to_dense() for name, tensor in tensors.items()}, "dense.pt")
    result = opened(saved(tensors, "a.pt")).diff("dense.pt")
    assert (result["ok"], result["unchanged"]) == (True, len(tensors))
