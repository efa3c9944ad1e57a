"""The generation, tokenizer and adapter settings of a folder, as hidden entries."""

import json
import warnings

import peft
import pytest
import tokenizers
import torch
import transformers

from support.tiny_llama import llama

ENTRIES = ["__generation_config__", "__tokenizer_config__"]
ODD = '{"zeta":  "▁é",\r\n\t"eos_token_id": 2, "half": "\\ud83d", "alpha": 1e0}'.encode()


@pytest.fixture
def folder(daemon, tmp_path):
    llama().save_pretrained("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    return tmp_path / "model"


@pytest.mark.parametrize("destination", [None, "out/"])
def test_edits_reach_the_loader_and_can_be_undone(opened, folder, destination):
    checkpoint = opened(folder)
    checkpoint.set("__generation_config__/eos_token_id", 5)
    checkpoint.set("__tokenizer_config__/model_max_length", 77)
    checkpoint.set("__tokenizer_config__/model_max_length", 99)
    checkpoint.undo()
    checkpoint.save(destination)
    saved = destination or folder
    assert transformers.GenerationConfig.from_pretrained(saved).eos_token_id == 5
    assert transformers.AutoTokenizer.from_pretrained(saved).model_max_length == 77


def test_an_adapters_settings_reach_peft(opened):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(llama(), settings).save_pretrained("adapter")
    checkpoint = opened("adapter")
    checkpoint.set("__adapter_config__/lora_alpha", 6)
    checkpoint.save()
    model = peft.PeftModel.from_pretrained(llama(), "adapter")
    assert model.base_model.model.model.layers[0].self_attn.q_proj.scaling == {"default": 3}


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_file_keeps_its_bytes_until_edited_and_then_its_order_and_text(
    opened, folder, tmp_path, mark
):
    (folder / "generation_config.json").write_bytes(mark + ODD)
    checkpoint = opened(folder)
    checkpoint.set("model/norm/weight", 2)
    checkpoint.save()
    checkpoint.save("out/")
    for home in (folder, tmp_path / "out"):
        assert (home / "generation_config.json").read_bytes() == mark + ODD
    checkpoint.set("__generation_config__/eos_token_id", 3)
    checkpoint.save()
    text = (tmp_path / "out/generation_config.json").read_text("utf-8")
    assert "▁é" in text
    assert list(json.loads(text).items()) == list((json.loads(ODD) | {"eos_token_id": 3}).items())


def test_they_stay_out_of_answers_unless_named(opened, folder):
    checkpoint = opened(folder)
    assert checkpoint["__generation_config__"]["eos_token_id"] == 2
    with pytest.warns(UserWarning, match="does not keep .*__generation_config__"):
        checkpoint.export("/", "plain.pt")
    for answer in (checkpoint["/"], checkpoint.state_dict(), torch.load("plain.pt")):
        assert set(answer) == set(llama().state_dict())
    assert not any(entry in repr((checkpoint.ls(), checkpoint.hash())) for entry in ENTRIES)


def test_an_edit_of_the_template_that_transformers_ignores_is_warned_of(opened, folder):
    def loaded():
        return transformers.AutoTokenizer.from_pretrained(folder).chat_template

    checkpoint = opened(folder)
    with warnings.catch_warnings(action="error"):
        checkpoint.set("__tokenizer_config__/chat_template", "first")
        checkpoint.save()
    assert loaded() == "first"
    (folder / "chat_template.jinja").write_text("file")
    with pytest.warns(UserWarning, match="ignores the chat_template"):
        checkpoint.set("__tokenizer_config__/chat_template", "second")
    with pytest.warns(UserWarning, match="ignores the chat_template"):
        checkpoint.save()
    assert loaded() == "file"


def test_a_file_that_is_not_json_is_named_and_still_copied(opened, folder, tmp_path):
    (folder / "generation_config.json").write_text('{"a": 1,}')
    with warnings.catch_warnings(action="ignore"):
        checkpoint = opened(folder)
        assert "generation_config.json is not valid JSON" in repr(checkpoint.check())
        checkpoint.save("out/")
    assert (tmp_path / "out/generation_config.json").read_text() == '{"a": 1,}'
