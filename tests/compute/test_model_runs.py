"""`eval` and `compare` on models, judged by transformers on the files that a save gives."""

import contextlib
import json
import math
import os
import shutil
import signal
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pytest import approx

import graftd
from graftd import CancelledError, DeviceError, UsageError
from support import tiny_models as tiny
from support.daemons import bytes_read, is_running, open_files, wait_until
from support.tiny_models import IDS, TEXT
from support.wire import RpcError

DEVICES = [
    "cpu",
    "cpu:0",
    pytest.param(
        "cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
    ),
]


def close(value):
    return approx(value, rel=1e-4)


def edit_config(folder="m", name="config.json", **changes):
    file = Path(folder, name)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def saved_copy(checkpoint):
    checkpoint.export("/", "copy/")
    return tiny.load("copy")


def runner_of(daemon):
    """The daemon's child that runs models: the helper whose memory has no limit."""
    for file in Path(f"/proc/{daemon.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # a thread or a child may have ended
            for pid in file.read_text().split():
                if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"helper\x000\0"):
                    return int(pid)


def test_the_real_smollm2_before_and_after_an_unsaved_edit(opened):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    text = "The capital of France is Paris, and the capital of Italy is Rome."
    model, ids = (
        tiny.load(folder),
        transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids,
    )
    checkpoint = opened(folder, private=True)
    before = checkpoint.eval(text=text)
    assert (before["tokens"], before["copiedBytes"]) == (len(ids), 0)
    whole = tiny.perplexity(model, ids)
    assert before["perplexity"] == close(whole)
    checkpoint.rm("/model/layers/{20,21}", renumber=True)
    del model.model.layers[20:22]
    after = checkpoint.eval(text=text)
    cut = tiny.perplexity(model, ids)
    assert after["perplexity"] == close(cut)
    assert cut > 1.1 * whole


@pytest.mark.parametrize("device", DEVICES)
def test_edits_run_where_the_tensors_are_without_a_copy(opened, device):
    model = tiny.save_text_model(attention_dropout=0.5, tie_word_embeddings=True)
    checkpoint = opened("m")
    checkpoint.load(to=device)
    found = checkpoint.eval(text=TEXT)
    assert (found["perplexity"], found["tokens"]) == (close(tiny.perplexity(model)), len(IDS))
    checkpoint.rm("/model/layers/1", renumber=True)
    checkpoint["/model/norm/weight"] = torch.linspace(0.5, 2, 32)
    checkpoint.set("/__config__/hidden_act", "relu")
    edited = checkpoint.eval(text=TEXT, generate=5)
    assert (edited["device"], edited["copiedBytes"], edited["warnings"]) == (device, 0, [])
    expected = saved_copy(checkpoint)
    assert edited["perplexity"] == close(tiny.perplexity(expected))
    new = expected.generate(torch.tensor([IDS]), max_new_tokens=5, do_sample=False)[0, len(IDS) :]
    assert edited["generated"] == "".join(f" {tiny.WORDS[token]}" for token in new)
    for _ in range(3):
        checkpoint.undo()
    assert checkpoint.eval(text=TEXT)["perplexity"] == found["perplexity"]


def test_a_model_that_rescales_its_weights_leaves_the_resident_ones_alone(opened):
    tiny.save(
        "RwkvForCausalLM", vocab_size=64, hidden_size=32, num_hidden_layers=3, rescale_every=1
    )
    tiny.save_tokenizer("m")
    checkpoint, expected = opened("m"), tiny.perplexity(tiny.load("m"))
    path = "/rwkv/blocks/2/feed_forward/value/weight"
    stored = checkpoint[path].clone()
    for _ in range(2):
        assert checkpoint.eval(text=TEXT)["perplexity"] == close(expected)
    checkpoint.load(to="cpu:0")
    with pytest.raises(DeviceError, match="changes its weights as it runs"):
        checkpoint.eval(text=TEXT)
    assert stored.any() and torch.equal(checkpoint[path], stored)


