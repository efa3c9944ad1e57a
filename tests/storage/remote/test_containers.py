"""Pipelines and archives in a bucket."""

import io
import json
import zipfile

import numpy as np
from safetensors.numpy import load, save

WEIGHTS = save({"w": np.ones(2, "f")})


def test_a_pipeline_is_edited_and_copied(gs):
    index = {name: ["diffusers", "Net"] for name in ("unet", "tokenizer")}
    gs.put(f"{gs.top}/a/model_index.json", json.dumps(index).encode())
    gs.put(f"{gs.top}/a/unet/model.safetensors", WEIGHTS)
    gs.put(f"{gs.top}/a/tokenizer/vocab.txt", b"a\n")
    gs.daemon.run(f"{gs.at}/a", "-c", f"check; set unet/w 2; save; save {gs.at}/b/")
    for folder in "ab":
        assert load(gs.get(f"{gs.top}/{folder}/unet/model.safetensors"))["w"][0] == 2
        assert gs.get(f"{gs.top}/{folder}/tokenizer/vocab.txt") == b"a\n"


def test_a_zip_is_edited(gs):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("m.safetensors", WEIGHTS)
    gs.put(f"{gs.top}/a.zip", content.getvalue())
    gs.daemon.run(f"{gs.at}/a.zip", "-c", "set */w 2; save")
    with zipfile.ZipFile(io.BytesIO(gs.get(f"{gs.top}/a.zip"))) as archive:
        assert load(archive.read("m.safetensors"))["w"][0] == 2
