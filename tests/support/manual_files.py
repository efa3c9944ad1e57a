"""The tiny files that the manual's examples open, written by their own libraries."""

import shutil

import h5py
import numpy as np
import torch
from torch import nn

from support import tiny_models
from support.samples import pretrained, saved


def layers(depth=3):
    return nn.ModuleDict({"layers": nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))})


def training():
    """Two checkpoints of a plain torch loop."""
    for seed, file in enumerate(("train.pt", "earlier.pt")):
        torch.manual_seed(seed)
        optimizer = torch.optim.Adam((model := layers()).parameters())
        model.layers(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        saved({"epoch": 9 - seed, **state}, file)


def llama():
    model = tiny_models.save_text_model(folder="llama")
    model.save_pretrained("sharded", max_shard_size="60KB")
    return model


def jamba():
    every_second = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}
    sizes = {"num_key_value_heads": 2, "use_mamba_kernels": False}
    tiny_models.save_text_model("JambaForCausalLM", "jamba", **every_second, **sizes)


def gguf():
    from gguf import GGUFWriter

    writer = GGUFWriter("m.gguf", "llama")
    writer.add_tensor("output_norm.weight", np.ones(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def replaced_tools():
    with h5py.File("model.h5", "w") as file:
        file["dense/kernel"], file["dense/bias"] = np.ones((3, 2), "f4"), np.zeros(2, "f4")
    saved({"epoch": 9, "arch": "tiny", "state_dict": layers(1).state_dict()}, "checkpoint.pth.tar")


def smollm2(**folders):
    """Real models, by folder and the end of their names. The test skips without them."""
    for folder, ending in folders.items():
        shutil.copytree(pretrained(f"HuggingFaceTB/SmolLM2-135M{ending}"), folder)
