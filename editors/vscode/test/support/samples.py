"""Writes the checkpoints that the editor's tests open, into the current folder."""

import pickle
from collections import OrderedDict
from pathlib import Path

import onnx.parser
import torch
from safetensors.torch import save_file
from torch import nn

MARKUP = "<img src=x onerror=alert(1)> [run](command:undo) $(bug) *"


def block() -> nn.Module:
    return nn.Sequential(OrderedDict(conv=nn.Conv2d(16, 16, 3), norm=nn.BatchNorm2d(16)))


torch.manual_seed(0)
model = nn.Sequential(
    OrderedDict(
        stem=nn.Conv2d(3, 16, 7),
        blocks=nn.Sequential(block(), block(), block()),
        attention=nn.Linear(96, 48),
        head=nn.Linear(48, 10),
    )
)
state = model.state_dict()
state["attention.weight"] = 0.03 * torch.randn(48, 96) + 0.02 * torch.randn(48, 3) @ torch.randn(
    3, 96
)
moments = {name: torch.zeros_like(value) for name, value in model.named_parameters()}
torch.save({"epoch": 12, "loss": 0.4172, "model": state, "optimizer": moments}, "train.pt")

state["head.bias"] = torch.full((10,), float("nan"))
torch.save({"epoch": 13, "loss": 0.4172, "model": state, "optimizer": moments}, "diverged.pt")

odd = {
    MARKUP: MARKUP,
    "counting": torch.arange(2 * 3 * 40 * 20).reshape(2, 3, 40, 20),
    "empty": torch.zeros(0, 3),
    "kernel": torch.ones(4),
    "kernel.moment": torch.full((4,), 9.0),
    "scalar": torch.tensor(2**62 + 1),
    "spoilt": torch.tensor([1.0, float("nan"), float("-inf"), 3.0]),
    "zeros": torch.zeros(2, 2),
}
torch.save(odd, "odd.pt")

for folder, value in (("base", 1.0), ("tuned", 2.0)):
    Path(folder).mkdir()
    Path(folder, "config.json").write_text("{}")
    save_file({"gain": torch.full((4,), value)}, f"{folder}/model.safetensors")

# AWQ: every code is 3, every zero point 1 and every scale 0.5, so every weight is 1.
packed = {
    "proj.qweight": torch.full((16, 1), 0x33333333, dtype=torch.int32),
    "proj.qzeros": torch.full((1, 1), 0x11111111, dtype=torch.int32),
    "proj.scales": torch.full((1, 8), 0.5, dtype=torch.float16),
}
save_file(packed, "awq.safetensors")

GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
net (float[N, 2] x) => (float[N, 2] y) <float[2, 2] kernel = {1, 2, 3, 4}> {
    [project] hidden = MatMul(x, kernel)
    [activate] y = LeakyRelu<alpha = 0.25>(hidden)
}
"""
onnx.save(onnx.parser.parse_model(GRAPH), "net.onnx")

Path("wide.pkl").write_bytes(pickle.dumps({"rows": {f"row{n}": n for n in range(100_000)}}))
Path("broken.pt").write_bytes(Path("train.pt").read_bytes()[:3000])
