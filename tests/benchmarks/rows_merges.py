"""`merge` and a save of Llama folders of 1.1 GB, beside the real mergekit. Both are synced."""

import shutil

from benchmarks.harness import row
from support import mergekit_runs
from support.mergekit_runs import recipe

# Every weight of `a` and of `b` differs from that of `base`.
WRITE = """
import sys, torch, transformers
from safetensors.torch import save_file
config = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_attention_heads=16, vocab_size=32000,
    num_hidden_layers=8, dtype="bfloat16", architectures=["LlamaForCausalLM"],
)
with torch.device("meta"):
    shapes = transformers.LlamaForCausalLM(config).state_dict()
torch.manual_seed(0)
base = {key: (0.02 * torch.randn(weight.shape)).bfloat16() for key, weight in shapes.items()}
for folder, noise in zip(sys.argv[1:], (0, 0.002, 0.002)):
    config.save_pretrained(folder)
    tensors = {key: (t + noise * torch.randn(t.shape)).bfloat16() for key, t in base.items()}
    save_file(tensors, folder + "/model.safetensors", {"format": "pt"})
"""


@row
def merges(bench):
    if not mergekit_runs.PYTHON:
        bench.skip("`merge` and save", "GRAFTD_MERGEKIT does not name mergekit's python")
        return
    base, a, b, out = map(bench.file, ("base", "a", "b", "merged"))
    bench.script(WRITE, base, a, b)
    mergekit_runs.run({})  # which compiles its bytecode

    def clear():
        shutil.rmtree(out, ignore_errors=True)
        bench.remove()

    both = {a: 1, b: 1}
    for method, flags, theirs, target in (
        ("linear", "", recipe("linear", both), 0.12),
        ("slerp", "--t 0.5", recipe("slerp", dict.fromkeys(both), a, t=0.5), 0.25),
        ("ties", f"--base '{base}' --density 0.5", recipe("ties", both, base, density=0.5), 0.1),
    ):

        def ours(line=f"merge '{b}' --method {method} {flags}; save '{out}/'"):
            bench.graftd("--private", a, "-c", line)

        def peer(theirs=theirs):
            mergekit_runs.run({out: theirs})

        title = f"`merge` {method} of 1.1 GB models, and save"
        bench.warm(*(f"{name}/model.safetensors" for name in ("base", "a", "b")))
        bench.restart(worker=True)
        bench.limit(f"{title}: memory added", bench.memory(ours)[0], 150, "MB")
        runs = 1 if method == "ties" else None  # mergekit takes minutes
        bench.compare(title, ours, "mergekit", peer, target, before=clear, runs=runs)
        clear()
    for folder in (base, a, b):
        shutil.rmtree(folder)
