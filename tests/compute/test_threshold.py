"""A threshold keeps what a stable sort would."""

import numpy as np
import pytest

from graftd_daemon.compute.scans import threshold
from graftd_daemon.core import dtypes
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import inline


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("distinct", [3, 50, 10**9])
def test_exactly_the_largest_are_kept_and_the_first_of_equals(monkeypatch, dtype, distinct):
    monkeypatch.setattr(threshold, "_CHUNK_ELEMENTS", 64)
    random = np.random.default_rng(distinct)
    values = random.integers(-distinct, distinct, 1500) / distinct / 3
    values = values.astype(dtypes.to_numpy(dtype))
    sizes = abs(values.astype(np.float64))
    order = np.argsort(-sizes, kind="stable")
    for rank in (1, *random.integers(1, 1500, 4), 1500):
        early, position, late = threshold.threshold_of(
            inline(values.tobytes()), dtype, rank, ReadContext()
        )
        kept = sizes > np.where(np.arange(1500) < position, early, late)
        assert set(np.flatnonzero(kept)) == {n for n in order[:rank] if sizes[n]}
