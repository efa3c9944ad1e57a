"""Diffusers pipelines. Most tests use a pipeline's layout around tiny files."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

WEIGHTS = "diffusion_pytorch_model.safetensors"


def component(folder, value, name=WEIGHTS):
    os.makedirs(folder, exist_ok=True)
    tensors = {"conv.weight": np.full((2, 2), value, "f"), "conv.bias": np.ones(2, "f")}
    save_file(tensors, f"{folder}/{name}")
    Path(folder, "config.json").write_text('{"_class_name": "Net", "sample_size": 8}')


def pipeline(folder="pipe", name=WEIGHTS):
    component(f"{folder}/unet", 1, name)
    component(f"{folder}/vae", 2, name)
    for file, text in (("tokenizer/vocab.txt", "a\n"), ("scheduler/scheduler_config.json", "{}")):
        Path(folder, file).parent.mkdir()
        Path(folder, file).write_text(text)
    index = {part: ["diffusers", "Net"] for part in ("unet", "vae", "tokenizer", "scheduler")}
    index |= {"_class_name": "Pipeline", "safety_checker": [None, None]}
    Path(folder, "model_index.json").write_text(json.dumps(index))
    return folder


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def weight(file):
    return load_file(file)["conv.weight"][0, 0]


def test_a_save_touches_only_the_edited_component_and_undoes(daemon):
    before = contents(pipeline())
    assert daemon.out("pipe/model_index.json", "ls").split() == ["unet/", "vae/"]
    daemon.run("pipe", "set", "unet/conv/weight", "3")
    assert daemon.json("pipe", "save", "-n")["written"] == [os.path.abspath(f"pipe/unet/{WEIGHTS}")]
    assert daemon.run("pipe", "save").stderr == ""
    assert weight(f"pipe/unet/{WEIGHTS}") == 3
    assert [n for n, held in contents("pipe").items() if held != before[n]] == [f"unet/{WEIGHTS}"]
    daemon.run("pipe", "-c", "undo; save")
    assert weight(f"pipe/unet/{WEIGHTS}") == 1


def test_a_copy_has_every_file_and_the_edited_settings(daemon):
    before = contents(pipeline())
    edits = "set unet/__config__/sample_size 16; set __scheduler_config__/steps 5; save out/"
    daemon.run("pipe", "-c", edits)
    after = contents("out")
    assert json.loads(after.pop("unet/config.json"))["sample_size"] == 16
    assert json.loads(after.pop("scheduler/scheduler_config.json")) == {"steps": 5}
    assert weight(f"out/unet/{WEIGHTS}") == 1 and len(after) == len(before) - 2
    assert all(after[name] == before[name] for name in after if name != f"unet/{WEIGHTS}")
    Path("out/tokenizer/vocab.txt").write_text("b\n")
    told = daemon.out("out", "diff", "pipe", status=1)
    assert "sample_size" in told and "tokenizer/vocab.txt" in told


def test_a_component_exports_as_a_model_folder(daemon):
    daemon.run(pipeline(), "export", "vae", "out/", "--dtype", "float16")
    assert sorted(os.listdir("out")) == ["config.json", WEIGHTS]
    assert weight(f"out/{WEIGHTS}").dtype == np.float16
    assert "own file" in daemon.error("pipe", "export", "vae", "pipe/unet/", "-f")


def test_a_removed_component_is_switched_off_and_a_stray_is_refused(daemon):
    daemon.run(pipeline(), "mv", "vae", "other")
    assert "/other" in daemon.error("pipe", "save")
    told = daemon.run("pipe", "-c", "rm other unet/conv/bias; save").stderr
    assert "now has no vae" in told and "shapes of unet changed" in told
    assert json.loads(Path("pipe/model_index.json").read_text())["vae"] == [None, None]
    assert os.listdir("pipe/vae") == ["config.json"]


def test_a_variant_is_shown_if_it_is_alone_and_else_is_called_stale(daemon):
    half = "diffusion_pytorch_model.fp16.safetensors"
    component(f"{pipeline(name=half)}/unet", 5)
    told = daemon.run("pipe", "-c", "set */conv/weight 7; save").stderr
    assert "stale" in told and half in told
    assert [weight(f"pipe/{f}") for f in (f"unet/{WEIGHTS}", f"vae/{half}")] == [7, 7]


def test_check_names_the_damaged_component(daemon):
    component(f"{pipeline()}/vae", np.nan)
    assert "/vae/conv/weight" in daemon.out("pipe", "check", status=1)
    os.remove(f"pipe/vae/{WEIGHTS}")
    assert "vae has a config" in daemon.out("pipe", "check", status=1)
    os.truncate(f"pipe/unet/{WEIGHTS}", 150)
    assert f"unet: {WEIGHTS}" in daemon.out("pipe", "check", status=1)


def test_a_component_cannot_lead_outside(daemon):
    component("outside", 1)
    Path(pipeline(), "model_index.json").write_text('{"../outside": ["diffusers", "Net"]}')
    assert "../outside" in daemon.error("pipe", "ls")


def test_a_folder_that_opens_as_its_one_top_file_still_does(daemon):
    shutil.copy(f"{pipeline()}/unet/{WEIGHTS}", "pipe/all.safetensors")
    assert daemon.out("pipe", "ls").split() == ["conv/"]
    daemon.run("pipe/model_index.json", "-c", "set vae/conv/weight 4; save; save out/")
    assert weight(f"pipe/vae/{WEIGHTS}") == weight(f"out/vae/{WEIGHTS}") == 4
    assert daemon.out("out", "ls").split() == ["unet/", "vae/"]


def test_edits_outlive_the_daemon_and_follow_one_changed_component(new_daemon):
    daemon = new_daemon()
    daemon.run(pipeline(), "set", "unet/conv/bias", "3")
    daemon.kill()
    component("pipe/unet", 5)  # its file has the same name as the other component's
    assert "two versions" not in daemon.run("pipe", "-c", "reload; save").stderr
    saved = load_file(f"pipe/unet/{WEIGHTS}")
    assert (saved["conv.weight"][0, 0], saved["conv.bias"][0]) == (5, 3)


@pytest.mark.reference
def test_diffusers_loads_what_is_saved(daemon):
    diffusers = pytest.importorskip("diffusers")
    import torch
    import transformers

    text = transformers.CLIPTextConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=3, num_attention_heads=2
    )
    made = diffusers.LDMTextToImagePipeline(
        vqvae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2),
        bert=transformers.CLIPTextModel(text),
        unet=diffusers.UNet2DConditionModel(
            block_out_channels=(8,),
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            cross_attention_dim=8,
            norm_num_groups=2,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        tokenizer=None,
    )
    made.save_pretrained("pipe", variant="fp16", max_shard_size="20KB")
    daemon.run("pipe", "check")
    made.unet.conv_in.bias.data[:] = 2
    edits = "set unet/conv_in/bias 2; rm --renumber bert/**/layers/1; save"
    assert "the config follows: num_hidden_layers = 2" in daemon.run("pipe", "-c", edits).stderr
    daemon.run("pipe", "save", "out/", "--shard", "30KB")
    for folder in ("pipe", "out"):
        loaded = type(made).from_pretrained(folder, variant="fp16", tokenizer=None)
        assert torch.equal(loaded.unet.conv_in.bias, made.unet.conv_in.bias)
        assert torch.equal(loaded.vqvae.quant_conv.weight, made.vqvae.quant_conv.weight)
        old, new = (
            [weight for key, weight in each.bert.state_dict().items() if "fc1.w" in key]
            for each in (made, loaded)
        )
        assert len(new) == 2 and torch.equal(new[1], old[2])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("rm unet vae", "every member is removed"),
        ("rm unet __model_index__/vae", "no library and class for vae, so the pipeline would"),
        ("cp __model_index__/vae '__model_index__/a\\/b'", "the component 'a/b', which is a path"),
    ],
)
def test_a_pipeline_that_would_not_open_is_not_saved(daemon, edit, cause):
    before = contents(pipeline())
    assert cause in daemon.error("--private", "pipe", "-c", f"{edit}; save")
    assert contents("pipe") == before


def test_a_component_that_the_index_drops_is_named(daemon):
    done = daemon.run("--private", pipeline(), "-c", "rm __model_index__/vae; save out/")
    assert "no library and class for vae, so loaders and graftd will pass over" in done.stderr
    assert weight(f"out/vae/{WEIGHTS}") == 2
