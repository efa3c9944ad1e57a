"""Flax's and Keras's models, judged by the outputs of the framework that saved them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from support.samples import saved

MAKE = """
import os
os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
import flax, flax.linen as nn, jax, numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(2, 6, 6, 3)).astype("f")
noise = lambda old: rng.uniform(0.1, 0.6, old.shape).astype("f")
np.save("x.npy", x)

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 2), padding="VALID", name="conv")(x)
        x = nn.BatchNorm(True, name="norm")(x)
        x = nn.Conv(8, (2, 2), padding="VALID", feature_group_count=4, name="deep")(x)
        x = nn.Dense(8, name="square")(x.mean((1, 2)))
        return nn.Dense(5, name="head")(nn.DenseGeneral((2, 4), name="query")(x).reshape(2, 8))

state = jax.tree.map(noise, jax.eval_shape(Net().init, jax.random.key(0), x))
open("net.msgpack", "wb").write(flax.serialization.to_bytes(state))
np.save("net.msgpack.npy", jax.jit(Net().apply)(state, x))

from keras import Input, Sequential, layers
zeros = {"kernel_initializer": "zeros"}
model = Sequential([
    Input(x.shape[1:]), layers.Conv2D(4, (3, 2), **zeros), layers.BatchNormalization(epsilon=1e-5),
    layers.DepthwiseConv2D(2, depth_multiplier=2, depthwise_initializer="zeros"),
    layers.GlobalAveragePooling2D(), *(layers.Dense(n, **zeros) for n in (8, 8, 5)),
])
model.set_weights(list(map(noise, model.get_weights())))
model.save_weights("net.weights.h5")
np.save("net.weights.h5.npy", model.predict(x, verbose=0))
"""
KERAS_NAMES = """
layers/conv2d conv
layers/batch_normalization norm
layers/depthwise_conv2d deep
layers/dense square
layers/dense_1 query
layers/dense_2 head
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, (3, 2)), nn.BatchNorm2d(4)
        self.deep, self.square = nn.Conv2d(4, 8, 2, groups=4), nn.Linear(8, 8)
        self.query, self.head = nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.query(self.square(self.deep(self.norm(self.conv(x))).mean((2, 3)))))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    subprocess.run([sys.executable, "-c", MAKE], cwd=folder, check=True, timeout=300)
    return folder


@pytest.mark.parametrize("file", ["net.msgpack", "net.weights.h5"])
def test_torch_computes_what_the_source_did(file, made, opened):
    saved(Net().state_dict(), "reference.pt")
    Path("pairs").write_text(KERAS_NAMES)
    pairs = {"pairs": "pairs"} if file.endswith("h5") else {}
    ckpt = opened(made / file)
    result = ckpt.export("/", "exported.pt", like="reference.pt", **pairs)
    assert "square kernels are turned too" in " ".join(result["notices"])
    result = ckpt.fit("reference.pt", apply=True, **pairs)
    assert [misfit["key"] for misfit in result["missing"]] == ["norm.num_batches_tracked"]
    ckpt.export("/", "fitted.pt", flat=True)
    x = torch.from_numpy(np.load(made / "x.npy")).permute(0, 3, 1, 2)
    for name in ("exported.pt", "fitted.pt"):
        model = Net().eval()
        model.load_state_dict(torch.load(name))
        np.testing.assert_allclose(model(x).detach(), np.load(made / f"{file}.npy"), rtol=1e-4)


def test_a_square_kernel_is_not_turned_where_the_reference_keeps_inputs_first(opened):
    shapes = {"wide": (2, 6), "square": (4, 4)}
    saved({f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}, "reference.pt")
    ckpt = opened(saved({f"{name}.kernel": torch.ones(s) for name, s in shapes.items()}, "a.pt"))
    result = ckpt.fit("reference.pt", apply=True)
    assert not result["unsaved"] and "[inputs, outputs]" in result["warnings"][0]


def test_a_dense_layer_after_a_flatten_is_warned_of(opened):
    saved({"conv.weight": torch.ones(4, 3, 2, 2), "fc.weight": torch.ones(5, 36)}, "reference.pt")
    ours = {"conv.kernel": torch.ones(2, 2, 3, 4), "fc.kernel": torch.ones(36, 5)}
    result = opened(saved(ours, "a.pt")).fit("reference.pt", apply=True)
    assert result["ok"] and "channels last" in result["warnings"][0]


@pytest.mark.parametrize("name", [lambda n: f"fc{n + 1}", lambda n: f"{2 * n}"])
def test_layers_that_are_counted_otherwise_go_by_order_and_are_not_sure(opened, name):
    saved({f"{name(n)}.weight": torch.ones(4, 4) for n in range(12)}, "reference.pt")
    ours = {f"Dense_{n}.kernel": torch.full((4, 4), float(n)) for n in sorted(range(12), key=str)}
    ckpt = opened(saved(ours, "a.pt"))
    assert not ckpt.fit("reference.pt", apply=True)["unsaved"]
    ckpt.export("/", "out.pt", like="reference.pt", accept=True)
    assert [weight[0, 0] for weight in torch.load("out.pt").values()] == list(range(12))


def test_a_transposed_convolution_of_flax_is_not_sure(opened):
    saved({"up_0.weight": torch.ones(4, 4, 2, 2)}, "reference.pt")
    ckpt = opened(saved({"ConvTranspose_0.kernel": torch.ones(2, 2, 4, 4)}, "a.pt"))
    assert not ckpt.fit("reference.pt", apply=True)["unsaved"]
