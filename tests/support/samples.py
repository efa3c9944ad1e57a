"""Small checkpoints, written by torch itself."""

from collections import OrderedDict

import torch
from torch import nn


def network(seed=0):
    torch.manual_seed(seed)
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    return nn.Sequential(OrderedDict(features=features, classifier=nn.Linear(16, 5)))


def training_state(seed=0):
    model = network(seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model(torch.randn(6, 3, 4, 4)).square().mean().backward()
    optimizer.step()
    return {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


def saved(value, path, **options):
    torch.save(value, path, **options)
    return path


def pretrained(name, files=None):
    """The folder of a public model, from the local cache or the hub. Skips if neither has it."""
    import pytest
    from huggingface_hub import snapshot_download

    wanted = ["model.safetensors", "*.json", "*.txt"]
    try:
        if files:
            return snapshot_download(name, allow_patterns=files)
        return snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])
    except Exception as error:
        pytest.skip(f"{name} could not be downloaded: {type(error).__name__}")


def sparse_safetensors(path, nbytes):
    """A file of one huge tensor of zeros, which takes no disk and long to read."""
    header = f'{{"w":{{"dtype":"U8","shape":[{nbytes}],"data_offsets":[0,{nbytes}]}}}}'.encode()
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + nbytes)
    return path
