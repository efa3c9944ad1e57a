"""Checkpoints of many ranks, beside DeepSpeed's script and torch's reader. Saves are synced."""

import importlib.util
import shutil
from pathlib import Path

from benchmarks.harness import row

# Stage 3 on eight ranks, with Adam's moments, in the layout that DeepSpeed writes.
WRITE = """
import os, sys, torch
folder, ranks = sys.argv[1], 8
shapes = {f"layers.{n}.weight": torch.Size((2048, 2048)) for n in range(int(sys.argv[2]))}
os.makedirs(folder + "/global_step1")
open(folder + "/latest", "w").write("global_step1")
model = {"module": {key: torch.empty(0) for key in shapes}, "param_shapes": [shapes]}
model |= {"buffer_names": [], "shared_params": {}, "ds_version": "0.20.3"}
for rank in range(ranks):
    stem = f"{folder}/global_step1/zero_pp_rank_{rank}_mp_rank_00"
    flat = torch.rand(sum(shape.numel() for shape in shapes.values()) // ranks)
    adam = {"state": {0: {"step": 1, "exp_avg": flat / 2, "exp_avg_sq": flat / 4}}}
    adam["param_groups"] = [{"lr": 1e-4, "params": [0]}]
    state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
    state["optimizer_state_dict"] = adam
    torch.save({"optimizer_state_dict": state}, stem + "_optim_states.pt")
    torch.save(model, stem + "_model_states.pt")
"""
PEER = """
import os, sys
os.environ["DS_ACCELERATOR"] = "cpu"
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
convert(sys.argv[1], sys.argv[2], safe_serialization=True)
os.fsync(os.open(sys.argv[2] + "/model.safetensors", os.O_RDONLY))
"""


@row
def zero(bench, layers=120):
    title = "ZeRO stage 3 of 2 GB to safetensors"
    if not importlib.util.find_spec("deepspeed"):
        bench.skip(title, "needs deepspeed")
        return
    folder, out = bench.file("zero"), bench.file("joined")
    bench.script(WRITE, folder, layers)
    bench.restart()

    def ours():
        bench.graftd("--private", folder, "export", "model", f"{out}/")

    def theirs():
        bench.script(PEER, folder, out)

    def clear():
        shutil.rmtree(out, ignore_errors=True)

    bench.limit(f"{title}: memory added", bench.memory(ours)[0], 150, "MB")
    bench.compare(title, ours, "zero_to_fp32.py", theirs, 0.3, before=clear)
    clear()
    shutil.rmtree(folder)


# The rank files are sparse, since opening reads only the index. Writing it takes several GB.
WRITE_INDEX = """
import itertools, os, pickle, sys, torch
from torch.distributed.checkpoint import metadata as M
from torch.distributed.checkpoint.filesystem import _StorageInfo
folder, ranks, length = sys.argv[1], 1024, 8 * 8192 * 4 + 1500
names = [f"model.layers.{n}.weight" for n in range(int(sys.argv[2]))]
files = [f"__{rank}_0.distcp" for rank in range(ranks)]
def described():
    size = lambda *numbers: torch.Size(list(numbers))
    chunks = [M.ChunkStorageMetadata(size(8 * r, 0), size(8, 8192)) for r in range(ranks)]
    return M.TensorStorageMetadata(M.TensorProperties(torch.float32), size(8 * ranks, 8192), chunks)
places = {
    M.MetadataIndex(name, (8 * rank, 0), rank): _StorageInfo(files[rank], n * length, length)
    for rank, (n, name) in itertools.product(range(ranks), enumerate(names))
}
os.makedirs(folder)
with open(folder + "/.metadata", "wb") as file:
    pickle.dump(M.Metadata({name: described() for name in names}, None, places), file)
for name in files:
    open(f"{folder}/{name}", "wb").truncate(len(names) * length)
"""
READ_INDEX = """
import os, resource, sys, torch.distributed.checkpoint as dcp
index = dcp.FileSystemReader(sys.argv[1]).read_metadata()
open(sys.argv[2], "w").write(str(resource.getrusage(0).ru_maxrss))
os._exit(0)
"""


@row
def many_ranks(bench, tensors=2200):
    title = f"open a DCP of 1,024 ranks and {tensors:,} tensors"
    folder, peak = bench.file("many-ranks"), bench.file("peak")
    bench.script(WRITE_INDEX, folder, tensors)

    def ours():
        bench.graftd("--private", folder, "ls")

    def theirs():
        bench.script(READ_INDEX, folder, peak)

    bench.compare(title, ours, "`read_metadata`", theirs, 1, before=bench.restart, runs=1)
    bench.restart()
    quarter = int(Path(peak).read_text()) // 4000
    bench.limit(f"{title}: memory added", bench.memory(ours)[0], quarter, "MB")
    bench.restart()
    bench.remove("peak")
    shutil.rmtree(folder)
