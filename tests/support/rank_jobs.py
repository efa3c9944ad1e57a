"""Real distributed jobs on loopback, whose checkpoints the tests of rank files read.

Run as `python rank_jobs.py JOB FOLDER`. The libraries are imported once, and each rank is a fork.
"""

import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist


def meshes():
    """Save one state in each of the ways that FSDP jobs do, on four ranks."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed._shard.sharded_tensor import Shard as OldShard
    from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    rank = dist.get_rank()
    torch.manual_seed(0)
    whole = {"embed.weight": torch.randn(33, 6), "fc.weight": torch.randn(8, 7).bfloat16()}
    whole |= {"fc.bias": torch.randn(2), "up.weight": torch.randn(16, 3), "scale": torch.randn(5)}
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    placements = {
        "line": (line, [[Shard(0)], [Shard(1)], [Shard(0)], [Replicate()]]),
        "hybrid": (grid, [[Replicate(), Shard(0)]] * 4),
        "grid": (
            grid,
            [
                [Shard(0), Shard(0)],
                [Shard(0), Shard(1)],
                [Shard(0), Replicate()],
                [_StridedShard(0, split_factor=2), Shard(0)],  # FSDP over tensor parallelism
            ],
        ),
    }
    states = {}
    for name, (mesh, cuts) in placements.items():
        pairs = zip(whole, cuts, strict=False)
        state = states[name] = whole | {
            key: distribute_tensor(whole[key], mesh, cut, src_data_rank=None) for key, cut in pairs
        }
        os.makedirs(name, exist_ok=True)
        tied = state | {"head.weight": state["embed.weight"], "step": 7}
        torch.save(tied, f"{name}/model_world_size_4_rank_{rank}.pt")
    torch.save({"state": {0: states["line"]}}, f"line/optim_world_size_4_rank_{rank}.pt")
    state = states["line"]
    writer = dcp.FileSystemWriter("safe", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state | {"step": 7}, storage_writer=writer)
    dcp.save(state | {"step": 7}, checkpoint_id="uncoordinated", use_collectives=False)
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("hub", save_distributed=True))
    place = ShardMetadata([rank], [1], f"rank:{rank}/cpu")
    older = init_from_local_shards([OldShard(torch.ones(1), place)], 4)
    own = torch.full((2,), rank)
    for name, more in (("older", {"w": older}), ("own", {"experts": own}), ("named", {})):
        os.makedirs(name, exist_ok=True)
        torch.save(state | more, f"{name}/{'mp_' * (name == 'named')}rank_0{rank}.pt")
    if rank == 0:
        torch.save(whole, "whole.pt")


def _engine(stage, seed, is_dealt=False):
    """A model with tied, frozen and odd-sized parameters, buffers, and two groups."""
    import deepspeed

    torch.manual_seed(seed)
    nn = torch.nn
    layers = [nn.Embedding(11, 5), nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 5)]
    model = nn.Sequential(*layers, nn.Linear(5, 11, bias=False))
    model[4].weight = model[0].weight
    model[2].weight.requires_grad_(False).uniform_(0.5, 1.5)
    model[1].register_buffer("table", torch.randn(3))
    model[1].register_buffer("count", torch.tensor(seed))
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == n], "lr": n / 100} for n in (2, 1)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "sub_group_size": 30, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    if is_dealt:  # which reorders only a group with more parameters than there are ranks
        config["zero_optimization"]["round_robin_gradients"], groups = True, trained
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]


def _step(engine):
    engine.backward(engine(torch.arange(8) + dist.get_rank()).float().square().mean())
    engine.step()


def _record(engine, name):
    """Save what the live engine holds, as DeepSpeed itself gathers it."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # it links only the first group
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    named = dict(engine.module.named_parameters())
    trained = {key: p for key, p in named.items() if p.requires_grad}
    found = {
        "master": {key: safe_get_full_fp32_param(p).clone() for key, p in trained.items()},
        "lr": [group["lr"] for group in engine.optimizer.param_groups],
        "steps": engine.global_steps,
    }
    for kind in ("exp_avg", "exp_avg_sq"):
        found[kind] = {key: safe_get_full_optimizer_state(p, kind) for key, p in trained.items()}
    with deepspeed.zero.GatheredParameters(list(named.values())):
        found["module"] = {key: t.clone() for key, t in engine.module.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save(found, name)


def zero():
    """Train and save each stage, wait for the test to edit copies, and then resume from those."""
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    deepspeed.init_distributed("gloo")
    for stage in (1, 2, 3):
        engine = _engine(stage, 1)
        for step in (1, 2):
            _step(engine)
            engine.save_checkpoint(f"zero{stage}" if step == 2 else f"earlier{stage}")
        _record(engine, f"zero{stage}.live.pt")
        if dist.get_rank() == 0:
            joined = get_fp32_state_dict_from_zero_checkpoint(f"zero{stage}")
            torch.save(joined, f"zero{stage}.joined.pt")
    _step(engine := _engine(2, 1, is_dealt=True))
    engine.save_checkpoint("dealt")
    if dist.get_rank() == 0:
        torch.save(get_fp32_state_dict_from_zero_checkpoint("dealt"), "dealt.joined.pt")
        print("saved", flush=True)
        os.read(0, 1)
    dist.barrier()
    for stage in (1, 2, 3):
        if os.path.isdir(f"edited{stage}"):
            engine = _engine(stage, 2)
            engine.load_checkpoint(f"edited{stage}")
            _record(engine, f"edited{stage}.live.pt")
            _step(engine)


def _rank(job, rank, size, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=size)
    job()
    dist.barrier()


def _run(job, size):
    with tempfile.TemporaryDirectory() as meeting:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_rank, args=(job, rank, size, meeting)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return any(rank.exitcode for rank in ranks)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    os.chdir(sys.argv[2])
    torch.set_num_threads(1)
    if sys.argv[1] == "zero":
        import deepspeed.comm.torch  # noqa: F401

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a slow compile
        sys.exit(_run(zero, 3))
    import torch.distributed.checkpoint
    import torch.distributed.tensor

    sys.exit(_run(meshes, 4))
