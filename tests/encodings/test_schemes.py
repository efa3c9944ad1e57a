"""Every scheme decodes the values that its codes were packed from, and notices damage."""

import random

import numpy as np
import pytest

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.encoding import decoded
from graftd_daemon.encodings import matrix
from graftd_daemon.models import quantized
from graftd_protocol.errors import FormatError
from support.schemes import SAMPLES, gptq, tree_of, values_of


def _group(parts, config):
    root = tree_of({f"net.fc.{name}": part for name, part in parts.items()}, config)
    [group] = quantized.groups(root).values()
    assert [path for path, _ in tree.tensors(quantized.logical(root))] == [group.path]
    return group


@pytest.mark.parametrize("name", SAMPLES)
def test_any_range_of_a_weight_decodes(name, monkeypatch):
    parts, config, values = SAMPLES[name]()
    group, chance = _group(parts, config), random.Random(0)
    assert len(group.stored) == len(parts)
    np.testing.assert_array_equal(values_of(group), values, strict=True)
    monkeypatch.setattr(matrix, "_VALUES_AT_ONCE", 500)
    monkeypatch.setattr(matrix, "_WINDOW_BYTES", 700)
    data, expected = decoded(group.tensor).storage.data, values.tobytes()
    for _ in range(20):
        start, count = chance.randrange(len(expected)), chance.choice([1, 50, 3000, 50_000])
        assert data.read(start, count) == expected[start : start + count]


@pytest.mark.parametrize("name", [name for name in SAMPLES if SAMPLES[name]()[1]])
def test_a_missing_or_misshapen_part_is_damage_at_its_path(name):
    parts, config, _ = SAMPLES[name]()
    optional = {"_weight_zero_point"} if config.get("desc_act") else {"_weight_zero_point", "g_idx"}
    for key in list(parts)[1:]:
        path = ("net", "fc", *key.split("."))
        if key not in optional:
            group = _group({other: parts[other] for other in parts if other != key}, config)
            assert (group.damaged, decoded(group.tensor)) == (path, None)
            assert "is missing" in str(group.refusal())
        group = _group(parts | {key: np.ones((5, 13), parts[key].dtype)}, config)
        assert group.damaged == path


def test_a_group_number_out_of_range_is_an_error():
    parts, config, _ = gptq()
    parts["g_idx"][5] = -2
    with pytest.raises(FormatError, match="g_idx is damaged"):
        values_of(_group(parts, config))


@pytest.mark.parametrize("stored", [0x77777777, 0x88888888])
def test_symmetric_gptq_needs_no_config(stored):
    parts, config, _ = gptq(is_v2=True)
    assert "only its config tells" in _group(parts, None).problem
    middle, given = (
        np.full((3, 12), word, "uint32").view("int32") for word in (0x88888888, stored)
    )
    expected = values_of(_group(parts | {"qzeros": middle}, config))
    np.testing.assert_array_equal(values_of(_group(parts | {"qzeros": given}, None)), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", SAMPLES)
def test_values_are_rounded_once(name, dtype):
    parts, config, values = SAMPLES[name]()
    assert values_of(_group(parts, config), dtype).tobytes() == values.astype(dtype).tobytes()
