"""The tutorial and the recipes print what they show, and real frameworks load their results."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import manual_files, tiny_models, transcripts
from support.comparing import assert_same_weights
from support.tiny_llama import load_whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def below(prefix, weights):
    return {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}


def test_tutorial(daemon):
    manual_files.smollm2("smol")
    manual_files.smollm2("chat", "-Instruct")
    transcripts.replay(daemon, "docs/tutorial.md")
    page = (transcripts.ROOT / "docs/tutorial.md").read_text("utf-8")
    [code] = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(code, scope := {})
    moved = below("model.layers.16.", load_file("smol/model.safetensors"))
    assert_same_weights(scope["model"].model.layers[14].state_dict(), moved)


def test_rankings(daemon):
    manual_files.smollm2("smol")
    manual_files.smollm2("chat", "-Instruct")
    transcripts.replay(daemon, "docs/inspecting.md")


def test_the_readme(daemon):
    manual_files.smollm2("smol")
    manual_files.training()
    transcripts.replay(daemon, "README.md")


def test_a_training_loop(daemon):
    manual_files.training()
    manual_files.wrapped()
    state, earlier = torch.load("train.pt"), torch.load("earlier.pt")["model"]
    weights = state["model"]
    transcripts.replay(daemon, "docs/recipes.md")

    for file in ("plain.pt", "fitted.pt"):
        assert_same_weights(torch.load(file), weights)
    shorter, model = torch.load("shorter.pt"), manual_files.layers(2)
    model.load_state_dict(shorter["model"])
    (optimizer := torch.optim.Adam(model.parameters())).load_state_dict(shorter["optimizer"])
    assert_same_weights(optimizer.state[model.layers[1].weight], state["optimizer"]["state"][4])
    assert torch.load("slower.pt")["optimizer"]["param_groups"][0]["lr"] == 1e-5
    halves = {key: value.bfloat16() for key, value in weights.items()}
    assert_same_weights(load_file("weights.safetensors"), halves)
    mean = {key: (value + earlier[key]) / 2 for key, value in weights.items()}
    assert_same_weights(torch.load("averaged.pt")["model"], mean)
    first = {key: value for key, value in earlier.items() if key.startswith("layers.0")}
    assert_same_weights(torch.load("grafted.pt")["model"], weights | first)
    assert torch.equal(torch.load("renamed.pt")["model"]["blocks.2.bias"], earlier["layers.2.bias"])
    assert_same_weights(torch.load("rescued.pt")["model"], weights)


def test_language_models(daemon):
    import gguf
    import peft

    merged = manual_files.language_models().merge_and_unload().state_dict()
    transcripts.replay(daemon, "docs/recipes/language-models.md")

    assert len(load_whole("shallow").model.layers) == 3
    torch.testing.assert_close(load_whole("merged").state_dict(), merged)
    extracted = peft.PeftModel.from_pretrained(load_whole("base"), "extracted")
    torch.testing.assert_close(extracted.merge_and_unload().state_dict(), merged, atol=1e-4, rtol=0)
    tokens = transformers.AutoTokenizer.from_pretrained("tooled")("</tool>", return_tensors="pt")
    assert load_whole("tooled")(tokens.input_ids).logits.shape == (1, 1, 66)
    assert load_whole("release").dtype == torch.bfloat16
    for folder in ("both", "fp8"):
        assert tiny_models.perplexity(load_whole(folder)) == pytest.approx(89, rel=0.2)
    fused = load_file("gpt2/model.safetensors")["transformer.h.1.attn.c_attn.weight"]
    assert torch.equal(
        load_file("qkv.safetensors")["transformer.h.1.attn.k.weight"], fused[:, 8:16]
    )
    template = gguf.GGUFReader("m.gguf").fields["tokenizer.chat_template"]
    assert bytes(template.parts[-1]) == Path("template.jinja").read_bytes()


def test_vision(daemon):
    manual_files.vision()
    transcripts.replay(daemon, "docs/recipes/vision.md")

    def outputs(weights, pictures, classes=10):
        model = manual_files.convnet(pictures.shape[1], classes).eval()
        model.load_state_dict(weights)
        return model(pictures)

    averaged, rgbd = torch.load("best.pth")["state_dict_ema"], torch.rand(2, 4, 16, 16)
    old = outputs(averaged, rgb := rgbd[:, :3])
    torch.testing.assert_close(outputs(torch.load("three.pt"), rgb, 3), old[:, [3, 7, 8]])
    torch.testing.assert_close(outputs(torch.load("twelve.pt"), rgb, 12)[:, :10], old)
    torch.testing.assert_close(outputs(torch.load("rgbd.pt"), rgbd), old)
    backbone = {key: value for key, value in averaged.items() if not key.startswith("fc.")}
    assert_same_weights(below("backbone.", torch.load("pretrained.pt")), backbone)
    vit, fewer = map(transformers.ViTForImageClassification.from_pretrained, ("vit", "owl-or-cat"))
    torch.testing.assert_close(fewer(rgb).logits, vit(rgb).logits[:, [3, 0]])


@pytest.mark.reference
def test_lightning(daemon):
    pytest.importorskip("lightning")
    module, fit = manual_files.lightning()
    epochs = [torch.load(f"checkpoints/epoch={n}.ckpt")["state_dict"] for n in (1, 2, 3)]
    transcripts.replay(daemon, "docs/recipes/lightning.md")

    manual_files.layers(3, 64).load_state_dict(load_file("net.safetensors"))
    [optimizer] = fit(module(), 5, "slower", "slower.ckpt").optimizers
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-4 / 2)  # after one more decay
    shorter = module.load_from_checkpoint("shorter.ckpt")
    assert len(shorter.net.layers) == 2 and fit(shorter, 5, "on", "shorter.ckpt").global_step == 20
    mean = {key: sum(epoch[key] for epoch in epochs) / 3 for key in epochs[0]}
    torch.testing.assert_close(module.load_from_checkpoint("averaged.ckpt").state_dict(), mean)
    stripped = module.load_from_checkpoint("checkpoints/epoch=1.ckpt")
    assert_same_weights(stripped.state_dict(), epochs[0])


@pytest.mark.reference
def test_diffusion(daemon):
    pipeline = manual_files.diffusion()
    transcripts.replay(daemon, "docs/recipes/diffusion.md")

    def weights(folder, part):
        return type(getattr(pipeline, part)).from_pretrained(folder).state_dict()

    assert_same_weights(weights("sharper/vae", "vae"), weights("better-vae", "vae"))
    base, anime = pipeline.unet.state_dict(), weights("anime/unet", "unet")
    blend = {key: 0.7 * base[key] + 0.3 * anime[key] for key in base}
    torch.testing.assert_close(weights("blend/unet", "unet"), blend)
    half = type(pipeline).from_pretrained("half", tokenizer=None).unet.state_dict()
    torch.testing.assert_close(half, {key: w.half() for key, w in base.items()}, check_dtype=False)
    assert (
        type(pipeline.scheduler).from_pretrained("sd/scheduler").config.prediction_type
        == "v_prediction"
    )
    pipeline.load_lora_weights(".", weight_name="style.safetensors")
    pipeline.fuse_lora(lora_scale=0.8)
    pipeline.unload_lora_weights()
    torch.testing.assert_close(weights("styled/unet", "unet"), pipeline.unet.state_dict())


def _keras_results(tf, inputs):
    files = ("model.keras", "shorter.keras", "renamed.h5", "two.keras")
    models = [tf.keras.models.load_model(file) for file in files]
    return [([layer.name for layer in m.layers], m(inputs).numpy()) for m in models]


def test_keras(daemon, tensorflow):
    tensorflow(manual_files.keras)
    twin = manual_files.keras_twin()
    transcripts.replay(daemon, "docs/recipes/keras.md")

    inputs = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
    (_, old), shorter, renamed, two = tensorflow(_keras_results, inputs)
    assert old.any(axis=0).all() and shorter[0] == ["hidden", "head"]
    assert renamed[0] == ["hidden", "extra", "logits"] and np.array_equal(renamed[1], old)
    np.testing.assert_allclose(two[1], old[:, [0, 2]], atol=1e-6)
    twin.load_state_dict(torch.load("ported.pt"))
    ported = torch.from_numpy(inputs)
    for layer in twin.values():
        ported = layer(ported).relu()
    np.testing.assert_allclose(ported.detach(), old, atol=1e-6)


def test_onnx(daemon):
    import onnxruntime

    manual_files.onnx()
    transcripts.replay(daemon, "docs/recipes/onnx.md")

    def run(name, output="output_0"):
        return onnxruntime.InferenceSession(f"{name}.onnx").run([output], {"input": inputs})[0]

    inputs = np.ones((1, 16), "float32")
    for new in (run("named", "probabilities"), run("lean"), run("half")):
        np.testing.assert_allclose(new, run("model"), atol=2e-3)
    features = np.maximum(inputs @ load_file("weights.safetensors")["w1"].numpy(), 0)
    np.testing.assert_allclose(run("features", "features"), features, atol=1e-5)


def test_clusters(daemon):
    trained = manual_files.clusters().state_dict()
    try:
        transcripts.replay(daemon, "docs/recipes/clusters.md")
    finally:
        daemon.run("daemon", "cluster", "stop", status=None)

    assert_same_weights(load_whole("tuned").state_dict(), trained)
    assert_same_weights(
        load_whole("release").state_dict(), {k: w.bfloat16() for k, w in trained.items()}
    )
    for name in ("wq", "wo"):
        joined = load_file("joined.safetensors")[f"layers.0.attention.{name}.weight"]
        assert torch.equal(joined, torch.arange(64.0).view(8, 8))
