"""Tensors taken from another checkpoint come back after a crash, even without a copy."""

import gguf
import numpy as np
import torch

from support.samples import saved


def test_a_slice_of_a_quantized_tensor_comes_back_decoded(new_daemon):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(16, 64)).astype("f4"), kind)
    writer = gguf.GGUFWriter("m.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    daemon = new_daemon(GRAFTD_SPOOL_BUDGET="1")
    daemon.run(saved({"a": torch.ones(1)}, "a.pt"), "cp", "m.gguf::/w[:2]", "rows")
    daemon.kill()
    daemon.run("a.pt", "save")
    assert np.array_equal(torch.load("a.pt")["rows"], gguf.dequantize(blocks, kind)[:2])
