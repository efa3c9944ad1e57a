"""Tensor edits give the bits that torch gives, alone and piled on each other."""

import math
import random
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import graftd
from support.comparing import assert_same_weights
from support.daemons import bytes_read
from support.samples import saved, sparse_safetensors

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def _random_edit(chance, ckpt, tensor):
    """Make one edit of /w, and return what torch makes of it."""
    axis = chance.randrange(tensor.dim())
    size = tensor.shape[axis]
    match chance.choice(["cast", "slice", "transpose", "reshape", "concat", "split", "resize"]):
        case "cast":
            dtype = chance.choice(FLOATS)
            ckpt.cast("/w", str(dtype)[6:])
            return tensor.to(dtype)
        case "slice":
            start, step = chance.randrange((size + 1) // 2), chance.choice([1, 1, 2, 3])
            ckpt.slice("/w", ":," * axis + f"{start}::{step}")
            return tensor[(slice(None),) * axis + (slice(start, None, step),)]
        case "transpose" if tensor.dim() > 2:
            order = chance.sample(range(tensor.dim()), tensor.dim())
            ckpt.transpose("/w", *order)
            return tensor.permute(order)
        case "reshape":
            shape = chance.choice([(-1,), (size, -1), (-1, 1, size)])
            ckpt.reshape("/w", *shape)
            return tensor.reshape(shape)
        case "concat" if tensor.numel() < 500_000:
            ckpt.cp("/w", "/v")
            ckpt.concat(["/w", "/v"], "/both", dim=axis)
            ckpt.mv("/both", "/w")
            return torch.cat([tensor, tensor], axis)
        case "split" if size > 2:
            ckpt.split("/w", "/a", "/b", sizes=[1, size - 1], dim=axis)
            ckpt.rm("/a")
            ckpt.mv("/b", "/w")
            return tensor.narrow(axis, 1, size - 1)
    ckpt.resize("/w", len(tensor) + 2, init="zeros")
    return torch.cat([tensor, tensor.new_zeros(2, *tensor.shape[1:])])


@pytest.mark.parametrize("seed", range(24))
def test_random_chains_of_edits(opened, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    tensor = torch.randn(chance.choice([(6, 5, 4), (3, 7, 2, 5), (60, 70, 90)]))
    ckpt = opened(saved({"w": tensor}, "a.pt"))
    for _ in range(7):
        tensor = _random_edit(chance, ckpt, tensor)
    assert_same_weights(ckpt.state_dict(), {"w": tensor})
    name, load = chance.choice([("b.pt", torch.load), ("b.safetensors", load_file)])
    ckpt.save(name)
    assert_same_weights(load(name), {"w": tensor})


def test_edits_of_a_huge_tensor_read_none_of_it(opened):
    ckpt = opened(sparse_safetensors("a.safetensors", 1 << 40))
    ckpt.reshape("/w", 1 << 20, -1)
    ckpt.transpose("/w")
    ckpt.cast("/w", "float32")
    ckpt.resize("/w", (1 << 20) + 8, init="zeros")
    ckpt.split("/w", "/a", "/b", dim=1)
    ckpt.slice("/b", "-3:,:2")
    assert torch.equal(ckpt["/b"], torch.zeros(3, 2))


def test_fused_projections_split_and_join_in_either_layout(opened):
    fused = torch.randn(24, 5)
    ckpt = opened(saved({f"h.{n}.qkv.weight": fused + n for n in range(2)}, "a.pt"))
    ckpt.split("/h/*/qkv", "/h/*/{q,k,v}", groups=4)
    assert torch.equal(ckpt["/h/1/k/weight"], (fused + 1).view(4, 3, 2, 5)[:, 1].reshape(8, 5))
    ckpt.concat("/h/*/{q,k,v}", "/h/*/qkv")
    contiguous = fused.view(4, 3, 2, 5).transpose(0, 1).reshape(24, 5)
    assert torch.equal(ckpt["/h/0/qkv/weight"], contiguous)
    ckpt.split("/h/0/qkv/weight", "/q", "/kv", sizes=[16, 8])
    assert torch.equal(ckpt["/kv"], contiguous[16:])


def test_cast_leaves_integers_and_reports_overflow(opened):
    state = {"w": torch.tensor([1.0, 1e6, math.inf]), "n": torch.tensor(70_000)}
    ckpt = opened(saved(state, "a.pt"))
    assert "overflow" in " ".join(ckpt.cast("/", "float16")["notices"])
    ckpt.save()
    assert_same_weights(torch.load("a.pt"), state | {"w": state["w"].half()})


def test_an_edit_of_a_tied_tensor_keeps_the_tie_and_says_so(opened):
    table = torch.randn(6, 4)
    ckpt = opened(saved({"embed": table, "head": table, "other": torch.zeros(4, 6)}, "a.pt"))
    assert "/head" in " ".join(ckpt.transpose("/embed")["notices"])
    ckpt.tie("/embed", "/other")
    ckpt.untie("/head")
    ckpt.save()
    result = torch.load("a.pt")
    assert_same_weights(result, dict.fromkeys(result, table.t()))
    assert result["embed"].data_ptr() == result["other"].data_ptr() != result["head"].data_ptr()


def test_resize_keeps_old_rows_and_needs_force_to_shrink(opened):
    state = torch.nn.Linear(4, 6).state_dict()
    ckpt = opened(saved({f"fc.{key}": value for key, value in state.items()}, "a.pt"))
    with pytest.raises(graftd.Error, match="-f"):
        ckpt.resize("/fc", 3)
    ckpt.resize("/fc", 9)
    for key, old in state.items():
        assert torch.equal(ckpt[f"/fc/{key}"][:6], old)
        torch.testing.assert_close(ckpt[f"/fc/{key}"][8], old.mean(0))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("reshape a 7", "/a"),
        ("concat a b c", "/b"),
        ("split a x y --sizes 1,5", "/a"),
        ("split a b c", "/b"),
        ("tie a b", "/b"),
        ("transpose a 0 5", "/a"),
        ("slice a 9", "9"),
        ("cast 'z*' float16", "z*"),
        ("cast a float17", "float17"),
        ("rename a b", "/b"),
        ("rename zzz b", "zzz"),
        ("rename '(' b", "("),
    ],
)
def test_a_bad_edit_changes_nothing_and_names_the_path(daemon, line, named):
    file = saved({"a": torch.ones(2, 3), "b": torch.ones(4, 5)}, "a.pt")
    assert named in daemon.error(file, "-c", line)
    assert daemon.json(file, "status")["unsaved"] == 0


