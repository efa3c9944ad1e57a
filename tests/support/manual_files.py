"""The tiny files that the manual's examples open, written by their own libraries."""

import copy
import os
import shutil
from collections import OrderedDict
from pathlib import Path

import h5py
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from support import runs, tiny_models, trainers
from support.samples import pretrained, saved


def layers(depth=3, width=4):
    stack = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    return nn.ModuleDict({"layers": stack})


def training():
    """Two checkpoints of a plain torch loop."""
    for seed, file in enumerate(("train.pt", "earlier.pt")):
        torch.manual_seed(seed)
        optimizer = torch.optim.Adam((model := layers()).parameters())
        model.layers(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        saved({"epoch": 9 - seed, **state}, file)


def llama():
    model = tiny_models.save_text_model(folder="llama")
    model.save_pretrained("sharded", max_shard_size="60KB")
    return model


def jamba():
    every_second = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}
    sizes = {"num_key_value_heads": 2, "use_mamba_kernels": False}
    tiny_models.save_text_model("JambaForCausalLM", "jamba", **every_second, **sizes)


def wrapped():
    weights = torch.load("train.pt")["model"]
    for file, prefix in (("wrapped.pt", "_orig_mod.module."), ("prefixed.pt", "net.")):
        saved({prefix + key: value for key, value in weights.items()}, file)


def gguf():
    from gguf import GGUFWriter

    writer = GGUFWriter("m.gguf", "llama")
    writer.add_tensor("output_norm.weight", np.ones(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def h5_and_distiller():
    with h5py.File("model.h5", "w") as file:
        file["dense/kernel"], file["dense/bias"] = np.ones((3, 2), "f4"), np.zeros(2, "f4")
    saved({"epoch": 9, "arch": "tiny", "state_dict": layers(1).state_dict()}, "checkpoint.pth.tar")


def tflite():
    Path("model.tflite").write_bytes(b"\x1c\0\0\0TFL3".ljust(64, b"\1"))  # only its signature


def smollm2(folder, variant=""):
    """The real model, as `hf download` leaves it. The test skips without it."""
    shutil.copytree(pretrained(f"HuggingFaceTB/SmolLM2-135M{variant}"), folder)
    os.makedirs(f"{folder}/.cache/huggingface")


def _tuned(model, seed):
    torch.manual_seed(seed)
    for parameter in (model := copy.deepcopy(model)).parameters():
        parameter.data += torch.randn_like(parameter) / 100
    return model


def language_models():
    """A base, two fine-tunes, an adapter, a Trainer's run and a GPT-2. Returns the adapted base."""
    import peft

    base = tiny_models.save_text_model(folder="base")
    for seed, folder in enumerate(("code", "maths"), 1):
        _tuned(base, seed).save_pretrained(folder)
        tiny_models.save_tokenizer(folder)
    base.save_pretrained("download", max_shard_size="60KB")
    os.truncate("download/model-00002-of-00003.safetensors", 30_000)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False))
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    trainers.train(trainers.model_of(), "run")
    tiny_models.save("GPT2LMHeadModel", "gpt2", n_layer=2, n_embd=8, n_head=2, vocab_size=64)
    Path("notes.txt").write_text(tiny_models.TEXT)
    Path("template.jinja").write_text("{{ messages[0].content }}\n")
    gguf()
    return adapted


def convnet(channels=3, classes=10):
    stem = {"conv1": nn.Conv2d(channels, 8, 3, bias=False), "bn1": nn.BatchNorm2d(8)}
    body = {"relu": nn.ReLU(), "conv2": nn.Conv2d(8, 16, 3), "pool": nn.AdaptiveAvgPool2d(1)}
    head = {"flatten": nn.Flatten(), "fc": nn.Linear(16, classes)}
    return nn.Sequential(OrderedDict(stem | body | head))


