"""Every reference checkpoint gives its hashes, and loads the same after a save."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.utils.serialization import config

import graftd
from support import corpus
from support.comparing import assert_same, assert_same_weights, load_trusted, raw_bytes

TORCH = corpus.healthy("torch_zip", "torch_legacy")
ALL = TORCH + corpus.healthy("safetensors", "hf_folder")


@pytest.mark.parametrize("name", ALL)
def test_hashes_match_the_reference_loader(opened, name):
    assert corpus.digests(opened(corpus.path(name)).hash()) == corpus.expected_digests(name)


def _computed_offsets(path):
    with config.patch("load.calculate_storage_offsets", True):
        return load_trusted(path, mmap=True)


LOADERS = {
    "weights_only": lambda path: torch.load(path, "cpu", weights_only=True),
    "computed offsets": _computed_offsets,
    "meta": lambda path: load_trusted(path, map_location="meta"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TORCH)
def test_a_saved_torch_file_loads_every_way_that_its_source_did(opened, tmp_path, name):
    source, path = corpus.path(name), corpus.copy(name, tmp_path)
    checkpoint = opened(path)
    devices = checkpoint.device()["tensors"]
    checkpoint.save()
    trusted = name.startswith("generated")
    load = load_trusted if trusted else LOADERS["weights_only"]
    assert_same(load(path), load(source))
    assert checkpoint.device()["tensors"] == devices
    assert corpus.digests(checkpoint.hash()) == corpus.expected_digests(name)
    for way, loader in LOADERS.items():
        try:
            expected = loader(source)
        except Exception:
            continue
        if way == "computed offsets":  # every storage is one mapping, so only values compare
            assert repr(_tensor_bytes(loader(path))) == repr(_tensor_bytes(load(source)))
        else:
            assert_same(loader(path), expected)


def _tensor_bytes(value):
    if isinstance(value, torch.Tensor):
        return raw_bytes(value)
    items = value.values() if isinstance(value, dict) else value
    return (
        [_tensor_bytes(item) for item in items] if isinstance(value, dict | list | tuple) else None
    )


@pytest.mark.parametrize("name", corpus.healthy("safetensors"))
def test_a_saved_safetensors_file_is_the_same(opened, tmp_path, name):
    path = corpus.copy(name, tmp_path)
    opened(path).save()
    with safe_open(path, "pt") as new, safe_open(corpus.path(name), "pt") as old:
        assert (new.metadata(), new.offset_keys()) == (old.metadata(), old.offset_keys())
        assert_same_weights(
            *({key: f.get_tensor(key) for key in f.offset_keys()} for f in (new, old))
        )


@pytest.mark.parametrize("name", corpus.healthy("hf_folder"))
def test_a_saved_folder_has_the_same_files_and_weights(opened, tmp_path, name):
    opened(corpus.path(name)).save("copy/")
    names = sorted(file.name for file in corpus.path(name).iterdir())
    assert sorted(file.name for file in (tmp_path / "copy").iterdir()) == names
    for file in names:
        new, old = tmp_path / "copy" / file, corpus.path(name) / file
        if file.endswith(".json"):
            assert new.read_text().strip() == old.read_text().strip()
        else:
            load = torch.load if file.endswith(".bin") else load_file
            assert_same_weights(load(new), load(old))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty.pt", "the file is empty"),
        ("flipped_byte.pt", "CRC mismatch in conv1.weight"),
        ("html_page.pt", "an HTML page, not a checkpoint"),
        ("lfs_pointer.safetensors", "a Git LFS pointer, not the weights"),
        ("missing_shard", "model-00002-of-00003.safetensors is missing"),
        ("truncated.pt", "the file is truncated"),
        ("truncated.safetensors", "the file is truncated"),
        ("truncated_legacy.pth", "the file is truncated"),
    ],
)
def test_a_broken_file_has_its_cause_named(opened, name, cause):
    with pytest.raises(graftd.FormatError, match=cause):
        opened(corpus.path(f"generated/broken/{name}")).hash()
