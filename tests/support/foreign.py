"""Small checkpoints, written by gguf, Flax and TorchScript themselves."""

import warnings
from pathlib import Path

import numpy as np


def write_gguf(path, seed=0, rows=8):
    import gguf

    chance, writer = np.random.default_rng(seed), gguf.GGUFWriter(path, "llama")
    writer.add_name("tiny")
    writer.add_context_length(128)
    writer.add_rope_freq_base(1e4)
    writer.add_bool("flag", True)
    writer.add_array("sizes", [1, 2, 3])
    writer.add_token_list([f"tök{number}" for number in range(1100)])
    for name, kind in (("blk.0.attn_q.weight", "Q8_0"), ("blk.0.ffn_up.weight", "Q4_0")):
        kind = gguf.GGMLQuantizationType[kind]
        weight = chance.standard_normal((rows, 64), np.float32)
        writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.add_tensor("token_embd.weight", chance.standard_normal((5, 3)).astype(np.float16))
    writer.add_tensor("output_norm.weight", chance.standard_normal(3, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def flax_state():
    import ml_dtypes

    kernel = np.arange(12, dtype=np.float32).reshape(3, 4)
    layer = {"kernel": kernel, "bias": np.ones(4, ml_dtypes.bfloat16), "empty": np.ones((0, 2))}
    extras = {"step": 7, "rate": np.float32(0.5), "name": "run", "root": 1j, "none": None}
    return {"params": {"Dense_0": layer, "a.b": np.array(True)}, "nothing": {}, **extras}


def write_flax(path):
    from flax import serialization

    Path(path).write_bytes(serialization.msgpack_serialize(flax_state()))
    return path


def write_torchscript(path, how="script"):
    import torch

    from support.samples import network

    with warnings.catch_warnings(action="ignore"):
        model = network().eval()
        if how == "trace":
            compiled = torch.jit.trace(model, torch.ones(1, 3, 4, 4))
        else:
            compiled = torch.jit.script(model)
        (torch.jit.freeze(compiled) if how == "freeze" else compiled).save(str(path))
    return path


def write_gguf_types(path):
    """Two blocks of every quantized type. The bytes are small, so that each scale is finite."""
    import gguf

    chance, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "test")
    for kind in gguf.quants._type_traits:
        blocks = chance.integers(0, 48, (2, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        writer.add_tensor(f"{kind.name}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_orbax(path, **options):
    import orbax.checkpoint as ocp

    dense = {"kernel": np.arange(12, dtype="f").reshape(3, 4), "bias": np.ones(4, "f")}
    state = {"params": {"dense": dense}, "step": 7, "opt": [np.arange(3), None], "note": "hi"}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(Path(path).absolute(), state)
