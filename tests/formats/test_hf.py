import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import graftd
from support.samples import pretrained, saved
from support.tiny_llama import assert_computes_like, llama, load_whole


@pytest.fixture
def folder(daemon, tmp_path):
    llama().save_pretrained("model", max_shard_size="10KB")
    (tmp_path / "model/extras").mkdir()
    (tmp_path / "model/extras/notes.txt").write_text("kept")
    return tmp_path / "model"


def inodes(folder):
    return {path.name: path.stat().st_ino for path in [folder, *folder.iterdir()]}


def test_a_folder_and_its_index_are_one_session(opened, folder):
    os.symlink(folder, "link")
    spellings = ["model", "model/", "link", "model/extras/..", "model/model.safetensors.index.json"]
    assert len({opened(spelling).session for spelling in spellings}) == 1


def test_only_the_shards_that_an_edit_touched_are_rewritten(opened, folder):
    before, checkpoint, model = inodes(folder), opened(folder), llama()
    checkpoint.set("lm_head/weight", 0.5)
    checkpoint.save()
    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][
        "lm_head.weight"
    ]
    assert [name for name, inode in inodes(folder).items() if inode != before[name]] == [shard]
    torch.nn.init.constant_(model.lm_head.weight, 0.5)
    assert_computes_like(folder, model)


def test_a_save_of_several_files_keeps_the_folder_and_its_other_files(opened, folder, tmp_path):
    before, checkpoint = inodes(folder), opened(folder)
    checkpoint.rm("model/layers/1")
    checkpoint.set("__config__/num_hidden_layers", 1)
    checkpoint.save()
    after = inodes(folder)
    assert all(
        after[name] == before[name] for name in ("model", "extras", "generation_config.json")
    )
    assert os.listdir(tmp_path) == ["model"]
    assert set(after) <= set(before)
    assert len(load_whole(folder).model.layers) == 1


def test_resharding_removes_the_superseded_files_and_nothing_else(opened, folder):
    saved({}, folder / "training_args.bin")
    others = {name for name in os.listdir(folder) if "safetensors" not in name}
    checkpoint = opened(folder)
    checkpoint.save(shard="1GB")
    assert set(os.listdir(folder)) == others | {"model.safetensors"}
    checkpoint.save(shard="15KB")
    assert len(set(os.listdir(folder)) - others) == 3
    assert_computes_like(folder, llama())


def test_an_adapter_is_not_split_into_shards_that_peft_cannot_load(daemon):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(llama(), config).save_pretrained("adapter")
    assert "PEFT" in daemon.error("adapter", "save", "--shard", "1KB")
    daemon.run("adapter", "save", "copy/", "--shard", "1GB")
    assert peft.PeftModel.from_pretrained(llama(), "copy").active_adapters == ["default"]


def test_other_files_come_along_as_copies(opened, folder, tmp_path):
    opened(folder).save("copy/")
    assert (tmp_path / "copy/extras/notes.txt").read_text() == "kept"
    assert not set(inodes(folder).values()) & set(inodes(tmp_path / "copy").values())
    assert_computes_like("copy", llama())
    with pytest.raises(graftd.ExistsError):
        opened(folder).save("copy/")


@pytest.mark.parametrize("tied", [True, False])
def test_a_tie_is_stored_once_only_if_the_config_has_it(opened, tied):
    llama(tied).config.save_pretrained("source")
    saved(llama(tied=True).state_dict(), "source/pytorch_model.bin")
    notices = opened("source").save("out/", format="safetensors")["notices"]
    assert ("one copy is stored" if tied else "its own copy") in "\n".join(notices)
    assert ("lm_head.weight" in load_file("out/model.safetensors")) != tied
    assert_computes_like("out", llama(tied=True))


def test_a_missing_shard_is_named_with_its_tensors(opened, folder):
    (folder / "model-00001-of-00003.safetensors").unlink()
    with pytest.raises(
        graftd.FormatError, match=r"00001-of-00003.safetensors is missing.*embed_tokens"
    ):
        opened(folder)


@pytest.mark.parametrize("name", ["../outside.safetensors", "/etc/hostname", "a/../../x"])
def test_an_index_cannot_name_a_file_outside_its_folder(opened, folder, name):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(graftd.FormatError, match="not inside its folder"):
        opened(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_opens_as_windows_saves_it(opened, folder, encoding):
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text(), encoding, newline="\r\n")
    assert opened(index).parameters()["tensors"] == 21


@pytest.mark.parametrize("target", ["snapshot", "snapshot/model.safetensors"])
def test_a_save_never_writes_into_the_hubs_shared_blobs(opened, tmp_path, target):
    llama().save_pretrained("snapshot")
    blob = tmp_path / "blobs" / ("ab" * 32)
    blob.parent.mkdir()
    shutil.move("snapshot/model.safetensors", blob)
    os.symlink(f"../blobs/{blob.name}", "snapshot/model.safetensors")
    original, checkpoint = blob.read_bytes(), opened(target)
    checkpoint.rm("lm_head")
    checkpoint.save()
    assert blob.read_bytes() == original
    assert "lm_head.weight" not in load_file("snapshot/model.safetensors")


def test_distilgpt2_goes_to_sharded_bfloat16_and_runs(daemon):
    source = pretrained("distilbert/distilgpt2")
    daemon.run(source, "export", "/", "small/", "--dtype", "bfloat16", "--shard", "50MB")
    assert len([name for name in os.listdir("small") if name.endswith(".safetensors")]) > 2
    load = transformers.AutoModelForCausalLM.from_pretrained
    tokens = transformers.AutoTokenizer.from_pretrained("small")(
        "Hello, my name", return_tensors="pt"
    )
    model = load("small")
    assert model.dtype == torch.bfloat16
    assert torch.equal(model(**tokens).logits, load(source, dtype=torch.bfloat16)(**tokens).logits)
