"""One tiny Llama in the layouts of trainers and ranks, written without importing those frameworks.

They are inputs for fuzzers. The tests of each reader use files that its own framework wrote.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

VOCABULARY = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(3, 12))]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": 12,
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 16,
    "tie_word_embeddings": False,
}
# Each weight of a layer: its shape, the axis that ranks cut, and Meta's and llama.cpp's names.
_LAYER = {
    "self_attn.q_proj": ((32, 32), 0, "attention.wq", "attn_q"),
    "self_attn.k_proj": ((16, 32), 0, "attention.wk", "attn_k"),
    "self_attn.v_proj": ((16, 32), 0, "attention.wv", "attn_v"),
    "self_attn.o_proj": ((32, 32), 1, "attention.wo", "attn_output"),
    "mlp.gate_proj": ((32, 32), 0, "feed_forward.w1", "ffn_gate"),
    "mlp.up_proj": ((32, 32), 0, "feed_forward.w3", "ffn_up"),
    "mlp.down_proj": ((32, 32), 1, "feed_forward.w2", "ffn_down"),
    "input_layernorm": ((32,), None, "attention_norm", "attn_norm"),
    "post_attention_layernorm": ((32,), None, "ffn_norm", "ffn_norm"),
}
_MODULES = {
    "model.embed_tokens": ((12, 32), 0, "tok_embeddings", "token_embd"),
    **{
        f"model.layers.{n}.{name}": (shape, axis, f"layers.{n}.{meta}", f"blk.{n}.{ggml}")
        for n in range(2)
        for name, (shape, axis, meta, ggml) in _LAYER.items()
    },
    "model.norm": ((32,), None, "norm", "output_norm"),
    "lm_head": ((12, 32), 0, "output", "output"),
}


def weights(seed=0):
    chance = torch.Generator().manual_seed(seed)
    return {
        f"{name}.weight": torch.randn(row[0], generator=chance) / 8
        for name, row in _MODULES.items()
    }


def _write(folder, files):
    for name, value in files.items():
        file = Path(folder, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            file.write_text(json.dumps(value, indent=2))
        elif name.endswith(".safetensors"):
            save_file(value, file, {"format": "pt"})
        elif isinstance(value, str):
            file.write_text(value)
        else:
            torch.save(value, file)


def model_folder(path, seed=0):
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(VOCABULARY[:3])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    files = {
        "model.safetensors": weights(seed),
        "config.json": CONFIG,
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2},
        "tokenizer.json": json.loads(core.to_str()),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **special},
    }
    _write(path, files)


def _adam(tensors, sizes):
    """The state dict of an optimizer whose groups have these numbers of the tensors."""
    slots = iter(range(len(tensors)))
    settings = {"lr": 0.008, "initial_lr": 0.01, "betas": (0.9, 0.999), "weight_decay": 0.0}
    return {
        "state": {
            slot: {"step": torch.tensor(2.0), "exp_avg": t / 2, "exp_avg_sq": t * t}
            for slot, t in enumerate(tensors)
        },
        "param_groups": [settings | {"params": [next(slots) for _ in range(n)]} for n in sizes],
    }


def trainer_folder(path):
    model_folder(path)
    decayed, norms = ([t for t in weights().values() if t.dim() == n] for n in (2, 1))
    log = [{"step": step, "loss": 3 / step, "learning_rate": 0.008} for step in (1, 2)]
    schedule = {"base_lrs": [0.01] * 2, "last_epoch": 2, "_step_count": 3, "_last_lr": [0.008] * 2}
    files = {
        "optimizer.pt": _adam(decayed + norms, [len(decayed), len(norms)]),
        "scheduler.pt": schedule | {"lr_lambdas": [{}, {}]},
        "trainer_state.json": {"global_step": 2, "max_steps": 10, "log_history": log},
    }
    _write(path, files)


def adapter_folder(path):
    chance, factors = torch.Generator().manual_seed(0), {}
    for layer in range(2):
        for name, shape in (("A", (2, 32)), ("B", (32, 2))):
            key = f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{name}.weight"
            factors[key] = torch.randn(shape, generator=chance)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    config |= {"rank_pattern": {}, "alpha_pattern": {"1.self_attn.q_proj": 1}, "use_rslora": False}
    config |= {"fan_in_fan_out": False, "modules_to_save": None, "bias": "none", "use_dora": False}
    _write(path, {"adapter_model.safetensors": factors, "adapter_config.json": config})


def pipeline(path):
    index = {part: ["diffusers", "Net"] for part in ("unet", "text_encoder", "scheduler")}
    files = {
        "model_index.json": index | {"_class_name": "Pipeline", "safety_checker": [None, None]},
        "unet/diffusion_pytorch_model.safetensors": {"conv.weight": torch.eye(4)},
        "unet/config.json": {"_class_name": "Net", "sample_size": 8},
        "text_encoder/model.safetensors": {"fc.weight": torch.eye(3), "fc.bias": torch.ones(3)},
        "text_encoder/config.json": {"hidden_size": 3},
        "scheduler/scheduler_config.json": {"num_train_timesteps": 10},
    }
    _write(path, files)


def _slices(rank):
    for (name, (_, axis, meta, _)), whole in zip(_MODULES.items(), weights().values(), strict=True):
        yield name, meta, axis, whole if axis is None else whole.chunk(2, axis)[rank].clone()


def meta_ranks(path):
    for rank in range(2):
        state = {f"{meta}.weight": part for _, meta, _, part in _slices(rank)}
        _write(path, {f"consolidated.0{rank}.pth": state})
    _write(path, {"params.json": {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}})


def megatron_ranks(path):
    for rank in range(2):
        own = {name: part for name, _, _, part in _slices(rank)}
        state = {
            "embedding.word_embeddings": own["model.embed_tokens"],
            "decoder.final_layernorm": own["model.norm"],
            "output_layer": own["lm_head"],
        }
        for layer in range(2):
            q, k, v, o, gate, up, down, *norms = (own[f"model.layers.{layer}.{n}"] for n in _LAYER)
            modules = {
                "self_attention.linear_qkv": torch.cat([q, k, v]),
                "self_attention.linear_proj": o,
                "mlp.linear_fc1": torch.cat([gate, up]),
                "mlp.linear_fc2": down,
                "input_layernorm": norms[0],
                "pre_mlp_layernorm": norms[1],
            }
            state |= {f"decoder.layers.{layer}.{name}": t for name, t in modules.items()}
        heads = {"num_attention_heads": 4, "num_query_groups": 2, "group_query_attention": True}
        args = argparse.Namespace(tensor_model_parallel_size=2, swiglu=True, **heads)
        saved = {"args": args, "iteration": 2}
        saved["model"] = {f"{name}.weight": t for name, t in state.items()}
        _write(path, {f"mp_rank_0{rank}/model_optim_rng.pt": saved})


def dtensor_ranks(path):
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for rank in range(2):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
        try:
            mesh = DeviceMesh("cpu", [0, 1])
            state = {
                f"{name}.weight": DTensor.from_local(
                    part, mesh, [Replicate() if axis is None else Shard(axis)]
                )
                for name, _, axis, part in _slices(rank)
            }
            _write(path, {f"model_world_size_2_rank_{rank}.pt": state})
        finally:
            dist.destroy_process_group()


def shard_files(path):
    Path(path).mkdir()
    for rank in range(2):
        parts, corners = {}, {}
        for name, _, axis, part in _slices(rank):
            if axis is not None or rank == 0:
                offsets = [rank * size * (n == axis) for n, size in enumerate(part.shape)]
                parts[f"{name}.weight"] = part
                corners[f"{name}.weight"] = {"saved_offsets": offsets}
        file = f"{path}/shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save_file(parts, file, {"DCP_SHARDING_INFO": json.dumps(corners)})


def zero(path, stage):
    whole = weights()
    engine = {"param_shapes": [{key: t.shape for key, t in whole.items()}], "buffer_names": []}
    engine |= {"shared_params": {}, "dp_world_size": 2, "mp_world_size": 1, "global_steps": 2}
    files = {"latest": "global_step2"}
    for rank in range(2):
        if stage == 3:
            flat = torch.cat([t.flatten().chunk(2)[rank] for t in whole.values()])
            state = {"fp32_flat_groups": [flat], "optimizer_state_dict": _adam([flat], [1])}
            module = {key: torch.empty(0, dtype=torch.bfloat16) for key in whole}
        else:
            flat = torch.cat([t.flatten() for t in whole.values()]).chunk(2)[rank].clone()
            state = {"single_partition_of_fp32_groups": [flat]}
            state["base_optimizer_state"] = _adam([flat], [1])
            module = {key: t.bfloat16() for key, t in whole.items()}
        state |= {"zero_stage": stage, "partition_count": 2 if stage == 3 else [2]}
        own = f"zero_pp_rank_{rank}_"
        model = f"global_step2/{own if stage == 3 else ''}mp_rank_00_model_states.pt"
        optimizer = f"global_step2/bf16_{own}mp_rank_00_optim_states.pt"
        files |= {model: engine | {"module": module}, optimizer: {"optimizer_state_dict": state}}
    _write(path, files)


def gguf_model(path, **options):
    import gguf

    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(2)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_token_list(VOCABULARY)
    for row, tensor in zip(_MODULES.values(), weights().values(), strict=True):
        writer.add_tensor(f"{row[3]}.weight", np.asarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
