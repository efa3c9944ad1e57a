"""A run that diverged has whole tensors of NaN, or long stretches. Every scan must count them."""

import math
import random

import h5py
import numpy as np
import pytest
import torch

from support.samples import saved

# Stacked with others, one chunk, several chunks, and several spans on several threads.
SIZES = (3, 9_000, 600_000, 9_000_000)


def diverged(chance, size, dtype):
    tensor = torch.randn(size).to(dtype)
    for _ in range(chance.randrange(1, 4)):
        start, end = sorted(chance.choice([0, size, chance.randrange(size)]) for _ in range(2))
        tensor[start:end] = chance.choice([math.nan, math.nan, math.inf, -math.inf, 0])
    return tensor


def counts(*tensors):
    return {
        "nan": sum(int(tensor.isnan().sum()) for tensor in tensors),
        "inf": sum(int(tensor.isinf().sum()) for tensor in tensors),
    }


@pytest.mark.parametrize(
    ("seed", "dtype", "device"),
    [(0, torch.float32, None), (1, torch.bfloat16, None), (2, torch.half, "cpu:0")],
)
def test_every_scan_agrees_with_torch(opened, seed, dtype, device):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    state = {f"some{n}": diverged(chance, size, dtype) for n, size in enumerate(SIZES * 2)}
    for name, value in (("nan", math.nan), ("inf", math.inf)):
        state |= {f"{name}{size}": torch.full((size,), value, dtype=dtype) for size in SIZES}
    saved({key: torch.ones_like(tensor) for key, tensor in state.items()}, "healthy.pt")
    ckpt = opened(saved(state, "a.pt"))
    if device:
        ckpt.load(to=device)

    stats, report = ckpt.stats(), ckpt.check()
    changes = {each["path"]: each for each in ckpt.diff("healthy.pt")["differences"]}
    findings = {(each["path"], each["kind"]): each for each in report["findings"]}
    assert counts(*state.values()).items() <= stats["total"].items() and not report["ok"]
    assert len(stats["tensors"]) == len(state)
    for row in stats["tensors"]:
        path, tensor = row["path"], state[row["path"][1:]]
        wanted, finite = counts(tensor), tensor[tensor.isfinite()].double()
        histogram, picture = ckpt.hist(path), ckpt.heatmap(path, rows=4, columns=4)
        for result in (row, histogram, picture):
            assert wanted.items() <= result.items(), path
        assert row["zeros"] == int((tensor == 0).sum())
        assert row["mean"] == (
            pytest.approx(float(finite.mean()), abs=1e-6) if len(finite) else None
        )
        assert sum(histogram["counts"]) == len(finite)
        assert sum(cell[2] for cell in picture["flagged"]) == wanted["nan"]
        assert (changes[path]["newNan"], changes[path]["newInf"]) == tuple(wanted.values())
        for kind, hits in (("nan", tensor.isnan()), ("inf", tensor.isinf())):
            found = findings.get((path, kind))
            first = [int(hits.byte().argmax())]
            assert (found and (found["count"], found["index"])) == (
                (wanted[kind], first) if wanted[kind] else None
            )


def test_only_a_single_best_score_may_be_infinite(opened):
    state = {"best_loss": torch.tensor(math.inf), "best_model.token": torch.full((4,), math.inf)}
    [finding] = opened(saved(state, "a.pt")).check()["findings"]
    assert finding["path"] == "/best_model/token"


def test_what_cannot_be_searched_is_named(daemon):
    with h5py.File("a.h5", "w") as file:
        file["records"] = np.array([(1, math.nan)], [("a", "i1"), ("b", "f8")])
        file["text"], file["plain"] = "words", np.ones(2)
    assert daemon.run("a.h5", "check").stderr.endswith("not plain tensors: /records\n")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_tensor_is_not_tied_to_its_transpose(opened):
    matrix = torch.tensor([[0, 0, math.nan], [1, 0, 0]]).to_sparse_csr()
    findings = opened(saved({"a": matrix, "b": matrix.t()}, "a.pt")).check()["findings"]
    assert [finding["index"] for finding in findings] == [[0, 2], [2, 0]]
