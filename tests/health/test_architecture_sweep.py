"""`check` agrees with transformers' own loading report, over tiny models of its architectures."""

import json
import math
import os
import random
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

import graftd
from support import architectures


def healthy_folder(kind):
    """`GRAFTD_TINY_MODELS` names a folder that keeps the models from one sweep to the next."""
    folder = Path(os.environ.get("GRAFTD_TINY_MODELS", "tiny"), kind)
    if not folder.exists() and not architectures.save_tiny(kind, folder):
        shutil.rmtree(folder, ignore_errors=True)
        pytest.skip("no tiny model of this type builds here")
    return folder


def mutated(source, shapes, removed, misshapen):
    """A copy with zeros for values, in which the misshapen tensors have a longer first axis."""
    header, end = {}, 0
    for key, shape in shapes.items():
        if key in misshapen:
            shape = [shape[0] + 1, *shape[1:]] if shape else [2]
        if key not in removed:
            start, end = end, end + 4 * math.prod(shape)
            header[key] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    folder = Path(f"mutated{len(list(Path().glob('mutated*')))}")
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return folder


def loads_whole(kind, folder):
    try:
        model_class = architectures.model_class(kind)
        _, report = model_class.from_pretrained(folder, output_loading_info=True)
    except RuntimeError:  # a shape is wrong
        return False
    return not report["missing_keys"]


def checked(folder):
    with graftd.open(folder, private=True) as checkpoint:
        return checkpoint.check()


def blamed(folder):
    findings = checked(folder)["findings"]
    return {
        finding["path"][1:].replace("/", ".")
        for finding in findings
        if finding["kind"] in ("missing", "shape")
    }


@pytest.mark.parametrize("kind", architectures.chosen())
def test_check_blames_what_the_loader_would_miss_or_refuse(daemon, kind):
    folder = healthy_folder(kind)
    result = checked(folder)
    if result["architecture"] is None and architectures.model_class(kind).config_class.extra_files:
        assert result["ok"]
        pytest.skip("its weights are in several files, and check says that it left them")
    try:
        is_healthy = loads_whole(kind, folder)
    except Exception as error:
        pytest.skip(f"transformers cannot load what it saved: {type(error).__name__}")
    assert result["architecture"] == architectures.TYPES[kind][1]
    # A few are initialised with NaN or Inf, or with zeros.
    found = [f for f in result["findings"] if f["kind"] not in ("nan", "inf", "zeros")]
    if not is_healthy:
        assert not result["ok"]
        pytest.skip("transformers does not load whole what it saved, and check says so")
    assert [finding for finding in found if finding["kind"] != "extra"] == []

    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    keys = sorted(shapes)
    random.Random(kind).shuffle(keys)
    half, rest = set(keys[::2]), set(keys[1::2])
    # Every tensor goes missing once and is misshapen once. Then two alone are.
    for removed, misshapen in ((half, rest), (rest, half), (set(keys[:1]), set(keys[1:2]))):
        named = blamed(mutated(folder, shapes, removed, misshapen))
        assert named & shapes.keys() <= removed | misshapen
        if (removed | misshapen) - named:
            passed = mutated(folder, shapes, removed - named, misshapen - named)
            assert loads_whole(kind, passed), sorted((removed | misshapen) - named)