def test_experts_that_the_loader_fuses(opened):
    model = tiny.save_text_model("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=3)
    found = opened("m").eval(text=TEXT)
    assert found["perplexity"] == close(tiny.perplexity(model))
    assert found["copiedBytes"] > 0 and not found["warnings"]


def test_the_config_decides_the_dtype_as_it_does_for_transformers(opened):
    tiny.save_text_model()
    edit_config(dtype="bfloat16")
    found = opened("m").eval(text=TEXT)
    assert found["perplexity"] == close(tiny.perplexity(tiny.load("m")))
    assert "loads it as bfloat16" in found["notices"][-1]


@pytest.mark.parametrize("start", [[], [1]], ids=["plain", "with a start token"])
def test_a_long_text_is_scored_in_windows(opened, start):
    model, ids = tiny.save_text_model(), (start + IDS * 6)[:70]
    windows = [ids[:32], (start or ids[31:32]) + ids[32:63], (start or ids[62:63]) + ids[63:]]
    loss = sum(math.log(tiny.perplexity(model, each)) * (len(each) - 1) for each in windows) / 69
    text, checkpoint = " ".join(tiny.WORDS[token] for token in ids), opened("m")
    found = checkpoint.eval(text=text, generate=2)
    assert (found["loss"], found["tokens"], found["windows"]) == (close(loss), 70, 3)
    assert "3 separate windows of up to 32 tokens" in str(found["notices"])
    assert "continues the text's last 30 tokens" in str(found["notices"])
    assert checkpoint.eval(text=text, window=10)["windows"] == 8


def test_a_file_as_people_save_it(opened):
    model, checkpoint = tiny.save_text_model(), opened("m")
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        Path("t.txt").write_text(TEXT.replace(" ", "\n", 2), encoding, newline="\r\n")
        assert checkpoint.eval(file="t.txt")["perplexity"] == close(tiny.perplexity(model))
    Path("t.txt").write_text(TEXT, "cp1252")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        checkpoint.eval(file="t.txt")
    os.mkfifo("pipe")
    with pytest.raises(UsageError, match="not a regular file"):
        checkpoint.eval(file="pipe")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("rm model/layers/2/mlp/up_proj", "at random.*lacks model.layers.2.mlp.up_proj.weight"),
        ("rm lm_head --no-follow", "at random.*lacks lm_head.weight"),
        ("set __config__/intermediate_size 40", r"at random.*is \[32, 48\] and should be"),
        ("set __config__/vocab_size 100000000", "describes 6,400,0"),
        ("set __config__/model_type novel", "does not know `novel`"),
        ("cast model/layers/0/mlp/up_proj float8_e4m3fn", "is float8_e4m3fn"),
        ("resize model/embed_tokens/weight 50 -f", "has token 60, 'w60', .* only 50 tokens"),
    ],
)
def test_a_model_that_would_give_a_wrong_figure_is_refused(daemon, opened, script, message):
    tiny.save_text_model()
    checkpoint = opened("m")
    daemon.run("m", "-c", script)
    for run in (checkpoint.eval, checkpoint.compare):
        with pytest.raises(UsageError, match=message):
            run(text=TEXT)


def test_weights_that_are_ignored_or_nan(opened):
    tiny.save_text_model()
    checkpoint = opened("m")
    checkpoint.set("/__config__/num_hidden_layers", 3)
    (warning,) = checkpoint.eval(text=TEXT)["warnings"]
    assert "without 9 tensors" in warning and "model.layers.3." in warning
    checkpoint["/model/norm/weight"] = torch.full([32], math.nan)
    for run in (checkpoint.eval, checkpoint.compare):
        with pytest.raises(UsageError, match="model gives NaN"):
            run(text=TEXT)


