"""GGUF, judged by the gguf package."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import graftd
from graftd_daemon.formats.gguf import known_keys
from support.foreign import write_gguf

Kind = gguf.GGMLQuantizationType


def fields(path):
    found = gguf.GGUFReader(path).fields.items()
    return {key: (f.types, f.contents()) for key, f in found if not key.startswith("GGUF.")}


def blocks(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in tensors}


def values(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: gguf.dequantize(np.array(t.data), t.tensor_type) for t in tensors}


def test_an_unedited_save_is_the_same_bytes(opened):
    opened(write_gguf("m.gguf")).save("copy.gguf")
    assert Path("copy.gguf").read_bytes() == Path("m.gguf").read_bytes()


def test_renames_removals_and_metadata_edits_leave_blocks_untouched(daemon):
    old, metadata = blocks(write_gguf("m.gguf")), fields("m.gguf")
    daemon.run(
        "m.gguf",
        "-c",
        "mv blk/0 blk/1; rm output_norm; set __metadata__/general.name pruned; "
        "set __metadata__/llama.context_length 4096; set __metadata__/llama.rope.freq_base 5e5; "
        "rm __metadata__/flag; set __metadata__/sizes/1 9; set __metadata__/added 3; save",
    )
    del old["output_norm.weight"], metadata["flag"]
    assert blocks("m.gguf") == {key.replace("blk.0", "blk.1"): old[key] for key in old}
    edits = {"general.name": "pruned", "llama.context_length": 4096, "sizes": [1, 9, 3]}
    for key, value in (edits | {"llama.rope.freq_base": 5e5}).items():
        metadata[key] = metadata[key][0], value
    assert fields("m.gguf") == metadata | {"added": ([gguf.GGUFValueType.UINT32], 3)}


def test_a_new_alignment_moves_the_blocks(opened):
    old = blocks(write_gguf("m.gguf"))
    checkpoint = opened("m.gguf")
    checkpoint.set("/__metadata__/general.alignment", 256)
    checkpoint.save()
    assert blocks("m.gguf") == old
    assert all(t.data_offset % 256 == 0 for t in gguf.GGUFReader("m.gguf").tensors)


def test_a_value_that_its_type_cannot_hold_is_refused(daemon):
    before = Path(write_gguf("m.gguf")).read_bytes()
    script = "set __metadata__/llama.context_length -1; save"
    assert "uint32" in daemon.error("m.gguf", "-c", script)
    assert Path("m.gguf").read_bytes() == before


@pytest.mark.parametrize("destination", ["out.safetensors", "out.pt", "out.npz", "out/"])
def test_export_decodes_the_blocks(opened, destination):
    opened(write_gguf("m.gguf")).export("/", destination)
    load = {"out.pt": torch.load, "out.npz": np.load}.get(destination, load_file)
    found = load(destination.replace("/", "/model.safetensors"))
    assert sorted(found) == sorted(values("m.gguf"))
    for name, wanted in values("m.gguf").items():
        np.testing.assert_array_equal(found[name], wanted)


def test_export_converts_decoded_blocks_too(opened):
    opened(write_gguf("m.gguf")).export("/", "out.safetensors", dtype="bfloat16")
    for name, wanted in values("m.gguf").items():
        assert torch.equal(load_file("out.safetensors")[name], torch.tensor(wanted).bfloat16())


def test_quantized_values_can_be_viewed(opened):
    checkpoint = opened(write_gguf("m.gguf"))
    wanted = values("m.gguf")["blk.0.attn_q.weight"]
    np.testing.assert_array_equal(checkpoint["/blk/0/attn_q/weight"], wanted)
    np.testing.assert_array_equal(
        checkpoint["/blk/0/attn_q/weight[1:3, 30:35]"], wanted[1:3, 30:35]
    )
    assert f"{wanted[0, 0]:.4f}" in str(checkpoint.cat("/blk/0/attn_q/weight"))
    [found] = checkpoint.stats("/blk/0/attn_q/weight")["tensors"]
    assert (found["min"], found["max"]) == (wanted.min(), wanted.max())


def test_every_type_that_the_package_decodes(opened):
    writer, chance, wanted = gguf.GGUFWriter("all.gguf", "test"), np.random.default_rng(0), {}
    for kind in Kind:
        raw = chance.integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        if gguf.GGML_QUANT_SIZES[kind][0] > 1:
            writer.add_tensor(kind.name, raw, raw_dtype=kind)
            try:
                with np.errstate(all="ignore"):
                    wanted[kind.name] = gguf.dequantize(raw, kind)
            except NotImplementedError:
                continue
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    checkpoint = opened("all.gguf")
    assert len(wanted) > 15
    for name, array in wanted.items():
        np.testing.assert_array_equal(checkpoint[f"/{name}"], array)
    with pytest.raises(graftd.LossyError, match="Q8_K"):
        checkpoint.export("/", "out.safetensors")
    checkpoint.save("copy.gguf")
    assert blocks("copy.gguf") == blocks("all.gguf")


def test_blocks_grafted_from_another_file_stay_blocks(opened):
    checkpoint = opened(write_gguf("m.gguf"))
    checkpoint.cp(f"{write_gguf('other.gguf', seed=1)}::/blk/0", "/blk/1")
    checkpoint.save()
    assert blocks("m.gguf")["blk.1.attn_q.weight"] == blocks("other.gguf")["blk.0.attn_q.weight"]


def test_a_state_dict_becomes_gguf(opened):
    torch.save({"a.weight": (weight := torch.randn(3, 5)).T}, "m.pt")
    opened("m.pt").save("m.gguf")
    np.testing.assert_array_equal(values("m.gguf")["a.weight"], weight.T)


def test_diff_compares_decoded_values(daemon):
    daemon.run(write_gguf("m.gguf"), "diff", write_gguf("same.gguf"))
    decoded = {name: torch.tensor(array) for name, array in values("m.gguf").items()}
    decoded["blk.0.ffn_up.weight"][3, 40] += 0.5
    torch.save(decoded, "decoded.pt")
    report = daemon.out("m.gguf", "diff", "decoded.pt", status=1)
    assert report.count("differ") == 1
    assert "1 of 512 differ, max 0.5" in report


def test_the_block_count_and_its_lists_follow(daemon):
    writer = gguf.GGUFWriter("m.gguf", "llama")
    writer.add_block_count(3)
    writer.add_leading_dense_block_count(2)
    writer.add_head_count_kv([1, 2, 4])
    for number in range(3):
        writer.add_tensor(f"blk.{number}.attn_q.weight", np.ones((2, 2), "f4"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    old = fields("m.gguf")
    stale = daemon.out("--private", "m.gguf", "-c", "rm --no-follow blk/2; check", status=1)
    assert "llama.block_count = 3" in stale
    daemon.run("m.gguf", "-c", "rm --renumber blk/1; save; check --strict")
    wanted = {"llama.block_count": 2, "llama.attention.head_count_kv": [1, 4]}
    wanted["llama.leading_dense_block_count"] = 1
    assert fields("m.gguf") == old | {key: (old[key][0], value) for key, value in wanted.items()}


def test_known_keys_have_the_types_that_the_package_writes():
    written = re.findall(
        r"self\.add_(u?int\d+|float\d+|bool|string)\((Keys[\w.]+?)(?:\.format)?[(,]",
        inspect.getsource(gguf.GGUFWriter),
    )
    names = {"arch": "llama", "id": 0, "name": "tools", "dense": "dense_2"}
    wanted = {attrgetter(key)(gguf).format(**names): kind for kind, key in written}
    found = {key: known_keys.type_of(key, "llama") for key in wanted}
    known = {key: kind for key, kind in found.items() if kind}  # a later version may add keys
    assert known == {key: wanted[key] for key in known}
    assert len(known) >= min(len(wanted), 200)


def test_new_keys_get_the_type_that_llama_cpp_reads_or_say_theirs(daemon):
    types = gguf.GGUFValueType
    given = {
        "llama.rope.scaling.factor": ("4", [types.FLOAT32], 4.0),
        "llama.attention.sliding_window": ("4e3", [types.UINT32], 4000),
        "general.sampling.top_k": ("40", [types.INT32], 40),
        "tokenizer.ggml.add_eos_token": ("1", [types.BOOL], True),
        "general.version": ("2", [types.STRING], "2"),
        "clip.vision.image_std": ("[1,1]", [types.ARRAY, types.FLOAT32], [1.0, 1.0]),
        "my.rope.freq_base": ("7", [types.UINT32], 7),
    }
    script = "".join(f"set __metadata__/{key} {text}; " for key, (text, *_) in given.items())
    notes = daemon.run(write_gguf("m.gguf"), "-c", script + "save").stderr
    assert "stores my.rope.freq_base as uint32" in notes
    for key, (_, *wanted) in given.items():
        assert list(fields("m.gguf")[key]) == wanted
    script = "set __metadata__/llama.expert_count 1.5; save b.gguf"
    assert "uint32" in daemon.error("--private", "m.gguf", "-c", script)


def test_numbers_get_their_types_back_from_text_metadata(daemon):
    old = fields(write_gguf("m.gguf"))
    daemon.run("m.gguf", "export", "/", "m.safetensors")
    daemon.run("m.safetensors", "export", "/", "back.gguf")
    for key in ("llama.context_length", "llama.rope.freq_base"):
        assert fields("back.gguf")[key] == old[key]


def write_language_model(words, **counts):
    writer = gguf.GGUFWriter("m.gguf", "llama")
    writer.add_block_count(2)
    writer.add_vocab_size(words)
    writer.add_token_list([f"tök{number}" for number in range(words)])
    writer.add_token_scores([float(number) for number in range(words)])
    writer.add_token_types([1] * words)
    writer.add_eos_token_id(words - 1)
    for name, count in counts.items():
        writer.add_uint32(f"llama.{name}", count)
    shapes = {"token_embd": (words, 4), "output": (words, 4), "blk.0.attn_norm": (4,)}
    for name, shape in (shapes | {"blk.1.ffn_gate_inp": (2, 4), "blk.1.attn_q": (4, 4)}).items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, "f4"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("script", ["cast / float16; save h.gguf", "export / h.gguf --dtype f16"])
def test_a_cast_leaves_what_llama_cpp_reads_as_float32(daemon, script):
    write_language_model(8)
    daemon.run("m.gguf", "-c", script)
    wide = {name for name, (kind, *_) in blocks("h.gguf").items() if kind == Kind.F32}
    assert wide == {"blk.0.attn_norm.weight", "blk.1.ffn_gate_inp.weight"}


def test_what_llama_cpp_may_not_run_is_told(daemon):
    write_language_model(8, full_attention_interval=2)
    for script, note in (
        ("cast blk/0/attn_norm/weight float16; save h.gguf", "float32: blk.0.attn_norm.weight"),
        ("slice token_embd/weight[2:]", "the metadata is left as it is"),
        ("resize -f token_embd 6", "eos_token_id is no longer a token"),
        ("rm --renumber blk/0", "llama.full_attention_interval by a block's number"),
    ):
        assert note in daemon.run("--private", "m.gguf", "-c", f"{script}; revert").stderr


@pytest.mark.parametrize(("words", "rows"), [(4, 6), (1000, 1100), (1100, 1200), (1100, 5)])
def test_the_token_lists_follow_a_resize(daemon, words, rows):
    write_language_model(words)
    old = fields("m.gguf")
    daemon.run("m.gguf", "-c", f"resize -f token_embd {rows}; save")
    new, added = fields("m.gguf"), range(words, rows)
    assert new["llama.vocab_size"][1] == rows == len(values("m.gguf")["output.weight"])
    for name, items in (
        ("tokenizer.ggml.tokens", [f"[PAD{number}]" for number in added]),
        ("tokenizer.ggml.scores", [-1000] * len(added)),
        ("tokenizer.ggml.token_type", [gguf.TokenType.UNUSED] * len(added)),
    ):
        assert new[name] == (old[name][0], old[name][1][:rows] + items)


def test_the_head_follows_another_order_of_tokens(daemon):
    write_language_model(6)
    old = {name: np.array(each) for name, each in values("m.gguf").items()}
    said = daemon.run("m.gguf", "-c", "slice token_embd[[5,4,3,2,1,0]]; save").stderr
    assert "tokens have new numbers" in said
    assert np.array_equal(values("m.gguf")["output.weight"], old["output.weight"][::-1])
