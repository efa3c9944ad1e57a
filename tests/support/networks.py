"""A small network of like layers, for tests of training state."""

import re

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, layers=3, words=10):
        super().__init__()
        self.embed = nn.Embedding(words, 4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(layers))
        self.head = nn.Linear(4, words, bias=False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden)


def step(model, *optimizers):
    model(torch.arange(8)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()


def with_layers(tensors, sources):
    """The tensors, by name, of a model whose layers were these of the old one."""
    new = {name: value for name, value in tensors.items() if "layers." not in name}
    for number, source in enumerate(sources):
        own = (name for name in tensors if f"layers.{source}." in name)
        new |= {re.sub(r"layers\.\d+", f"layers.{number}", name): tensors[name] for name in own}
    return new


def moments(model, *optimizers):
    """The first moment of each parameter that has one, by name."""
    states = {p: state for optimizer in optimizers for p, state in optimizer.state.items() if state}
    return {
        name: states[p].get("exp_avg", states[p].get("momentum_buffer")).clone()
        for name, p in model.named_parameters()
        if p in states
    }


def assert_same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)
