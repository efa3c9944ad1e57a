"""A small training checkpoint to try things on."""

import os
import sys
from collections import OrderedDict

from graftd.render.console import Console

NAME = "graftd-demo.pt"


def _train() -> dict[str, object]:
    import argparse

    import torch
    from torch import nn

    def block() -> nn.Module:
        parts = OrderedDict(
            conv=nn.Conv2d(16, 16, 3, padding=1), norm=nn.BatchNorm2d(16), relu=nn.ReLU()
        )
        return nn.Sequential(parts)

    torch.manual_seed(0)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=nn.Conv2d(3, 16, 3),
        features=nn.Sequential(*(block() for _ in range(4))),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Linear(16, 10),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    images, labels = torch.randn(32, 3, 12, 12), torch.randint(10, (32,))
    for _ in range(20):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
    return {
        "epoch": 20,
        "loss": loss.item(),
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(arch="tiny", lr=3e-3, batch_size=32),
    }


def write() -> str:
    """Write the demo checkpoint in the current folder, unless it is there. Return its name."""
    console = Console()
    if not os.path.exists(NAME):
        console.note(f"training a tiny model, and writing {NAME}")
        import torch

        torch.save(_train(), NAME)
    if sys.stdin.isatty():
        console.note("try: tree -L 3, ls -l model, cat model/classifier/bias, rm optimizer, undo")
    return NAME
