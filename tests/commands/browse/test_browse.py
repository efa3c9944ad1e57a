import random

import numpy as np
import pytest
import torch

import graftd
from support.samples import saved


@pytest.fixture
def layers(opened):
    state = {
        f"model.layers.{n}.{name}": torch.zeros(4, dtype=dtype)
        for n in range(12)
        for name, dtype in (("attn.weight", torch.float16), ("norm.bias", torch.float32))
    }
    state["model.embed.weight"] = state["head.weight"] = torch.zeros(100, 4)
    return opened(saved(state, "a.pt"))


def paths(result):
    return [entry["path"] for entry in result["entries"]]


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("model/layers/*", 12),
        ("model/layers/?", 10),
        ("model/layers/{8..11}", 4),
        ("model.layers.{0,2}.attn.weight", 2),
        ("model.layers.*.norm.bias", 12),
        ("**/weight", 14),
        ("**.bias", 12),
        ("model/layers/0/**", 4),
        ("{head,model/embed}/w*", 2),
        ("*/*/{weight,absent}", 1),
    ],
)
def test_patterns(layers, pattern, count):
    assert layers.ls(pattern)["total"] == count


@pytest.mark.parametrize("pattern", ["nothing*", "model/layers/{11..12}", "model/layers/\\*"])
def test_no_match_is_an_error(layers, pattern):
    with pytest.raises(graftd.NotFoundError):
        layers.ls(pattern)


def test_listings_are_in_natural_order_and_can_be_paged(layers):
    page = layers.ls("model/layers", offset=8, limit=3)
    assert ([entry["name"] for entry in page["entries"]], page["total"]) == (["8", "9", "10"], 12)


def test_tree_folds_repeated_layers(layers, daemon):
    text = daemon.out("a.pt", "tree", "model/layers")
    assert "{0..11}/ \u00d712" in text
    assert text.count("attn/") == 1
    assert "attn" not in daemon.out("a.pt", "tree", "-L1", "model/layers")


def test_find(layers):
    assert layers.find(name="*norm*")["total"] == 12
    assert paths(layers.find(name="layers.3.*.weight")) == ["/model/layers/3/attn/weight"]
    assert layers.find("model", dtype="half")["total"] == 12
    assert paths(layers.find(min_size="1KB")) == ["/head/weight", "/model/embed/weight"]


def test_counts(layers):
    assert layers.parameters()["parameters"] == 896
    assert layers.parameters(unique=True)["parameters"] == 496
    assert layers.parameters(exclude=r"norm\.bias|^head")["parameters"] == 448
    assert layers.du()["total"]["bytes"] == 1600 + 12 * 24
    assert layers.info()["ties"] == [["/model/embed/weight", "/head/weight"]]


ODD_CHARACTERS = "ab01 ./\\*?[]{},;:'\"#-~\n\t\x1b\u202e\ud800é重"


def test_every_node_has_a_printed_path_that_leads_back_to_it(opened, daemon):
    rng = random.Random(1)
    texts = ["".join(rng.choices(ODD_CHARACTERS, k=rng.randrange(5))) for _ in range(300)]
    keys = dict.fromkeys([*texts, ".", "..", "**", "a::b", "0", 0, 1.5, None, ("t", 1), b"x", True])
    checkpoint = opened(saved({key: number for number, key in enumerate(keys)}, "a.pt"))
    found = paths(checkpoint.find(kind="value"))
    assert all(path.isprintable() for path in found)
    assert sorted(checkpoint[path] for path in found) == list(range(len(keys)))
    printed = daemon.out("a.pt", stdin="".join(f"cat {path}\n" for path in found))
    assert sorted(map(int, printed.split())) == list(range(len(keys)))
    checkpoint.save()
    assert list(torch.load("a.pt", weights_only=False)) == list(keys)


def test_control_characters_never_reach_the_terminal(daemon):
    saved({"\x1b[2J": {"\x1b]0;x\x07": "\x1b[31m"}, "t": torch.ones(1)}, "a.pt")
    done = daemon.run("a.pt", "-c", "ls -l; tree; find; cat; cat */*; rm *2J; status; log")
    assert "\\x1b" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def _printable_tensors():
    torch.manual_seed(0)
    shapes = [(), (0,), (2, 0), (5,), (30,), (3, 4), (2, 3, 4), (2000,), (40, 40), (8, 9, 2, 10)]
    for shape in shapes:
        for scale in (1, 1e-6, 1e5):
            yield torch.randn(shape) * scale
        yield torch.randn(shape).mul(9).round()
        for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.complex64):
            yield torch.randn(shape, dtype=dtype)
        for dtype in (torch.int64, torch.int8, torch.bool, torch.float8_e4m3fn):
            yield torch.randint(-99, 99, shape).to(dtype)
    yield torch.tensor([float("nan"), float("inf"), -0.0, 1])
    yield torch.randn(50, 60).t()[::2, 3:]
    yield torch.nn.Parameter(torch.randn(2, 3))
    yield torch.randn(3, dtype=torch.complex64).conj()
    yield np.arange(5000.0).reshape(50, 100)
    yield np.asfortranarray(np.arange(6).reshape(2, 3))


def test_cat_prints_what_print_does(opened):
    tensors = list(_printable_tensors())
    checkpoint = opened(saved(tensors, "a.pt"))
    assert [node["text"] for node in checkpoint.cat("*")["nodes"]] == list(map(str, tensors))


def test_part_of_a_tensor(opened, daemon):
    tensor = torch.arange(120).reshape(4, 5, 6)
    checkpoint = opened(saved({"w": tensor}, "a.pt"))
    for index in ("2:4, 0", "-1", "..., ::2", "1, 2, 3", "3:1"):
        assert torch.equal(checkpoint[f"w[{index}]"], eval(f"tensor[{index}]"))
    assert daemon.out("a.pt", "cat", "w[1,", "2,", ":2]") == "tensor([42, 43])\n"
    assert "out of range" in daemon.error("a.pt", "cat", "w[4]")
    assert "takes whole ones" in daemon.error("a.pt", "rm", "w[0]")


def test_opening_and_cat_read_only_what_they_need(daemon):
    for name, size in (("warm.pt", 100), ("a.pt", 4000)):
        saved({"w": torch.zeros(size, size)}, name)
    daemon.run("warm.pt", "cat", "w")

    def bytes_read():
        with open(f"/proc/{daemon.pid}/io") as counts:
            return int(counts.readline().split()[1])

    before = bytes_read()
    daemon.run("a.pt", "cat", "w")
    assert bytes_read() - before < 1 << 20
