"""Joining the ranks of a ZeRO checkpoint, beside DeepSpeed's own script. Both are synced."""

import importlib.util
import shutil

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
