import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

from support.tiny_llama import llama

MODELS = {
    "words": lambda: tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"),
    "unigram": lambda: tokenizers.models.Unigram([("a", -1.0), ("b", -2.0)], 0),
}


@pytest.fixture(autouse=True)
def _folders():
    llama().save_pretrained("a")
    shutil.copytree("a", "b")


def files(opened):
    result = opened("b").diff("a")
    assert result["ok"] == (not result["files"] and not result["differences"])
    return {file["name"]: (file["kind"], file["summary"]) for file in result["files"]}


@pytest.mark.parametrize("kind", MODELS)
def test_a_tokenizer_and_its_template_are_summed_up(opened, daemon, kind):
    words = tokenizers.Tokenizer(MODELS[kind]())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="x\ny")
    tokenizer.save_pretrained("a")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = "x\nz"
    tokenizer.save_pretrained("b")
    assert files(opened) == {
        "tokenizer.json": ("changed", "1 token added ('<tool>')"),
        "chat_template.jinja": ("changed", "lines differ from line 2: 1 added, 1 removed"),
    }
    assert opened("b").diff("a", "model")["files"] == []


@pytest.mark.parametrize(
    ("name", "old", "new", "summary"),
    [
        ("vocab.txt", b"a\nb\n", b"b\na\n", "2 tokens renumbered ('b', 'a')"),
        ("vocab.json", b'{"a": 0, "b": 1}', b'{"a": 0}', "1 token removed ('b')"),
        (
            "tokenizer.json",
            b'{"model": {"merges": 1}}',
            b'{"model": {}}',
            "differs in model.merges",
        ),
        ("tokenizer.model", b"\0a", b"\0b", "its contents differ"),
        ("2_Dense/config.json", b'{"bias": 1}', b'{"bias": 0}', "differs in bias"),
        ("generation_config.json", b"{}", b"{", "lines differ from line 1: 1 added, 1 removed"),
        ("notes.json", b'{"a": 1, "b": 2}', b'\xef\xbb\xbf{"b":2,\r\n"a":1}', None),
    ],
)
def test_other_files_go_by_content(opened, name, old, new, summary):
    for folder, content in (("a", old), ("b", new)):
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes(content)
    assert files(opened) == ({name: ("changed", summary)} if summary else {})


def test_settings_are_paths_and_sharding_is_no_difference(opened, daemon):
    opened("b").save(shard=1000)
    assert "no differences" in daemon.run("b", "diff", "a").stdout
    Path("a/README.md").write_text("card")
    settings = json.loads(Path("a/generation_config.json").read_text())
    Path("a/generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 7}))
    assert files(opened) == {"README.md": ("removed", "4 B")}
    [change] = opened("b").diff("a")["differences"]
    assert (change["path"], change["before"]) == ("/__generation_config__/eos_token_id", "7")
