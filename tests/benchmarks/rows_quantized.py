"""`dequantize` and a save, beside a load and a save by transformers. Both are synced."""

import importlib.util
import shutil

from benchmarks.harness import row

# Random codes, which decode as fast as real ones. 1 GB is 20 layers of float8, or 40 of int4.
WRITE = """
import sys, torch, transformers
from safetensors.torch import save_file
folder, is_float8 = sys.argv[1], sys.argv[2] == "fp8"
config = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_attention_heads=16, vocab_size=1024,
    num_hidden_layers=20 if is_float8 else 40, dtype="bfloat16",
)
with torch.device("meta"):
    shapes = transformers.LlamaForCausalLM(config).state_dict()
tensors = {}
for key, weight in shapes.items():
    if "_proj" not in key:
        tensors[key] = torch.randn(weight.shape).bfloat16()
        continue
    rows, columns = weight.shape
    if is_float8:
        codes = torch.randint(127, weight.shape, dtype=torch.uint8)
        tensors[key] = codes.view(torch.float8_e4m3fn)
        tensors[key + "_scale_inv"] = torch.rand(rows // 128, columns // 128) / 448
    else:
        words = torch.randint(-2**31, 2**31, (rows, columns // 8), dtype=torch.int32)
        tensors[key + "_packed"], tensors[key + "_shape"] = words, torch.tensor(weight.shape)
        tensors[key + "_scale"] = torch.rand(rows, columns // 128).bfloat16()
group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128}}
config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
if not is_float8:
    config.quantization_config = {
        "quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"],
        "quantization_status": "compressed", "config_groups": {"group_0": group},
    }
config.save_pretrained(folder)
save_file(tensors, folder + "/model.safetensors", {"format": "pt"})
"""
PEER = """
import os, sys, transformers as T
is_float8 = sys.argv[3] == "fp8"
how = T.FineGrainedFP8Config if is_float8 else T.CompressedTensorsConfig
options = {"dequantize": True} if is_float8 else {"run_compressed": False}
model = T.AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=how(**options))
model.save_pretrained(sys.argv[2], save_original_format=False)
os.fsync(os.open(sys.argv[2] + "/model.safetensors", os.O_RDONLY))
"""


def _measure(bench, scheme, title):
    folder, out = bench.file("quantized"), bench.file("dequantized")
    bench.script(WRITE, folder, scheme)
    bench.warm("quantized/model.safetensors")
    bench.restart()

    def ours():
        bench.graftd("--private", folder, "-c", f"dequantize; save {out}/")

    def theirs():
        bench.script(PEER, folder, out, scheme)

    def clear():
        shutil.rmtree(out, ignore_errors=True)

    bench.limit(f"{title}: memory added", bench.memory(ours)[0], 150, "MB")
    bench.compare(title, ours, "transformers", theirs, 0.3, before=clear)
    clear()
    shutil.rmtree(folder)


@row
def dequantize(bench):
    _measure(bench, "fp8", "`dequantize` and save 1 GB of block float8")
    title = "`dequantize` and save 1 GB of int4"
    if importlib.util.find_spec("compressed_tensors"):
        _measure(bench, "int4", title)
    else:
        bench.skip(title, "transformers needs compressed-tensors to load it")
