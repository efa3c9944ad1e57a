"""`add-tokens` is judged by AutoTokenizer, the tokenizers library and the model's own class."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from transformers import AutoTokenizer

import graftd
from support.tiny_llama import llama, load_whole

WORDS = ["<unk>", "<s>", "graft", "##ed", "the", "tree"]


def _tokenizer(folder, size=32):
    words = [*WORDS, *(f"w{number}" for number in range(size - len(WORDS)))]
    model = tokenizers.models.WordPiece(
        {word: n for n, word in enumerate(words)}, unk_token="<unk>"
    )
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "extra_special_tokens": ["w0"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **specials).save_pretrained(folder)


def _folder(model=None, size=32):
    model = model or llama()
    model.save_pretrained("m")
    _tokenizer("m", size)
    return model


def _tables(model):
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


@pytest.mark.parametrize("tied", [False, True])
def test_the_tokenizer_and_the_model_load_with_the_new_tokens(daemon, tied):
    before = _folder(llama(tied))
    daemon.run("m", "-c", "add-tokens '<tool>' --special; add-tokens grafted héllo; save out/")
    tokenizer, model = AutoTokenizer.from_pretrained("out"), load_whole("out")
    text, ids = "the<tool> grafted héllo tree", [4, 32, 33, 34, 5]
    assert tokenizer(text).input_ids == ids
    assert tokenizers.Tokenizer.from_file("out/tokenizer.json").encode(text).ids == ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the grafted héllo tree"
    assert set(tokenizer.all_special_tokens) == {"<unk>", "<s>", "w0", "<tool>"}
    assert (_tables(model)[0] is _tables(model)[1]) == tied
    for old, new in zip(_tables(before), _tables(model), strict=True):
        assert torch.equal(new[:32], old)
        torch.testing.assert_close(new[32:], old.mean(0).expand(3, -1))


@pytest.mark.parametrize(("size", "rows"), [(28, 32), (31, 33)])
def test_spare_rows_are_used_first_and_do_not_count_in_the_mean(opened, size, rows):
    before = _folder(size=size)
    ckpt = opened("m")
    assert ckpt.add_tokens("grafted", "???", init="pieces")["rows"] == rows
    ckpt.save()
    assert AutoTokenizer.from_pretrained("m")("grafted ???").input_ids == [size, size + 1]
    for old, new in zip(_tables(before), _tables(load_whole("m")), strict=True):
        expected = [old[:size], old[2:4].mean(0)[None], old[:size].mean(0)[None], old[size + 2 :]]
        torch.testing.assert_close(new, torch.cat(expected))


def test_a_heads_bias_gives_a_new_token_the_mean_logit(opened):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.PhiForCausalLM(
        transformers.PhiConfig(**sizes, vocab_size=32, num_hidden_layers=1)
    )
    model.lm_head.bias.data.normal_(3)
    _folder(model)
    ckpt = opened("m")
    ckpt.add_tokens("new")
    ckpt.save()
    logits = load_whole("m")(torch.tensor([[4, 5]])).logits
    torch.testing.assert_close(logits[..., 32], logits[..., :32].mean(-1))


def test_undo_takes_the_tokens_out_even_after_a_save(opened):
    _folder()
    Path("m/added_tokens.json").write_text("{}")
    names = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "config.json")
    before = [json.loads(Path("m", name).read_text()) for name in names]
    ckpt = opened("m")
    ckpt.add_tokens("<tool>", special=True)
    assert ckpt.eval(text="the <tool> tree")["tokens"] > 0
    ckpt.save()
    assert json.loads(Path("m/added_tokens.json").read_text()) == {"<tool>": 32}
    ckpt.undo()
    with pytest.raises(graftd.Error, match="`save` first"):
        ckpt.add_tokens("other")
    ckpt.save()
    assert [json.loads(Path("m", name).read_text()) for name in names] == before
    assert load_whole("m").config.vocab_size == 32


def test_special_tokens_of_an_old_folder_survive(opened):
    _folder()
    config = json.loads(Path("m/tokenizer_config.json").read_text())
    Path("m/special_tokens_map.json").write_text(json.dumps({"bos_token": config.pop("bos_token")}))
    Path("m/tokenizer_config.json").write_text(json.dumps(config))
    ckpt = opened("m")
    ckpt.add_tokens("new")
    ckpt.save()
    assert AutoTokenizer.from_pretrained("m").bos_token == "<s>"


def test_a_trainers_checkpoint_resumes(opened):
    def trainer(model, steps):
        options = {"max_steps": steps, "save_steps": 1, "report_to": [], "use_cpu": True}
        arguments = transformers.TrainingArguments("run", disable_tqdm=True, **options)
        ids = [4, 5, model.config.vocab_size - 1]
        return transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}]
        )

    trainer(llama(), 1).train()
    _tokenizer(folder := "run/checkpoint-1")
    ckpt = opened(folder)
    ckpt.add_tokens("new")
    ckpt.save()
    # Fused Adam would write past a moment that is too short, and end the process.
    moments = torch.load(f"{folder}/optimizer.pt")["state"][0]["exp_avg"]
    assert moments.shape == (33, 16)
    assert not moments[32].any()
    assert trainer(load_whole(folder), 2).train(resume_from_checkpoint=folder).global_step == 2


def test_bad_input_changes_nothing(daemon):
    model = llama()
    model.config.image_token_id = 30
    _folder(model, size=30)
    assert "'tree' (id 5) already" in daemon.run("m", "add-tokens", "tree").stderr
    assert "from 1 to" in daemon.error("m", "add-tokens", "")
    assert "image_token_id" in daemon.error("m", "add-tokens", "new")
    assert "model folder" in daemon.error("m/model.safetensors", "add-tokens", "new")
    assert daemon.json("m", "status")["unsaved"] == 0
    llama().save_pretrained("bare")
    assert "tokenizer_config.json" in daemon.error("bare", "add-tokens", "new")


def test_smollm2_instruct_takes_new_tokens(opened):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    ckpt = opened(folder, private=True)
    ckpt.add_tokens("<|tool|>", special=True)
    ckpt.add_tokens(" safetensors", init="pieces")
    ckpt.save("out/")
    old, new = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained("out")
    assert new("<|tool|> safetensors").input_ids == [49152, 49153]
    assert new.all_special_tokens == [*old.all_special_tokens, "<|tool|>"]
    chat = [{"role": "user", "content": "What is a checkpoint?"}]
    assert new.apply_chat_template(chat) == old.apply_chat_template(chat)
    table = load_whole("out").get_input_embeddings().weight
    mean = table[old(" safetensors").input_ids].float().mean(0)
    torch.testing.assert_close(table[49153], mean.to(table.dtype))


def test_a_token_that_a_byte_level_tokenizer_would_garble_is_named(opened):
    llama().save_pretrained("m")
    letters = sorted(set("cafÃ©Ġxy"))
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained("m")
    ckpt = opened("m")
    [warning] = [text for text in ckpt.add_tokens("café", "xy")["notices"] if "decodes" in text]
    ckpt.save()
    tokenizer = AutoTokenizer.from_pretrained("m")
    garbled = tokenizer.decode(tokenizer.encode("café"))
    assert garbled != "café" and f"decodes 'café' as {garbled!r} in any text" in warning