def vision():
    """A timm-like training checkpoint, a detector that lacks its backbone, and a ViT."""
    torch.manual_seed(0)
    model = convnet()
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    saved(
        {"epoch": 90, "state_dict": state, "state_dict_ema": _tuned(model, 1).state_dict()},
        "best.pth",
    )
    detector = nn.ModuleDict({"backbone": convnet()[:4], "boxes": nn.Conv2d(16, 4, 1)})
    saved(detector.state_dict(), "detector.pt")
    labels = dict(enumerate(["cat", "dog", "fox", "owl"]))
    settings = {"image_size": 16, "patch_size": 8, "id2label": labels}
    settings["label2id"] = {label: number for number, label in labels.items()}
    tiny_models.save("ViTForImageClassification", "vit", **tiny_models.SIZES, **settings)


def lightning():
    """Train four epochs. Returns the module's class, and a function that trains one."""
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self, depth=3, lr=0.004):
            super().__init__()
            self.save_hyperparameters()
            self.net = layers(depth, 64)  # so that the paths in a checkpoint hardly add to its size

        def training_step(self, batch):
            loss = (self.net.layers(batch) - batch).square().mean()
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(model, epochs, folder, resume=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{epoch}", monitor="train_loss", save_top_k=-1
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", callbacks=[saver], **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=8), ckpt_path=resume)
        return trainer

    torch.manual_seed(0)
    data = torch.randn(32, 64)
    fit(Regressor(), 4, "checkpoints")
    return Regressor, fit


def diffusion():
    """A pipeline, a fine-tune of it, another VAE and a kohya LoRA. Returns the pipeline."""
    pipeline = tiny_models.save_pipeline("sd")
    shutil.copytree("sd", "anime")
    _tuned(pipeline.unet, 1).save_pretrained("anime/unet")
    _tuned(pipeline.vae, 2).save_pretrained("better-vae")
    name = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"
    factors = {"lora_down.weight": torch.randn(2, 8), "lora_up.weight": torch.randn(8, 2)}
    factors["alpha"] = torch.tensor(1.0)
    save_file({f"{name}.{key}": value for key, value in factors.items()}, "style.safetensors")
    return pipeline


def keras(tf):
    """Runs in TensorFlow's process."""
    tf.keras.utils.set_random_seed(0)
    sizes = {"hidden": 8, "extra": 8, "head": 3}
    dense = [tf.keras.layers.Dense(size, "relu", name=name) for name, size in sizes.items()]
    model = tf.keras.Sequential([tf.keras.Input([4]), *dense], name="classifier")
    model.save("model.keras")
    model.save("model.h5")
    dense[2].bias.assign([0.5, 0, 0])
    model.save("tuned.keras")


def keras_twin():
    sizes = {"hidden": (4, 8), "extra": (8, 8), "head": (8, 3)}
    model = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    saved(model.state_dict(), "torch.pt")
    return model


def onnx():
    import onnx
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        classifier (float[1, 16] input) => (float[1, 4] output_0) {
            [fc1] hidden = MatMul(input, w1)
            [relu] features = Relu(hidden)
            [dropout] dropped = Dropout(features)
            [fc2] logits = MatMul(dropped, w2)
            [softmax] output_0 = Softmax(logits)
        }""")
    chance = np.random.default_rng(0)
    for name, shape in (("w1", (16, 32)), ("w2", (32, 4))):
        weight = chance.normal(0, 0.3, shape).astype("float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, "model.onnx")


def clusters():
    """A distributed checkpoint, tensor-parallel files and a run that diverges."""
    import torch.distributed.checkpoint as dcp

    trained = _tuned(tiny_models.save_text_model(folder="base"), 1)
    weights = trained.state_dict()
    state = {"model": {f"_orig_mod.{key}": value for key, value in weights.items()}, "step": 900}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("step-900", thread_count=2), no_dist=True)
    os.mkdir("tp")
    for rank in range(2):
        rows, columns = (torch.arange(64.0).view(8, 8).chunk(2, axis)[rank] for axis in (0, 1))
        parts = {"attention.wq": rows, "attention.wo": columns, "attention_norm": torch.ones(8)}
        parts = {f"layers.0.{name}.weight": part.clone() for name, part in parts.items()}
        saved(parts, f"tp/consolidated.0{rank}.pth")
    states = runs.drifting(8)
    for late in states[5:]:
        late["layers.1.fc.weight"] *= 30
    states[7]["layers.2.fc.bias"][3] = torch.nan
    runs.write_run(states)
    return trained
