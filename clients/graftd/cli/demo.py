"""A small training checkpoint to try things on, and a tour of it."""

import os
from collections import OrderedDict

from graftd.language import grammar
from graftd.language.interpreter import Interpreter
from graftd.render.console import Console

NAME = "graftd-demo.pt"
# Each step is a caption and a line to run. The tour leaves the checkpoint as it found it.
_PRINTED = (
    ("A training run's weights, with repeated layers folded", "tree model"),
    ("The values of four layers at once", "hist model/features/*/conv/weight --bins 12"),
    (
        "Cut out a layer. Its Adam moments and its averaged copy go with it",
        "rm --renumber model/features/1",
    ),
    ("Nothing is written until `save`, and `undo` takes an edit back", "undo"),
    ("Break one value, as a diverging run would", "py model.classifier.weight[3, 5] = torch.nan"),
    ("`check` reads every byte, unsaved edits included", "check"),
    ("Take that back too", "undo"),
)
TOUR = (*_PRINTED, ("Last, the full-screen browser: `?` lists its keys, and `q` leaves", "browse"))


def _train() -> dict[str, object]:
    import argparse
    import copy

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
    average = copy.deepcopy(model)
    images, labels = torch.randn(32, 3, 12, 12), torch.randint(10, (32,))
    for _ in range(20):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)
    return {
        "epoch": 20,
        "loss": loss.item(),
        "model": model.state_dict(),
        "ema": average.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(arch="tiny", lr=3e-3, batch_size=32),
    }


def write() -> str:
    """Write the demo checkpoint in the current folder, unless it is there. Return its name."""
    if not os.path.exists(NAME):
        Console().note(f"training a tiny model, and writing {NAME}")
        import torch

        torch.save(_train(), NAME)
    return NAME


def play(interpreter: Interpreter) -> None:
    """Print the tour with its output, where there is no terminal to step through it."""
    for caption, line in _PRINTED:
        interpreter.console.write(f"\n# {caption}\n{NAME}:/> {line}")
        for statement in grammar.statements(line, interpreter.table.commands):
            interpreter.execute(statement)