def test_wrong_requests(opened):
    tiny.save_text_model()
    checkpoint = opened("m")
    for options, message in [
        ({}, "needs --text"),
        ({"text": ""}, "0 tokens"),
        ({"text": "w5"}, "1 token, and a prediction needs two"),
        ({"text": TEXT, "file": "t.txt"}, "not both"),
        ({"text": TEXT, "window": 33}, "context of 32"),
        ({"text": TEXT, "generate": 40}, "no room"),
    ]:
        with pytest.raises(UsageError, match=message):
            checkpoint.eval(**options)
    with pytest.raises(UsageError, match="--text, --file or --input"):
        checkpoint.compare()
    with pytest.raises(UsageError, match="does not take --pixels for a model"):
        checkpoint.compare(text=TEXT, pixels="caffe")


def test_what_is_not_a_runnable_model(opened):
    import peft

    model = tiny.save_text_model()
    torch.save(model.state_dict(), "bare.pt")
    peft.get_peft_model(model, peft.LoraConfig(r=2)).save_pretrained("adapter")
    edit_config(quantization_config={"quant_method": "gptq", "bits": 4})
    for file, message in [
        ("bare.pt", "config.json"),
        ("adapter", "merge-lora"),
        ("m", "quantized"),
    ]:
        with pytest.raises(UsageError, match=message):
            opened(file).eval(text=TEXT)


def test_a_weights_file_beside_its_config(opened):
    model = tiny.save_text_model()
    checkpoint = opened("m/model.safetensors")
    assert checkpoint.eval(text=TEXT)["perplexity"] == close(tiny.perplexity(model))
    checkpoint.rm("/model/layers/3")
    with pytest.raises(UsageError, match="at random"):
        checkpoint.eval(text=TEXT)


def test_the_tokenizer_is_required_and_follows_its_edited_settings(opened):
    model = tiny.save_text_model()
    checkpoint = opened("m")
    checkpoint.set("/__tokenizer_config__/eos_token", "af")  # now a token of its own, in "café"
    with pytest.raises(UsageError, match="has token 64, 'af'"):
        checkpoint.eval(text=TEXT)
    shutil.copytree("m", "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    Path("bare/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(UsageError, match="has no tokenizer"):
        opened("bare").eval(text=TEXT)
    found = opened("bare").eval(text=TEXT, tokenizer="m")
    assert found["perplexity"] == close(tiny.perplexity(model))


def test_the_code_in_a_folder_is_not_run(opened):
    model = tiny.save_text_model()
    Path("m/own.py").write_text(f"open({os.path.abspath('ran')!r}, 'w')")
    edit_config(auto_map={"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"})
    edit_config(name="tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    found = opened("m").eval(text=TEXT)
    assert found["perplexity"] == close(tiny.perplexity(model))
    assert "not its own code" in found["warnings"][0] and not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "reason"),
    [("BertForMaskedLM", "does not predict the next"), ("BertLMHeadModel", "sees later tokens")],
)
def test_models_without_a_perplexity_are_compared_by_their_outputs(opened, name, reason):
    model = tiny.save_text_model(name)
    checkpoint = opened("m")
    with pytest.raises(UsageError, match=reason):
        checkpoint.eval(text=TEXT)
    checkpoint.rm("/bert/encoder/layer/3")
    before = model(torch.tensor([IDS])).logits
    del model.bert.encoder.layer[3]
    gap = (model(torch.tensor([IDS])).logits - before).abs().max().item()
    found = checkpoint.compare(text=TEXT)
    assert (found["kl"], found["outputs"][0]["maxDifference"]) == (None, close(gap))


