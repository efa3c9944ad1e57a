import pytest
import torch

from graftd_daemon.compute.scans.drift import drifts
from graftd_daemon.compute.scans.numbers import CHUNK_ELEMENTS
from graftd_daemon.core import tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats.open import open_checkpoint

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def _stored(versions, tmp_path):
    torch.save(versions, tmp_path / "v.pt")
    return [tensor for _, tensor in tree.tensors(open_checkpoint(str(tmp_path / "v.pt")).root)]


def _norm(values, scale):
    return float((values[values.isfinite()] / scale).norm()) * scale


@pytest.mark.parametrize("count", [7, 2048, CHUNK_ELEMENTS + 5])
@pytest.mark.parametrize(
    ("types", "scale"),
    [
        *(([dtype] * 4, 1) for dtype in (BF16, F16, F32, F64, torch.float8_e5m2)),
        ([F32, BF16, BF16, F16], 1),
        *(([F32] * 4, scale) for scale in (1e-30, 1e30)),
        ([F64] * 4, 1e250),
    ],
)
def test_figures_are_those_of_torch(types, scale, count, tmp_path):
    torch.manual_seed(count)
    start = torch.randn(count, dtype=F64)
    exact = [(start + 0.05 * torch.randn(count, dtype=F64)) * scale for _ in types]
    exact[2][-1], exact[2][count // 2] = float("inf"), float("nan")
    versions = [values.to(dtype) for values, dtype in zip(exact, types, strict=True)]
    [found] = drifts([_stored(versions, tmp_path)], "", ReadContext())
    wide = [values.double() for values in versions]
    for n, values in enumerate(wide):
        distance = _norm(values - wide[max(n - 1, 0)], scale)
        counts = int(values.isnan().sum()), int(values.isinf().sum())
        expected = _norm(values, scale), distance, *counts
        assert [figure or 0 for figure in found[n]] == pytest.approx(expected, rel=1e-5, abs=0)


def test_a_transposed_copy_has_not_moved_and_a_gap_has_no_distance(tmp_path):
    matrix = torch.randn(100, 200)
    first, second, last = _stored([matrix, matrix.T.contiguous().T, matrix * 2], tmp_path)
    [found] = drifts([[first, second, None, last]], "", ReadContext())
    assert [found[n].distance for n in (0, 1, 3)] == [None, 0, None]
    assert found[3].norm == pytest.approx(2 * float(matrix.norm()), rel=1e-5)
