"""A model folder's config follows an edit, or says that it does not. transformers is the judge."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from support.samples import saved

SMALL = {"vocab_size": 20, "num_hidden_layers": 3, "hidden_size": 8, "num_attention_heads": 2}
T5 = {"vocab_size": 20, "num_layers": 3, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2}
BART = {"vocab_size": 20, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
SPEECH = SMALL | {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
NARROW = SMALL | {"intermediate_size": 8, "num_key_value_heads": 2}
SEEING = {"text_config": NARROW, "vision_config": NARROW}
TOKENS = torch.tensor([[3, 4, 5]])


def written(kind, settings):
    model = getattr(transformers, kind)
    torch.manual_seed(0)
    built = model(model.config_class(**settings)).eval()
    built.save_pretrained("model")
    return built


def reloaded(model):
    loaded, report = type(model).from_pretrained("model", output_loading_info=True)
    assert not any(report.values())
    return loaded


def logits(model):
    both = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **both).logits


@pytest.mark.parametrize(
    ("kind", "settings", "script", "wanted"),
    [
        ("T5Model", T5, "rm --renumber decoder/block/1", {"num_layers": 3}),
        ("T5Model", T5, "rm --renumber encoder/block/1", {"num_decoder_layers": 3}),
        ("BertForSequenceClassification", SMALL, "resize classifier 5", {"num_labels": 5}),
        ("MambaForCausalLM", SMALL, "resize backbone/embeddings 25", {"vocab_size": 25}),
        (
            "OPTModel",
            SMALL,
            "resize decoder/embed_positions 3002",
            {"max_position_embeddings": 3000},
        ),
        ("CLIPTextModel", SMALL, "resize **/token_embedding 24", {"vocab_size": 24}),
        ("BertModel", SMALL, "resize **/token_type_embeddings 3", {"type_vocab_size": 3}),
        ("Wav2Vec2ForCTC", SPEECH, "resize lm_head 24", {"vocab_size": 24}),
        (
            "ResNetForImageClassification",
            {"hidden_sizes": [8], "depths": [1], "num_labels": 3},
            "resize classifier/1 7",
            {"num_labels": 7},
        ),
    ],
)
def test_other_architectures_load_after_an_edit(daemon, kind, settings, script, wanted):
    model, config = written(kind, settings), Path("model/config.json")
    older = {k: v for k, v in json.loads(config.read_text()).items() if k != "num_decoder_layers"}
    config.write_text(json.dumps(older))
    saved({}, "model/optimizer.pt")
    assert "optimizer.pt is as it was" in daemon.run("model", "-c", f"{script}; save").stderr
    loaded = reloaded(model)
    assert {name: getattr(loaded.config, name) for name in wanted} == wanted
    assert daemon.json("model", "check")["findings"] == []


def test_a_size_that_the_config_cannot_follow_is_told(daemon):
    written("BertModel", SMALL | {"intermediate_size": 12})
    notes = daemon.run("model", "resize", "encoder/layer/0/intermediate/dense", "16").stderr
    assert "the config is left as it is" in notes and "intermediate_size = 12" in notes


def test_swapped_layers_take_their_kinds_along(daemon):
    kinds = ["sliding_attention", "full_attention", "full_attention"]
    window = {"use_sliding_window": True, "sliding_window": 4, "num_key_value_heads": 2}
    model = written("Qwen2Model", SMALL | window | {"layer_types": kinds, "intermediate_size": 8})
    daemon.run("model", "-c", "cd layers; mv 0 t; mv 2 0; mv t 2; save")
    assert reloaded(model).config.layer_types == kinds[::-1]


@pytest.mark.parametrize(
    ("kind", "settings", "head"),
    [
        ("GPT2LMHeadModel", SMALL, "lm_head"),
        ("BioGptForCausalLM", SMALL, "output_projection"),
        ("TrOCRForCausalLM", BART, "output_projection"),
        ("Gemma3ForConditionalGeneration", SEEING, "language_model/lm_head"),
    ],
)
def test_an_untied_head_gives_the_same_outputs(daemon, kind, settings, head):
    model = written(kind, settings)
    assert f"is called {head.split('/')[-1]}," in daemon.error("model", "untie", "embed_out")
    daemon.run("model", "-c", f"untie {head}; save")
    loaded = reloaded(model)
    assert loaded.get_output_embeddings().weight is not loaded.get_input_embeddings().weight
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("kind", "settings", "table", "head"),
    [
        ("T5ForConditionalGeneration", T5, "shared", "lm_head"),
        ("BartForConditionalGeneration", BART, "model/shared", "lm_head"),
        ("BertLMHeadModel", SMALL, "bert/embeddings/word_embeddings", "cls/predictions/decoder"),
        ("RobertaForMaskedLM", SMALL, "roberta/embeddings/word_embeddings", "lm_head/decoder"),
    ],
)
def test_a_tie_that_reaches_beyond_the_head_stays(daemon, kind, settings, table, head):
    model = written(kind, settings)
    assert "untie it in transformers" in daemon.error("model", "untie", f"{head}/weight")
    done = daemon.run("model", "-c", f"cp {table}/weight {head}/weight; save")
    assert "tie_word_embeddings is left as it is" in done.stderr
    assert torch.equal(logits(reloaded(model)), logits(model))
