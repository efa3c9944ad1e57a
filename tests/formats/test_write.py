"""Writing a tree, with no daemon, no session and no torch."""

import json
import os
import pickle

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.core.tensor.tensor import dense
from graftd_daemon.core.tree.build import build, leaf, nested
from graftd_daemon.core.values import Scalar, new_dict
from graftd_daemon.formats import registry, safetensors
from graftd_daemon.formats.adapt import adapt
from graftd_daemon.formats.api import Checkpoint, Job, Options
from graftd_daemon.formats.open import open_checkpoint
from graftd_daemon.formats.write import write_bytes, write_tree
from graftd_protocol.errors import ExistsError, LossyError, UsageError

ARRAYS = {"a.weight": np.arange(12, dtype="f4").reshape(3, 4), "b": np.ones(5, "f4")}


def _tree(*extra):
    tensors = (leaf(k, dense(inline(a.tobytes()), "float32", a.shape)) for k, a in ARRAYS.items())
    return build(new_dict(), [*tensors, *extra])


def _load_folder(folder):
    with open(f"{folder}/model.safetensors.index.json") as file:
        shards = set(json.load(file)["weight_map"].values())
    assert len(shards) == 2
    return {key: array for name in shards for key, array in load_file(f"{folder}/{name}").items()}


def _load_gguf(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("name", "options", "format", "load"),
    [
        ("m.safetensors", {}, "safetensors", load_file),
        ("m.npz", {}, "npz", lambda path: dict(np.load(path))),
        ("m.npz", {"format": "safetensors"}, "safetensors", load_file),
        ("m/", {"shard_bytes": 48}, "hf", _load_folder),
    ],
)
def test_the_destination_and_options_choose_the_format(tmp_path, name, options, format, load):
    written = write_tree(_tree(), f"{tmp_path}/{name}", Options(**options))
    assert written.format == written.checkpoint.format == format
    np.testing.assert_equal(load(written.file), ARRAYS)


def test_a_file_in_the_way_needs_force(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes(b"mine")
    with pytest.raises(ExistsError):
        write_tree(_tree(), str(path), Options())
    assert path.read_bytes() == b"mine"
    write_tree(_tree(), str(path), Options(force=True))
    np.testing.assert_equal(load_file(path), ARRAYS)


def test_a_loss_is_refused_unless_it_is_allowed(tmp_path):
    root, path = _tree(leaf("epoch", Scalar(3))), f"{tmp_path}/m.safetensors"
    with pytest.raises(LossyError, match="/epoch"):
        write_tree(root, path, Options())
    assert not os.listdir(tmp_path)
    assert write_tree(root, path, Options(lossy=True)).is_lossy
    np.testing.assert_equal(load_file(path), ARRAYS)


def test_a_dry_run_lists_the_files_and_writes_none(tmp_path):
    written = write_tree(_tree(), f"{tmp_path}/m/", Options(dry_run=True))
    assert written.files.written == [f"{tmp_path}/m/model.safetensors"]
    assert not os.listdir(tmp_path)


def test_a_guard_can_still_refuse_once_the_files_are_written(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes(b"mine")
    calls = []

    def guard(replaced):
        calls.append(replaced)
        if len(calls) == 2:
            raise UsageError("no")

    with pytest.raises(UsageError, match="no"):
        write_tree(_tree(), str(path), Options(force=True), guard=guard)
    assert calls == [[str(path)]] * 2
    assert path.read_bytes() == b"mine"


def test_a_plain_file_is_written_whole(tmp_path):
    write_bytes(f"{tmp_path}/a.index", content := pickle.dumps(ARRAYS))
    assert (tmp_path / "a.index").read_bytes() == content


def test_adapt_flattens_then_casts_and_leaves_its_input_alone():
    root = build(new_dict(), [nested("model", _tree()), leaf("epoch", Scalar(3))])
    job = Job(root, Checkpoint(root, "torch", "", ()), "/m.pt", flat=True, dtype="float16")
    adapted = adapt(job, registry.TORCH, registry.TORCH)
    found = {path: node.value.dtype for path, node in tree.entries(adapted.root)}
    assert found == {("model", "a", "weight"): "float16", ("model", "b"): "float16"}
    assert adapted.lost == ["/epoch (int)"]
    assert job.lost == []


@pytest.fixture
def quantized(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.linspace(-1, 1, 64, dtype="f4").reshape(2, 32), kind)
    writer = gguf.GGUFWriter(tmp_path / "q.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return open_checkpoint(f"{tmp_path}/q.gguf"), blocks, gguf.dequantize(blocks, kind)


def test_blocks_are_decoded_before_the_one_plan(tmp_path, quantized, monkeypatch):
    (source, _, values), codec, jobs = quantized, safetensors.CODEC, []

    def plan(job):
        jobs.append(job)
        return codec.plan(job)

    monkeypatch.setattr(safetensors, "CODEC", codec._replace(plan=plan))
    written = write_tree(source.root, f"{tmp_path}/q.safetensors", Options(), source)
    np.testing.assert_equal(load_file(written.file), {"w": values})
    assert len(jobs) == 1


def test_another_loss_does_not_cost_gguf_its_blocks(tmp_path, quantized):
    source, blocks, _ = quantized
    entries = [nested(path[0], node, node.slot) for path, node in tree.entries(source.root)]
    root = build(source.root.value, [*entries, leaf("epoch", Scalar(3))])
    written = write_tree(root, f"{tmp_path}/copy.gguf", Options(lossy=True), source)
    np.testing.assert_equal(_load_gguf(written.file), {"w": blocks})


@pytest.mark.parametrize("format", registry.FORMATS, ids=lambda format: format.name)
def test_every_row_names_a_module_with_a_codec(format):
    assert format.codec.read.__module__.startswith(f"graftd_daemon.formats.{format.module}")
