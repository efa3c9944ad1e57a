"""Which keys are quantized weights, and that an edit finds the same as a fresh look."""

import random

import numpy as np
import pytest

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Copy, Move, Remove
from graftd_daemon.core.tree.build import build, nested
from graftd_daemon.core.values import new_dict
from graftd_daemon.models import quantized
from graftd_daemon.models.quantized import index
from graftd_protocol.errors import Error
from support.schemes import FLOAT8, SAMPLES, float8, tree_of, values_of

BYTES, WORDS, FLOATS = (np.ones((8, 8), dtype) for dtype in ("uint8", "int32", "float32"))


def _module(parts, prefix="fc"):
    return {f"{prefix}.{name}": part for name, part in parts.items()}


@pytest.mark.parametrize(
    ("parts", "config", "scheme"),
    [
        ({"W_q": BYTES, "scale": FLOATS, "zero": FLOATS}, None, "hqq"),
        ({"codes": WORDS, "codebooks": FLOATS, "scales": FLOATS}, None, "aqlm"),
        ({"weight": WORDS, "scales": FLOATS, "biases": FLOATS}, None, "mlx"),
        ({"weight._data": BYTES, "weight._scale": FLOATS}, None, "quanto"),
        ({"weight": BYTES, "weight_scale": FLOATS}, None, "scaled uint8"),
        ({"weight": BYTES, "weight_scale": FLOATS}, {"quant_method": "bitnet"}, "bitnet"),
        ({"lattice": WORDS, "gain": FLOATS}, {"quant_method": "novel"}, "novel"),
        (SAMPLES["awq"]()[0], {"quant_method": "awq", "version": "GEMV"}, "awq gemv"),
        (SAMPLES["gptq 4"]()[0], {"quant_method": "gptq", "format": "marlin"}, "gptq marlin"),
        (SAMPLES["nvfp4 of ModelOpt"]()[0], None, "nvfp4"),
        (float8((192, 192), (128, 128))[0], None, "fp8"),  # or are they blocks of 96?
    ],
)
def test_what_cannot_be_decoded_is_named(parts, config, scheme):
    root = tree_of(_module(parts | {"bias": FLOATS[0]}), config)
    [group] = quantized.groups(root).values()
    assert (group.path, group.scheme, group.damaged) == (("fc", "weight"), scheme, None)
    assert scheme in group.problem
    assert (group.tensor.decoder, len(group.stored)) == (None, len(parts))


@pytest.mark.parametrize(
    "parts",
    [
        {"weight": FLOATS.astype(FLOAT8)},
        {"weight": FLOATS, "weight_scale": FLOATS, "scale": FLOATS},
        {"weight": WORDS, "bias": BYTES},
        {"layer_scale": FLOATS, "num_blocks": WORDS, "_logit_scale": FLOATS, "codes": WORDS},
    ],
)
def test_ordinary_tensors_are_no_group(parts):
    root = tree_of(_module(parts))
    assert quantized.logical(root) is root


def test_a_config_alone_reveals_an_unknown_scheme():
    assert quantized.unknown_method(tree_of({"w": FLOATS}, {"quant_method": "novel"})) == "novel"
    assert quantized.unknown_method(tree_of({"w": FLOATS}, {"quant_method": "awq"})) is None


def test_codes_that_were_cast_are_damage():
    parts, config, _ = float8()
    root = tree_of(_module(parts | {"weight": parts["weight"].astype("float16")}), config)
    assert quantized.group_at(root, ("fc", "weight_scale_inv")).damaged == ("fc", "weight")


def test_a_state_dict_within_a_checkpoint_is_found():
    parts, _, values = float8()
    root = build(new_dict(), [nested("state_dict", tree_of(_module(parts)))])
    [group] = quantized.groups_under(root, ("state_dict",))
    assert group.path == ("state_dict", "fc", "weight")
    np.testing.assert_array_equal(values_of(group), values)


def _summary(root):
    groups = {at: (set(g.stored), g.scheme, g.problem) for at, g in quantized.groups(root).items()}
    return groups, {(at, t.shape) for at, t in tree.tensors(quantized.logical(root))}


@pytest.mark.parametrize("seed", range(10))
def test_edits_keep_the_index_as_a_fresh_scan_finds_it(seed):
    chance, arrays = random.Random(seed), {}
    for number, name in enumerate(["fp8 blocks", "awq", "bnb nf4 nested", "mxfp4 experts"]):
        arrays |= _module(SAMPLES[name]()[0], f"layers.{number}")
    root = tree_of(arrays, float8()[1] if seed % 2 else None)
    for _ in range(12):
        quantized.groups(root)
        places = [at[: chance.randint(2, 5)] for at, _ in tree.walk(root, hidden=True) if at]
        source, target = chance.choice(places), ("layers", str(chance.randrange(6)))
        pairs = ((source, target + source[2:]),)
        try:
            root = chance.choice([Move(pairs), Copy(pairs), Remove((source,))]).apply(root)
        except Error:
            continue
        kept = _summary(root)
        quantized.forget()
        assert kept == _summary(root)


def test_an_edit_looks_only_at_what_it_changed(monkeypatch):
    root, seen = tree_of({f"layers.{n}.weight": FLOATS for n in range(2000)}), []
    assert not quantized.groups(root)
    monkeypatch.setattr(index, "stem_of", lambda name, *_: seen.append(name))
    assert not quantized.groups(Move(((("layers", "7"), ("layers", "x")),)).apply(root))
    assert set(seen) == {"layers", "x", "weight"}


def test_only_the_trees_of_sessions_stay_cached():
    kept, other = (tree_of(_module(float8()[0])) for _ in range(2))
    before = quantized.groups(kept), quantized.groups(other)
    quantized.keep_only([kept])
    assert quantized.groups(kept) is before[0]
    assert quantized.groups(other) is not before[1]
