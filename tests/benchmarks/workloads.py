"""The large checkpoints that the targets are stated on.

dense   Llama-shaped bfloat16 weights, 2.1 GB at scale 1
tuned   dense, with one element changed in every tenth tensor
many    100,000 small tensors at scale 1, named like a mixture of experts
"""

import sys
from pathlib import Path

NAMES = ("dense.pt", "dense.safetensors", "tuned.pt", "many.pt", "many.safetensors")


def _dense_shapes(layers):
    width, inner, words = 2048, 5632, 32000
    block = {f"self_attn.{letter}_proj": (width, width) for letter in "qkvo"}
    block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    block |= {"mlp.down_proj": (width, inner), "input_layernorm": (width,)}
    yield "model.embed_tokens.weight", (words, width)
    for layer in range(layers):
        yield from ((f"model.layers.{layer}.{name}.weight", size) for name, size in block.items())
    yield "lm_head.weight", (words, width)


def write(folder, scale):
    import torch
    from safetensors.torch import save_file

    def save_both(stem, tensors):
        torch.save(tensors, folder / f"{stem}.pt")
        save_file(tensors, folder / f"{stem}.safetensors", {"format": "pt"})

    torch.manual_seed(0)
    shapes = _dense_shapes(max(round(18 * scale), 1))
    dense = {name: torch.randn(size).mul_(0.02).to(torch.bfloat16) for name, size in shapes}
    save_both("dense", dense)
    for name in list(dense)[::10]:
        dense[name].flatten()[-1].add_(1)
    torch.save(dense, folder / "tuned.pt")
    del dense
    experts = (
        f"model.layers.{n // 250}.mlp.experts.{n % 250}" for n in range(round(25_000 * scale))
    )
    parts = ("gate_proj", "up_proj", "down_proj", "norm")
    save_both("many", {f"{e}.{part}.weight": torch.randn(4, 4) for e in experts for part in parts})


if __name__ == "__main__":
    write(Path(sys.argv[1]), float(sys.argv[2]))
