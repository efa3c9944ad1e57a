"""`check` is loud about damage and quiet otherwise, and `salvage` keeps what is whole."""

import argparse
import json
import math
import random
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support import corpus
from support.comparing import assert_same_weights, raw_bytes
from support.samples import pretrained, saved, training_state

BROKEN = [name for name, entry in corpus.ENTRIES.items() if "error" in entry]


def findings(daemon, file, status):
    return daemon.json(file, "check", status=status)["findings"]


def weights():
    torch.manual_seed(0)
    return {f"layer{n}.weight": torch.randn(40, 50) for n in range(8)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_nan_and_inf_are_counted_and_located(daemon, dtype):
    weight = torch.ones(900, 1000, dtype=dtype)
    weight[700, 3] = weight[899, 999] = math.nan
    weight[2, 5] = -math.inf
    found = findings(daemon, saved({"w": weight.t()}, "a.pt"), 1)
    assert sorted((f["kind"], f["count"], f["index"]) for f in found) == [
        ("inf", 1, [5, 2]),
        ("nan", 2, [3, 700]),
    ]


def test_a_nan_that_no_view_reaches_is_no_damage(daemon):
    assert findings(daemon, saved({"w": torch.tensor([1.0, math.nan])[:1]}, "a.pt"), 0) == []


def test_healthy_checkpoints_are_quiet(daemon):
    state = training_state() | {"best_loss": math.inf, "mask": torch.full((2, 2), -math.inf)}
    assert findings(daemon, saved(state, "a.pt"), 0) == []


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "timm/resnet18.a1_in1k"])
def test_real_models_are_quiet(daemon, name):
    assert findings(daemon, pretrained(name), 0) == []


def test_warnings_do_not_fail_unless_strict(daemon):
    state = {f"layers.{n}.fc.weight": torch.full((2, 2), float(n)) for n in (0, 1, 3)}
    file = saved(state | {"args": argparse.Namespace(a=1)}, "a.pt")
    result = daemon.json(file, "check")
    assert {finding["kind"] for finding in result["findings"]} >= {"zeros", "layers"}
    assert "argparse.Namespace" in result["unusualImports"]
    daemon.run(file, "check", "--strict", status=1)


def test_a_flipped_byte_names_its_tensor_and_the_rest_is_salvaged(daemon):
    state = weights()
    file = Path(saved(state, "a.pt"))
    content = bytearray(file.read_bytes())
    content[content.find(raw_bytes(state["layer3.weight"])) + 9] ^= 1
    file.write_bytes(content)
    assert [(f["kind"], f["path"]) for f in findings(daemon, file, 1)] == [
        ("checksum", "/layer3/weight")
    ]
    result = daemon.json(file, "salvage", "out.pt", status=None)
    assert [loss["path"] for loss in result["lost"]] == ["/layer3/weight"]
    del state["layer3.weight"]
    assert_same_weights(torch.load("out.pt"), state)
    assert "damaged checkpoint itself" in daemon.error(file, "salvage", file, "-f")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_truncated_file_gives_up_its_whole_tensors(daemon, suffix, seed):
    state, file = weights(), Path(f"a{suffix}")
    (torch.save if suffix == ".pt" else save_file)(state, file)
    content = file.read_bytes()
    content = content[: random.Random(seed).randrange(12_000, len(content) - 10)]
    file.write_bytes(content)
    whole = {key: tensor for key, tensor in state.items() if raw_bytes(tensor) in content}
    assert "truncated" in daemon.out(file, "check", status=1)
    result = daemon.json(file, "salvage", f"out{suffix}", status=None)
    assert_same_weights((torch.load if suffix == ".pt" else load_file)(f"out{suffix}"), whole)
    assert len(result["lost"]) == len(state) - len(whole)
    assert file.read_bytes() == content


def _folder(index_edit=None, **config):
    Path("model").mkdir()
    state = {f"layers.{n}.fc.weight": torch.ones(4, 4) for n in range(2)}
    save_file(state | {"embed_tokens.weight": torch.ones(9, 4)}, "model/a.safetensors")
    names = dict.fromkeys([*state, "embed_tokens.weight"], "a.safetensors")
    index = {"metadata": {"total_size": 272}, "weight_map": names}
    (index_edit or len)(index)
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    stated = {"num_hidden_layers": 2, "vocab_size": 9, "hidden_size": 4} | config
    Path("model/config.json").write_text(json.dumps(stated))
    return "model"


@pytest.mark.parametrize(
    ("edit", "config", "status", "told"),
    [
        (lambda index: index["weight_map"].pop("layers.1.fc.weight"), {}, 1, "layers.1.fc.weight"),
        (lambda index: index["weight_map"].update(ghost="a.safetensors"), {}, 1, "ghost"),
        (lambda index: index["metadata"].update(total_size=5), {}, 0, "total_size"),
        (None, {"num_hidden_layers": 3}, 1, "num_hidden_layers = 3"),
        (None, {"vocab_size": 12}, 1, "vocab_size = 12"),
    ],
)
def test_a_folder_against_its_index_and_config(daemon, edit, config, status, told):
    [finding] = findings(daemon, _folder(edit, **config), status)
    assert told in finding["message"]


def test_unsaved_edits_are_checked(opened):
    ckpt = opened(_folder())
    assert ckpt.check()["findings"] == []
    ckpt["/layers/0/fc/weight"] = torch.full((4, 4), math.nan)
    assert not ckpt.check()["ok"]


@pytest.mark.parametrize("name", BROKEN)
def test_each_broken_reference_file_has_its_cause_named(daemon, name):
    messages = " ".join(f["message"] for f in findings(daemon, corpus.path(name), 1))
    assert re.search(corpus.ENTRIES[name]["error"], messages, re.I), messages


