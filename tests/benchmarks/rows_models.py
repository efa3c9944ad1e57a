"""`check` of a model against its architecture, beside a load of it by transformers."""

import shutil

from benchmarks.harness import row, timed

WRITE = """
import sys, torch, transformers
config = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_attention_heads=16, num_hidden_layers=8
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(sys.argv[1])
"""
LOAD = """
import sys, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
"""


@row
def architecture(bench):
    folder = bench.file("llama")
    bench.script(WRITE, folder)
    bench.warm("llama/model.safetensors")
    bench.restart()
    bench.graftd(folder, "check")
    runs = iter(range(bench.runs))

    def check():
        """In a session of its own and with a new config, so that no result is remembered."""
        client = bench.daemon.connect()
        client.open(folder, private=True)
        client.do("set", path="/__config__/pad_token_id", value=next(runs))
        seconds = timed(lambda: client.do("check"))
        client.close()
        return seconds

    title, peer = "`check` of a Llama of 1.1 GB, helper warm", "`from_pretrained` as a process"
    bench.compare(title, check, peer, lambda: bench.script(LOAD, folder), 0.15)
    shutil.rmtree(folder)
