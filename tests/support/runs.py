"""Training runs on disk: made up, or left by a plain torch loop."""

import os
from pathlib import Path

import torch
from safetensors.torch import save_file


def drifting(count, seed=0):
    """The weights of a small model after each of some steady steps."""
    chance = torch.Generator().manual_seed(seed)
    shapes = {"embed.weight": (20, 8), "head.weight": (4, 8)}
    for layer in range(3):
        shapes |= {f"layers.{layer}.fc.weight": (8, 8), f"layers.{layer}.fc.bias": (8,)}
    weights = {key: 0.1 * torch.randn(shape, generator=chance) for key, shape in shapes.items()}
    found = []
    for _ in range(count):
        weights = {
            k: w + 0.002 * torch.randn(w.shape, generator=chance) for k, w in weights.items()
        }
        found.append(weights)
    return found


def write(weights, step, folder="run", extension="pt", **values):
    """Save one checkpoint, dated in the past so that it does not look like one being written."""
    file = Path(folder, f"step-{step}.{extension}")
    file.parent.mkdir(exist_ok=True)
    if extension == "safetensors":
        save_file(weights, file)
    else:
        moments = {n: {"exp_avg": torch.ones_like(w)} for n, w in enumerate(weights.values())}
        optimizer = {"state": moments, "param_groups": [{"lr": 0.1, "params": list(moments)}]}
        torch.save({"model": weights, "optimizer": optimizer, "step": step, **values}, file)
    os.utime(file, (1e9, 1e9))
    return file


def write_run(states, folder="run"):
    return [write(weights, 50 * n, folder, epoch=n) for n, weights in enumerate(states, 1)]