def test_an_encoder_decoder(opened):
    sizes = {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 16,
        "num_layers": 2,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    model = tiny.save("T5ForConditionalGeneration", vocab_size=64, **sizes)
    tiny.save_tokenizer("m")
    checkpoint, ids = opened("m"), torch.tensor([IDS])
    with pytest.raises(UsageError, match="is an encoder-decoder"):
        checkpoint.eval(text=TEXT)
    checkpoint["/decoder/final_layer_norm/weight"] = torch.full([16], 2.0)
    outputs = {each["name"]: each for each in checkpoint.compare(text=TEXT)["outputs"]}
    assert outputs["logits"]["maxDifference"] == close(
        model(ids, labels=ids).logits.abs().max().item()
    )
    assert outputs["encoder_last_hidden_state"]["identical"]


def test_compare_gives_divergence_agreement_and_perplexities(daemon, opened):
    model = tiny.save_text_model()
    checkpoint = opened("m")
    same = checkpoint.compare(text=TEXT)
    assert (same["kl"], same["agreement"], same["equal"]) == (0, 1, True)
    checkpoint.rm("/model/layers/3")
    edited = saved_copy(checkpoint)
    p, q = tiny.log_probabilities(model), tiny.log_probabilities(edited)
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
    agreement = (p.argmax(-1) == q.argmax(-1)).double().mean().item()
    before, after = tiny.perplexity(model), tiny.perplexity(edited)
    for found in (checkpoint.compare(text=TEXT), opened("copy").compare("m", text=TEXT)):
        assert (found["kl"], found["agreement"]) == (close(kl), close(agreement))
        assert found["perplexity"] == {"before": close(before), "after": close(after)}
        assert not found["equal"]
    assert f"{before:.2f} saved, {after:.2f} edited" in daemon.out("m", "compare", "--text", TEXT)
    assert daemon.out("m", "eval", "--text", TEXT).startswith(f"perplexity {after:.2f}  loss")


def test_compare_across_vocabularies_and_tokenizers(opened):
    model = tiny.save_text_model()
    checkpoint = opened("m")
    checkpoint.resize("/model/embed_tokens/weight", 70)
    p, q = tiny.log_probabilities(model), tiny.log_probabilities(saved_copy(checkpoint))
    grown = (p.exp() * (p - q[:, :64])).sum(-1).mean().item()
    assert checkpoint.compare(text=TEXT)["kl"] == close(grown)
    checkpoint.resize("/model/embed_tokens/weight", 62, force=True)
    assert "shrank from 64 to 62" in checkpoint.compare(text=TEXT)["warnings"][0]
    tiny.save_text_model(folder="other")
    tiny.save_tokenizer("other", [*tiny.WORDS[:-2], "w63", "w62"])  # which the text does not have
    with pytest.raises(UsageError, match="different tokenizers"):
        checkpoint.compare("other", text=TEXT)


def test_compare_on_an_image_and_on_arrays(daemon, opened):
    labels = dict(enumerate(["cat", "dog", "owl"]))
    sizes = dict(tiny.SIZES, image_size=16, patch_size=8, initializer_range=0.2)
    model = tiny.save("ViTForImageClassification", id2label=labels, **sizes)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("m")
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
    picture.save("p.png")
    processor = transformers.AutoImageProcessor.from_pretrained("m")
    pixels = processor(images=picture, return_tensors="pt").pixel_values
    np.save("p.npy", pixels[0].numpy())
    np.savez("p.npz", pixel_values=pixels.numpy())
    np.savez("typo.npz", pixel_values=pixels.numpy(), atention_mask=np.ones(3))
    logits = model(pixels).logits[0].detach()
    checkpoint = opened("m")
    checkpoint["/classifier/bias"] = torch.tensor([0.0, 0.0, 50.0])
    for file in ("p.png", "p.npy", "p.npz"):
        (output,) = checkpoint.compare(input=[file])["outputs"]
        assert (output["maxDifference"], output["edited"]["top"][0]["label"]) == (close(50), "owl")
        assert [(each["label"], each["score"]) for each in output["other"]["top"]] == [
            (labels[index], close(logits[index].item()))
            for index in logits.argsort(descending=True).tolist()
        ]
    assert "2 owl" in daemon.out("m", "compare", "--input", "p.png")
    for file, message in [
        ("typo.npz", "no input .atention_mask"),
        ("m/config.json", "not an image"),
    ]:
        with pytest.raises(UsageError, match=message):
            checkpoint.compare(input=[file])


def test_compare_on_a_recording(opened):
    sizes = dict(tiny.SIZES, conv_dim=[8, 8], conv_kernel=[10, 3], conv_stride=[5, 2])
    model = tiny.save("Wav2Vec2ForSequenceClassification", initializer_range=0.2, **sizes)
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    extractor.save_pretrained("m")

    def tone(rate):
        return np.sin(np.arange(rate // 10) * 2 * np.pi * 440 / rate) / 2

    logits = model(**extractor(tone(16000), sampling_rate=16000, return_tensors="pt")).logits
    for rate, channels, tolerance in [(16000, 1, 1e-3), (44100, 2, 2e-2)]:
        with wave.open("a.wav", "wb") as file:
            file.setparams((channels, 2, rate, 0, "NONE", ""))
            file.writeframes((tone(rate) * 32768).round().astype("<i2").repeat(channels).tobytes())
        found = opened("m").compare(input=["a.wav"])
        assert found["equal"] and found["inputs"][0]["shape"] == [1, 1600]
        best = found["outputs"][0]["edited"]["top"][0]["score"]
        assert best == approx(logits.max().item(), abs=tolerance)
    assert "resampled from 44100 to 16000 Hz" in str(found["notices"])


def test_a_model_over_the_budget_is_refused_unread(new_daemon):
    tiny.save_text_model(vocab_size=20_000)
    daemon = new_daemon(GRAFTD_MEMORY_BUDGET="1MB")
    with graftd.open("m") as checkpoint:
        for _ in range(2):  # the first imports modules
            start = bytes_read(daemon.pid)
            with pytest.raises(DeviceError, match=r"too large to run.*GRAFTD_MEMORY_BUDGET"):
                checkpoint.eval(text=TEXT)
        assert bytes_read(daemon.pid) - start < 100_000 and not runner_of(daemon)


def test_runs_keep_only_what_is_still_wanted(daemon, opened):
    tiny.save_text_model()
    tiny.save_text_model(folder="other", seed=1)
    checkpoint = opened("m")

    def held():
        return sum("memfd:" in name for name in open_files(daemon.pid))

    counts = []
    for scale in range(1, 5):
        checkpoint["/model/norm/weight"] = torch.full([32], float(scale))
        checkpoint.compare("other", text=TEXT)
        counts.append(held())
    assert counts[-1] <= counts[0]
    assert "memfd:graftd" not in Path(f"/proc/{runner_of(daemon)}/maps").read_text()


def test_cancelling_or_a_crash_loses_nothing(daemon, opened):
    tiny.save_text_model()
    checkpoint = opened("m")
    checkpoint.rm("/model/layers/3")
    expected = checkpoint.eval(text=TEXT)["perplexity"]
    client = daemon.connect()
    client.open(os.path.abspath("m"))
    for ending in ("cancel", "crash"):
        asked = client.start("eval", text=f"{TEXT} " * 20_000, window=2)
        runner = wait_until(lambda: runner_of(daemon))
        if ending == "cancel":
            maps = Path(f"/proc/{runner}/maps")
            wait_until(lambda maps=maps: "memfd:graftd" in maps.read_text())
            client.send({"method": "$/cancelRequest", "params": {"id": asked}})
        else:
            os.kill(runner, signal.SIGKILL)
        with pytest.raises(RpcError) as refusal:
            client.result(asked)
        assert (refusal.value.code == CancelledError.code) == (ending == "cancel")
        assert not is_running(runner)
    assert "the session is intact" in str(refusal.value)
    client.close()
    assert checkpoint.eval(text=TEXT)["perplexity"] == expected


def test_the_manual_loads_a_tied_model(opened):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    (example,) = [part for part in manual.split("```") if "tie_weights()" in part]
    stored = tiny.save_text_model(tie_word_embeddings=True)
    model = tiny.save_text_model(folder="other", seed=1, tie_word_embeddings=True)
    exec(example.removeprefix("python"), {"ckpt": opened("m"), "model": model})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tiny.perplexity(model) == close(tiny.perplexity(stored))
