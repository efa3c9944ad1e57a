"""Other copies of the weights, and training state, when a folder is saved or exported."""

import json
import os
from pathlib import Path

import gguf
import onnx
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from support.tiny_llama import llama

COPIES = ["checkpoint-5/", "consolidated.safetensors", "f16.gguf", "fsdp/", "global_step10/"]
COPIES += ["net.data", "net.onnx", "original/"]
TRAINING = ["adam.pt", "optimizer.pt", "rng_state.pth", "trainer_state.json"]


def write_onnx(arrays):
    tensors = [onnx.numpy_helper.from_array(a.T.copy(), name) for name, a in arrays.items()]
    graph = onnx.helper.make_graph([], "net", [], [], tensors)
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    onnx.save(onnx.helper.make_model(graph), "model/net.onnx", **options)


def write_gguf(arrays):
    writer = gguf.GGUFWriter("model/f16.gguf", "llama")
    for name, array in arrays.items():
        writer.add_tensor(name, array.astype("f2"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def checkpoint(opened):
    model = llama()
    model.save_pretrained("model")
    model.save_pretrained("model/checkpoint-5", max_shard_size=1000)
    state = model.state_dict()
    renamed = {f"t{number}": tensor for number, tensor in enumerate(state.values())}
    for name in ("original", "global_step10", "2_Dense"):
        os.mkdir(f"model/{name}")
    save_file(renamed, "model/consolidated.safetensors")
    torch.save(renamed, "model/original/consolidated.00.pth")
    Path("model/original/params.json").write_text("{}")
    partitioned = {key: torch.empty(0) for key in state}  # as ZeRO stage 3 leaves them
    torch.save({"module": partitioned}, "model/global_step10/mp_rank_00_model_states.pt")
    dcp.save({"model": state}, checkpoint_id="model/fsdp", no_dist=True)
    for write in (write_onnx, write_gguf):
        write({name: tensor.numpy() for name, tensor in renamed.items()})
    save_file({"linear.weight": torch.eye(8)}, "model/2_Dense/model.safetensors")
    Path("model/modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([[1]])).logits.sum().backward()
    optimizer.step()
    for name in TRAINING[:2]:
        torch.save(optimizer.state_dict(), f"model/{name}")
    torch.save({"cpu": torch.get_rng_state()}, "model/rng_state.pth")
    Path("model/trainer_state.json").write_text("{}")
    return opened("model")


def left_behind(result):
    return [path.partition("/model/")[2] for path in result["leftBehind"]]


def test_an_edited_model_leaves_its_copies_behind_and_keeps_its_parts(checkpoint):
    checkpoint.set("model/norm/weight", 0.5)
    result = checkpoint.save("out/")
    assert (left_behind(result), result["warnings"]) == (COPIES, [])
    assert torch.equal(load_file("out/2_Dense/model.safetensors")["linear.weight"], torch.eye(8))
    assert set(TRAINING) < set(os.listdir("out"))
    assert transformers.LlamaForCausalLM.from_pretrained("out").model.norm.weight[0] == 0.5


def test_a_plain_copy_brings_them_and_says_so(checkpoint):
    result = checkpoint.save("out/")
    assert left_behind(result) == []
    assert any(text.endswith("stale: " + ", ".join(COPIES)) for text in result["notices"])


def test_copies_that_stay_beside_new_weights_are_named(checkpoint, opened):
    checkpoint.set("__config__/rms_norm_eps", 0.1)
    assert checkpoint.save()["warnings"] == []
    checkpoint.set("model/norm/weight", 0.5)
    [warning] = checkpoint.save()["warnings"]
    assert warning.endswith("are stale: " + ", ".join(COPIES))
    llama().save_pretrained("other")
    assert warning in opened("other").export("/", "model/", force=True)["warnings"]


def test_an_export_names_training_state_or_leaves_it_out(checkpoint):
    checkpoint.set("__config__/rms_norm_eps", 0.1)
    result = checkpoint.export("/", "all/")
    assert left_behind(result) == COPIES
    assert any(", ".join(TRAINING) + "; --weights-only" in text for text in result["warnings"])
    result = checkpoint.export("/", "release/", weights_only=True, dtype="bfloat16")
    assert (left_behind(result), result["warnings"]) == (sorted(COPIES + TRAINING), [])
    loaded = transformers.LlamaForCausalLM.from_pretrained("release")
    assert (loaded.config.rms_norm_eps, loaded.dtype) == (0.1, torch.bfloat16)


def test_what_may_be_a_part_of_the_model_comes_along_and_is_named(opened):
    llama().save_pretrained("model")
    torch.save({"weight": torch.ones(3, 8)}, "model/head.pt")
    Path("model/engine.blob").write_bytes(b"\1\2\0\7" * 1000)
    Path("model/tokenizer.model").write_bytes(b"\1\2\0\7" * 1000)
    checkpoint = opened("model")
    checkpoint.set("model/norm/weight", 0.5)
    result = checkpoint.save("out/")
    assert left_behind(result) == []
    assert result["warnings"][0].endswith("copies of the weights: engine.blob, head.pt")


def test_a_second_adapter_is_kept(opened):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"])
    model = peft.get_peft_model(llama(), settings)
    model.add_adapter("second", settings)
    model.save_pretrained("model")
    model.save_pretrained("model/checkpoint-5", selected_adapters=["default"])
    Path("model/checkpoint-5/trainer_state.json").write_text(json.dumps({}))
    assert left_behind(opened("model").export("/", "out/", dtype="float16")) == ["checkpoint-5/"]
    loaded = peft.PeftModel.from_pretrained(llama(), "out/second").state_dict()
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.{}.weight"
    assert torch.equal(loaded[key.format("default")], model.state_dict()[key.format("second")])


def test_a_distributed_checkpoint_treats_its_copies_alike(opened):
    dcp.save({"w": torch.ones(2)}, checkpoint_id="model", no_dist=True)
    torch.save({"w": torch.ones(2)}, "model/gathered.pt")
    checkpoint = opened("model")
    checkpoint.set("w", 4)
    assert "are stale: gathered.pt" in checkpoint.save()["warnings"][0]
    checkpoint.set("w", 5)
    assert left_behind(checkpoint.save("out")) == ["gathered.pt"]