def test_masks_may_be_infinite_and_parameters_named_like_them_may_not(daemon):
    names = "attn.bias", "causal_mask", "val_loss_min", "mask_token", "mask_head.bias"
    file = saved({name: torch.full((2, 2), -math.inf) for name in names}, "a.pt")
    assert {f["path"] for f in findings(daemon, file, 1)} == {"/mask_token", "/mask_head/bias"}


@pytest.mark.parametrize(
    ("kind", "edit", "told"),
    [
        ("T5ForConditionalGeneration", "rm encoder/block/2", "num_layers = 3"),
        ("BartModel", "rm decoder/layers/2", "decoder_layers = 3"),
        ("LlamaForCausalLM", "slice lm_head/weight :11", "11 rows"),
        ("MixtralForCausalLM", "rm **/layers/0/*/experts/1 --renumber", "there are 7"),
        ("LlamaForCausalLM", "rm lm_head", "there is none"),
        ("LlamaForCausalLM", "rm model/layers/1/self_attn", "4 missing"),
        ("LlamaForCausalLM", "slice **/down_proj/weight :,:5", "intermediate_size"),
    ],
)
def test_tensors_that_their_config_does_not_describe(daemon, kind, edit, told):
    import transformers

    model = getattr(transformers, kind)
    sizes = {"vocab_size": 20, "num_hidden_layers": 3, "hidden_size": 32}
    sizes |= {"intermediate_size": 24, "num_key_value_heads": 2} if "Causal" in kind else {}
    sizes |= {"decoder_layers": 3} if "Bart" in kind else {}
    model(model.config_class(**sizes, num_attention_heads=2)).save_pretrained("model")
    assert findings(daemon, "model", 0) == []
    assert told in daemon.out("model", "-c", f"{edit} --no-follow; check", status=None)


def _safetensors(header):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path("a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    return "a.safetensors"


PAIR = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("extra", "metadata"),
    [
        ({"__metadata__": {"epoch": 3, "a": "b"}}, {"epoch": "3", "a": "b"}),
        ({"__metadata__": {"loss": math.nan, "l": [None]}}, {"loss": "NaN", "l": "[null]"}),
        ({"__metadata__": "note"}, {"metadata": "note"}),
        ({"other": {"dtype": "F32"}}, None),
    ],
)
def test_a_header_that_the_library_refuses_is_salvaged_as_check_advises(daemon, extra, metadata):
    file = _safetensors({"w": PAIR} | extra)
    assert daemon.json(file, "check", status=1)["salvageable"]
    daemon.run(file, "salvage", "out.safetensors", status=None)
    assert_same_weights(load_file("out.safetensors"), {"w": torch.zeros(2)})
    assert safe_open("out.safetensors", "pt").metadata() == metadata


def _cut(file, size):
    Path(file).write_bytes(Path(file).read_bytes()[:size])
    return file


def _only_tensor_flipped():
    file = Path(saved({"w": torch.full((9,), 1.5), "epoch": 1}, "a.pt"))
    file.write_bytes(file.read_bytes().replace(raw_bytes(torch.full((9,), 1.5)), bytes(36)))
    return file


@pytest.mark.parametrize(
    "make",
    [
        lambda: _safetensors('{"w": {"dtype"'),
        lambda: _cut(_safetensors({"w": PAIR}), 30),
        lambda: _cut(_safetensors({"w": PAIR}), -1),
        lambda: _cut(saved(weights(), "a.pt"), 200),
        lambda: _cut(saved(weights(), "a.pt"), 3000),
        _only_tensor_flipped,
    ],
)
def test_salvage_is_not_advised_where_it_would_refuse(daemon, make):
    file = make()
    assert not daemon.json(file, "check", status=1)["salvageable"]
    daemon.error(file, "salvage", "out.pt")


@pytest.mark.filterwarnings("ignore:Sparse")
def test_check_validates_the_indices_of_sparse_tensors(opened):
    unchecked = {"check_invariants": False}
    dense = torch.arange(24.0).reshape(2, 4, 3)
    bad = {
        "coo": torch.sparse_coo_tensor([[0, 5]], [1.0, 2], (3,), **unchecked),
        "negative": torch.sparse_coo_tensor([[-1]], [7], (3,), **unchecked),
        "csr": torch.sparse_csr_tensor([0, 1, 2], [2, 1], [1.0, 2], (2, 2), **unchecked),
        "offsets": torch.sparse_csc_tensor([0, 2, 1], [0, 1], [1, 2], (2, 2), **unchecked),
    }
    good = {
        "hybrid": dense.to_sparse(2),
        "scalar": torch.tensor(3.0).to_sparse(),
        "empty": torch.zeros(3, 3).to_sparse_csr(),
        "blocks": (dense + 1).to_sparse_bsr((2, 3)),
        "vast": torch.sparse_coo_tensor([[5], [7]], [1.0], (1 << 30, 1 << 30), **unchecked),
    }
    findings = opened(saved(bad | good, "a.pt")).check()["findings"]
    assert sorted(finding["path"][1:] for finding in findings) == sorted(bad)
    assert all("indices are damaged" in finding["message"] for finding in findings)


def test_salvage_leaves_out_a_sparse_tensor_that_check_blames(daemon):
    bad = torch.sparse_csr_tensor([0, 1, 2], [2, 1], [math.nan, 2], (2, 2), check_invariants=False)
    file = saved({"bad": bad, "good": torch.ones(2)}, "a.pt")
    assert daemon.json(file, "check", status=1)["salvageable"]
    daemon.run(file, "salvage", "out.pt", status=None)
    assert list(torch.load("out.pt")) == ["good"]
