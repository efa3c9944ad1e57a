"""Writes the models and the run that the tests of reports open, into the current folder."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import onnx.parser
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

MARKUP = sys.argv[1]
WORDS, WIDTH, LAYERS = 32, 8, 12
random = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return random.normal(0, 0.5, shape).astype("f4")


def save_llama(folder: str, weights: dict[str, np.ndarray], theta: float) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": WORDS,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 2,
        "num_hidden_layers": LAYERS,
        "tie_word_embeddings": True,
        "rope_theta": theta,
    }
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{folder}/tokenizer.json")
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})


base = {"model.embed_tokens.weight": normal(WORDS, WIDTH), "model.norm.weight": normal(WIDTH)}
matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]
for layer in range(LAYERS):
    for name in matrices:
        base[f"model.layers.{layer}.{name}.weight"] = normal(WIDTH, WIDTH)
    for name in ("input_layernorm", "post_attention_layernorm"):
        base[f"model.layers.{layer}.{name}.weight"] = normal(WIDTH)
save_llama("base", base, 100.0)

# One tensor changes most as a whole, and another in one element.
tuned = {name: value * np.float32(1.01) for name, value in base.items()}
tuned["model.layers.10.mlp.up_proj.weight"] = base["model.layers.10.mlp.up_proj.weight"] * 1.5
tuned["model.embed_tokens.weight"][3, 3] += 2
save_llama("tuned", tuned, 200.0)

Path("run").mkdir()
weights = {f"layers.{n}.weight": normal(4, 4) for n in range(3)} | {MARKUP: normal(4, 4)}
for step, loss in enumerate([0.9, 0.7, 0.5, 0.4, 0.6, 0.8, 0.85], 1):
    weights = {name: value + normal(4, 4) / 100 for name, value in weights.items()}
    if step == 5:
        weights["layers.1.weight"] *= 30
    if step == 6:
        weights[MARKUP][2, 3] = np.nan
    # A test moves the last one into the run.
    file = "late.pkl" if step == 7 else f"run/step-{step}.pkl"
    Path(file).write_bytes(pickle.dumps({"step": step, "val_loss": loss, "model": weights}))

wide = normal(600, 900)
wide[5, 7], wide[301, 807] = np.inf, np.nan
save_file({"first": normal(4), "wide": wide}, "spoilt.safetensors")
Path("cut.safetensors").write_bytes(Path("spoilt.safetensors").read_bytes()[:5000])

GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
net (float[N, 2] x) => (float[N, 2] y) <float[2, 2] kernel = {1, 2, 3, 4}> {
    [project] hidden = MatMul(x, kernel)
    active = Relu(hidden)
    [residual] y = Add(hidden, active)
}
"""
graph = onnx.parser.parse_model(GRAPH)
graph.graph.node[1].name = MARKUP
onnx.save(graph, "net.onnx")
