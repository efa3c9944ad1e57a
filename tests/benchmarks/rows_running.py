"""Trying an edit on a language model."""

import graftd
from benchmarks.harness import row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Paris, and the capital of Italy is Rome."
SCRIPT = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
del model.model.layers[20:22]
with torch.no_grad():
    print(model(ids.input_ids, labels=ids.input_ids, use_cache=False).loss.exp())
"""


@row
def edit_and_eval(bench):
    from huggingface_hub import snapshot_download

    job = "An edit and `eval`, on a loaded SmolLM2-135M"
    try:
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    except Exception:
        bench.skip(job, f"{MODEL} cannot be downloaded")
        return
    with graftd.open(folder, private=True) as checkpoint:
        checkpoint.load()

        def edit_and_run():
            checkpoint.rm("/model/layers/{20,21}", renumber=True)
            checkpoint.eval(text=TEXT)
            checkpoint.undo()

        edit_and_run()  # starts the processes that import transformers
        bench.compare(
            job,
            edit_and_run,
            "a script that loads it and does the same",
            lambda: bench.script(SCRIPT, folder, TEXT),
            0.1,
        )