@pytest.mark.parametrize(
    ("values", "source", "dtype", "overflows"),
    [
        ([0, 2**40], torch.int64, "int32", True),
        ([0, -1], torch.int8, "uint64", True),
        ([-(2**31), 2**31 - 1], torch.int64, "int32", False),
        ([0, 70_000], torch.int32, "float16", True),
        ([-128.9, 127.9], torch.float32, "int8", False),
        ([0, 128], torch.float32, "int8", True),
        ([0, float("nan")], torch.half, "int64", True),
        ([0, float("inf")], torch.float32, "float8_e4m3fn", True),
        ([float("nan"), float("-inf")], torch.float32, "float16", False),
    ],
)
def test_overflow_is_reported_as_values_are_written(opened, values, source, dtype, overflows):
    """At any size, as a large cast is not looked at before then."""
    ckpt = opened(saved({"w": torch.tensor(values, dtype=source)}, "a.pt"))
    ckpt.cast("/w", dtype)
    assert ("overflow" in " ".join(ckpt.save()["notices"])) == overflows


def test_a_chain_of_transposes_reads_its_source_only_a_few_times(new_daemon):
    daemon, kernel = new_daemon(), torch.randn(128, 128, 3, 3)
    daemon.run(saved({"w": kernel}, "a.pt"), "stats")
    there, back, before = "transpose w 2 3 1 0", "transpose w 3 2 0 1", bytes_read(daemon.pid)
    daemon.run("a.pt", "-c", f"{there}; {back}; {there}; reshape w 3 3 128 128; {back}; save")
    assert bytes_read(daemon.pid) - before < 20 * kernel.nbytes
    assert torch.equal(torch.load("a.pt")["w"], kernel)


def test_threads_write_a_torch_file_that_zipfile_and_torch_accept(opened):
    lengths = [9_000_001, 0, 3, 9_000_000, 1, 9_000_003, 5]  # several threads' shares
    state = {f"w{number}": torch.randn(length).half() for number, length in enumerate(lengths)}
    ckpt = opened(saved(state | {"steps": torch.arange(3)}, "a.pt"))
    ckpt.cast("/", "float32")
    ckpt.save("b.pt")
    assert zipfile.ZipFile("b.pt").testzip() is None
    expected = {key: tensor.float() for key, tensor in state.items()} | {"steps": torch.arange(3)}
    torch.testing.assert_close(torch.load("b.pt", mmap=True), expected, rtol=0, atol=0)
