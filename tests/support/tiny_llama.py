"""A Llama that is built in milliseconds, and a check that a folder loads as a model."""

import torch
import transformers


def llama(tied=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config).eval()


def load_whole(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_computes_like(folder, model):
    tokens = torch.tensor([[1, 5, 9]])
    assert torch.equal(load_whole(folder)(tokens).logits, model(tokens).logits)
