"""Run as a script, it is one rank of a real gloo group on loopback. `run` starts them all."""

import os
import subprocess
import sys
import tempfile


def run(world_size, *steps):
    """Each step is `save:FILE:FOLDER` or `load:FILE:FOLDER`, where FILE has the whole values."""
    with tempfile.TemporaryDirectory() as meeting:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-P", __file__, str(rank), str(world_size), meeting, *steps],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(world_size)
        ]
        try:
            for rank in ranks:
                _, errors = rank.communicate(timeout=240)
                assert rank.returncode == 0, errors
        finally:
            for rank in ranks:
                rank.kill()


def _main(rank, world_size, meeting, *steps):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
    from torch.utils._pytree import tree_leaves, tree_map

    dist.init_process_group(
        "gloo", init_method=f"file://{meeting}/store", rank=int(rank), world_size=int(world_size)
    )
    mesh = init_device_mesh("cpu", (int(world_size),))

    def spread(value, axis):
        if not isinstance(value, torch.Tensor) or not value.dim():
            return value
        return distribute_tensor(value, mesh, [Shard(axis % value.dim())])

    def blank(value):
        return spread(torch.zeros_like(value), 0) if torch.is_tensor(value) else type(value)()

    for action, file, folder in (step.split(":") for step in steps):
        whole = torch.load(file)
        if action == "save":
            dcp.save(tree_map(lambda v: spread(v, -1), whole), checkpoint_id=folder)
            continue
        state = tree_map(blank, whole)
        dcp.load(state, checkpoint_id=folder)
        for found, wanted in zip(tree_leaves(state), tree_leaves(whole), strict=True):
            found = found.full_tensor() if isinstance(found, DTensor) else found
            same = torch.equal(found, wanted) if torch.is_tensor(wanted) else found == wanted
            assert same, (folder, found, wanted)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
