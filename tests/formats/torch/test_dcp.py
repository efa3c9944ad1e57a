"""Distributed checkpoints, judged by torch.distributed.checkpoint."""

import itertools
import os
import pickle
import random
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import graftd
from support import ranks, samples
from support.comparing import assert_same_weights
from support.samples import saved

pytestmark = pytest.mark.filterwarnings("ignore")


def load(folder):
    dcp_to_torch_save(folder, "whole.pt")
    return torch.load("whole.pt", weights_only=False)


def tiled(folder, tensor, cuts, skip=0):
    """What ranks on a mesh would write: a file for each cell of the grid."""
    os.mkdir(folder)
    chunks, places = [], {}
    cells = itertools.product(*(itertools.pairwise(axis) for axis in cuts))
    for number, cell in enumerate(list(cells)[skip:]):
        corner, file = torch.Size(start for start, _ in cell), Path(folder, f"__{number}_0.distcp")
        part = tensor[tuple(slice(*span) for span in cell)].clone()
        torch.save(part, file)
        chunks.append(metadata.ChunkStorageMetadata(corner, part.shape))
        places[metadata.MetadataIndex("w", corner)] = _StorageInfo(
            file.name, 0, file.stat().st_size
        )
    properties = metadata.TensorProperties(tensor.dtype)
    described = {"w": metadata.TensorStorageMetadata(properties, tensor.shape, chunks)}
    index = metadata.Metadata(described, {"w": ("w",)}, places)
    Path(folder, ".metadata").write_bytes(pickle.dumps(index))
    return folder


def test_what_two_ranks_saved_is_edited_and_loads_at_any_world_size(opened):
    torch.manual_seed(0)
    model = {"a.weight": torch.randn(5, 7), "b.weight": torch.randn(3, 1).bfloat16()}
    state = {"model": model | {"c": torch.randn(2, 3, 5)}, "step": 7, "name": "run"}
    ranks.run(2, f"save:{samples.saved(state, 'before.pt')}:run")
    checkpoint = opened("run")
    assert_same_weights(checkpoint.state_dict("/model"), state["model"])
    checkpoint.export("/model", "model.safetensors")
    assert_same_weights(load_file("model.safetensors"), state["model"])

    checkpoint.mv("/model/a", "/model/z")
    checkpoint.rm("/model/c")
    checkpoint.set("/step", 8)
    checkpoint["/model/b/weight"] = model["b.weight"] * 2
    checkpoint.save()
    edited = {"z.weight": model["a.weight"], "b.weight": model["b.weight"] * 2}
    torch.save({"model": edited, "step": 8, "name": "run"}, "after.pt")
    opened("before.pt").save("converted", format="dcp")
    ranks.run(2, "load:after.pt:run", "load:before.pt:converted")
    ranks.run(3, "load:after.pt:run")
    assert_same_weights(load("run")["model"], edited)


@pytest.mark.parametrize("seed", range(12))
def test_any_grid_of_chunks_reads_as_the_whole(opened, seed):
    chance = random.Random(seed)
    shape = [chance.randint(1, 9) for _ in range(chance.randint(1, 4))]
    shape[-1] *= 40_000 if seed == 0 else 1  # reads that start and end inside chunks
    dtype = chance.choice([torch.float32, torch.bfloat16, torch.int64, torch.complex64])
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).mul(99).to(dtype)
    cuts = [sorted([0, n, *chance.choices(range(n + 1), k=chance.randint(0, 2))]) for n in shape]
    checkpoint = opened(tiled("grid", tensor, cuts))
    assert torch.equal(checkpoint["/w"], tensor)
    starts = [chance.randrange(n) for n in shape]
    part = checkpoint["/w[" + ",".join(f"{start}::2" for start in starts) + "]"]
    assert torch.equal(part, tensor[tuple(slice(start, None, 2) for start in starts)])
    checkpoint.save("copy")
    assert_same_weights(load("copy"), {"w": tensor})


