"""Run as a program: have megatron-core save small GPT models, each with its logits for `TOKENS`.

megatron-core expects a GPU, so the few calls that ask for one are answered with the CPU.
"""

import contextlib
import multiprocessing
import os
import sys

TOKENS = [[3, 14, 15, 9, 26, 5, 35, 8]]
VOCABULARY, PADDED = 50, 64
MOE = {"num_moe_experts": 3, "moe_router_topk": 2, "moe_token_dispatcher_type": "allgather"}
MODELS = {
    "llama": {},
    "qwen2": {"add_qkv_bias": True},
    "qwen3": {"qk_layernorm": True, "kv_channels": 16},
    "mixtral": MOE,
    "qwen2_moe": MOE
    | {
        "add_qkv_bias": True,
        "moe_shared_expert_intermediate_size": 40,
        "moe_shared_expert_gate": True,
    },
    "qwen3_moe": MOE | {"qk_layernorm": True},
}
TIED = {"qwen2"}
DIVIDED = ("qwen2", "qwen2_moe")  # also saved as the files of two tensor-parallel ranks
NUMBERED = {"qwen3", "qwen3_moe"}  # saved with a key for each layer, and not stacked


def main(folder):
    import torch

    torch.set_num_threads(1)  # a fork would wait for threads that it does not have
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.compile = lambda function=None, **_: function or (lambda inner: inner)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # left undefined without Transformer Engine
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    # Its own queue starts a process, which would import torch again.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()

    def build(name, ranks=1):
        config = TransformerConfig(
            num_layers=2,
            hidden_size=32,
            ffn_hidden_size=24,
            num_attention_heads=4,
            num_query_groups=2,
            normalization="RMSNorm",
            layernorm_epsilon=1e-6,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            use_cpu_initialization=True,
            tensor_model_parallel_size=ranks,
            **MODELS[name],
        )
        layer = get_gpt_layer_local_spec(
            config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
        )
        return GPTModel(
            config,
            layer,
            PADDED,
            16,
            position_embedding_type="rope",
            share_embeddings_and_output_weights=name in TIED,
        ).eval()

    def divide(rank):
        """Load as one of two tensor-parallel ranks, and save that rank's own file."""
        are_saved.wait()
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/two", rank=rank, world_size=2
        )
        parallel_state.initialize_model_parallel(2)
        for name in DIVIDED:
            model, home = build(name, 2), f"{folder}/{name}.ranks/mp_rank_0{rank}"
            state = dist_checkpointing.load(model.sharded_state_dict(), f"{folder}/{name}")
            model.load_state_dict(state, strict=False)
            os.makedirs(home)
            torch.save({"model": model.state_dict()}, f"{home}/model_optim_rng.pt")

    # The ranks are forked first, since gloo's threads would not survive a fork.
    forks = multiprocessing.get_context("fork")
    are_saved = forks.Event()
    ranks = [forks.Process(target=divide, args=[rank], daemon=True) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    for name in MODELS:
        model = build(name)
        with torch.no_grad():
            for weight in model.parameters():
                weight.normal_(1 if weight.dim() == 1 else 0, 0.2)
            tokens = torch.tensor(TOKENS)
            hidden = torch.ones(1, 1, tokens.numel(), tokens.numel()).triu(1).bool()
            logits = model(tokens, torch.arange(tokens.numel())[None], hidden)
        torch.save(logits, f"{folder}/{name}.logits")
        os.mkdir(f"{folder}/{name}")
        state = model.sharded_state_dict(metadata={"non_homogeneous_layers": name in NUMBERED})
        dist_checkpointing.save(state, f"{folder}/{name}")
        torch.save({"model": model.state_dict()}, f"{folder}/{name}.pt")
    are_saved.set()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0], ranks


if __name__ == "__main__":
    main(sys.argv[1])
