"""A tensor subclass that wraps its data states what the data now is, judged by torch."""

import pytest
import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from support.samples import saved

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")

VALUES = torch.arange(12.0).reshape(4, 3)
LOCAL = "w/3/1/_local_tensor"


@pytest.fixture(scope="module")
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def sharded(mesh, rows=4):
    return DTensor.from_local(VALUES.clone(), mesh, [Shard(0)], shape=(rows, 3), stride=(3, 1))


def load():
    return torch.load("b.pt", weights_only=False)


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        ("cast / bfloat16; save b.pt", VALUES.bfloat16()),
        ("export / b.pt --dtype float16", VALUES.half()),
        (f"cast {LOCAL} int32; save b.pt", VALUES.int()),
        (f"slice {LOCAL} :2,1:; save b.pt", VALUES[:2, 1:]),
        (f"transpose {LOCAL}; save b.pt", VALUES.T),
        ("cast / bfloat16; undo; save b.pt", VALUES),
    ],
)
def test_a_dtensor_and_its_spec_follow(daemon, mesh, script, wanted):
    weight = sharded(mesh).requires_grad_()
    daemon.run(saved({"w": weight, "same": weight, "tied": weight.detach()}, "a.pt"), "-c", script)
    state = load()
    assert state["w"] is state["same"]
    for found in state.values():
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found._spec.tensor_meta == (wanted.shape, found.to_local().stride(), wanted.dtype)
        torch.testing.assert_close((found + found).full_tensor(), 2 * wanted, rtol=0, atol=0)


def test_a_shard_changes_only_along_the_axes_that_it_has_whole(daemon, mesh):
    file = saved({"w": sharded(mesh, rows=8)}, "a.pt")
    assert "DTensor of float32 [8, 3]" in daemon.error(file, "slice", LOCAL, ":2")
    assert "one rank's part" in daemon.run(file, "-c", f"slice {LOCAL} :,:2; save b.pt").stderr
    assert (load()["w"].shape, load()["w"].to_local().shape) == ((8, 2), (4, 2))


def test_another_subclass_follows_when_its_tensors_agree(daemon):
    file = saved({"m": torch.masked.masked_tensor(VALUES, VALUES > 4)}, "a.pt")
    assert "MaskedTensor" in daemon.error(file, "slice", "m/3/_masked_data", ":2")
    daemon.run(file, "-c", "cast / float64; slice m/3/* :2; save b.pt")
    found = load()["m"]
    assert (found.dtype, found.shape) == (torch.float64, (2, 3))
    assert found.to_tensor(0).tolist() == [[0, 0, 0], [0, 0, 5]]