def test_training_resumes_from_an_edited_checkpoint(opened):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def trained(seed):
        model = samples.network(seed)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        model(torch.randn(6, 3, 4, 4)).square().mean().backward()
        optimizer.step()
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        return model, optimizer, state

    model, optimizer, state = trained(0)
    dcp.save(state, checkpoint_id="run")
    checkpoint = opened("run")
    checkpoint.set("/optimizer/param_groups/*/lr", 1e-5)
    checkpoint.save()
    new_model, new_optimizer, state = trained(1)
    dcp.load(state, checkpoint_id="run")
    set_state_dict(
        new_model,
        new_optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    assert_same_weights(new_model.state_dict(), model.state_dict())
    assert new_optimizer.param_groups[0]["lr"] == 1e-5
    assert new_optimizer.param_groups[0]["betas"] == (0.9, 0.999)
    for new, old in zip(new_optimizer.state.values(), optimizer.state.values(), strict=True):
        assert_same_weights(new, old)


def test_a_rename_rewrites_only_the_metadata_and_a_removal_leaves_no_bytes(opened):
    secret = torch.full((64,), 1234.5)
    dcp.save({"a": torch.ones(4), "secret": secret}, checkpoint_id="run")
    before = os.stat("run/__0_0.distcp")
    checkpoint = opened("run/__0_0.distcp")
    checkpoint.mv("/a", "/b")
    checkpoint.save()
    assert os.stat("run/__0_0.distcp")[:2] == before[:2]
    assert_same_weights(load("run"), {"b": torch.ones(4), "secret": secret})
    checkpoint.rm("/secret")
    checkpoint.save()
    assert_same_weights(load("run"), {"b": torch.ones(4)})
    assert all(secret.numpy().tobytes() not in f.read_bytes() for f in Path("run").iterdir())
    checkpoint.undo()
    checkpoint.save()
    assert_same_weights(load("run"), {"b": torch.ones(4), "secret": secret})


def test_edits_survive_a_killed_daemon(new_daemon):
    daemon, tensor = new_daemon(), torch.randn(4, 6)
    tiled("run", tensor, [[0, 2, 4], [0, 3, 6]])
    daemon.run("run", "-c", "cp w twin; mv w v")
    daemon.kill()
    daemon.run("run", "save")
    assert_same_weights(load("run"), {"v": tensor, "twin": tensor})


def test_keys_that_would_collide_are_refused(opened):
    torch.save({"a": {"b": torch.ones(1)}, "a.b": torch.ones(1)}, "m.pt")
    with pytest.raises(graftd.Error, match=r"would both be stored as 'a\.b'"):
        opened("m.pt").save("run", format="dcp")
    assert not os.path.exists("run")


def test_the_metadata_runs_nothing(opened):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (os.path.abspath("ran"),)

    dcp.save({"w": torch.ones(2), "trap": Trap()}, checkpoint_id="run")
    index = pickle.loads(Path("run/.metadata").read_bytes())
    index.storage_meta = Trap()
    Path("run/.metadata").write_bytes(pickle.dumps(index))
    checkpoint = opened("run")
    checkpoint.save("copy")
    assert checkpoint["/w"].tolist() == [1, 1]
    assert not os.path.exists("ran")


def _flip(file):
    content = Path(file).read_bytes()
    Path(file).write_bytes(content.replace(bytes.fromhex("0000803f"), bytes(4), 1))


def _lead_outside(_):
    index = pickle.loads(Path("run/.metadata").read_bytes())
    os.rename("run/__1_0.distcp", "outside")
    list(index.storage_data.values())[1].relative_path = "../outside"
    Path("run/.metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize(
    ("accident", "cause"),
    [
        (os.remove, r"__1_0.distcp is missing, with chunks of 1 value: w"),
        (lambda file: os.truncate(file, 100), "__1_0.distcp is truncated"),
        (lambda _: os.remove("run/.metadata"), "its .metadata is missing"),
        (lambda _: os.truncate("run/.metadata", 200), "truncated"),
        (_flip, "CRC mismatch in w"),
        (_lead_outside, "outside"),
    ],
)
def test_damage_is_named(opened, accident, cause):
    tiled("run", torch.ones(4, 6), [[0, 4], [0, 3, 6]])
    accident("run/__1_0.distcp")
    with pytest.raises(graftd.FormatError, match=cause):
        opened("run").save("copy")
    assert not os.path.exists("copy")


def test_a_tensor_with_a_hole_is_refused(opened):
    with pytest.raises(graftd.FormatError, match="hold 12 of its 24 elements"):
        opened(tiled("run", torch.ones(4, 6), [[0, 4], [0, 3, 6]], skip=1))


def test_another_format_is_not_written_beside_a_distributed_checkpoint(daemon):
    daemon.run(saved({"w": torch.ones(2)}, "a.pt"), "export", "/", "run", "--format", "dcp")
    assert "--format dcp" in daemon.error("a.pt", "save", "run")
