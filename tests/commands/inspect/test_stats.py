"""stats, hist, heatmap and grid, judged by torch and NumPy in float64."""

import io
import math
import random

import numpy as np
import pytest
import torch
from PIL import Image

import graftd
from support.daemons import bytes_read
from support.samples import saved

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64),
    *(torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.bool),
]


def assert_exact(row, tensor):
    wide = tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.double()
    finite = wide[wide.isfinite()]
    counts = int((wide == 0).sum()), int(wide.isnan().sum()), int(wide.isinf().sum())
    assert (row["zeros"], row["nan"], row["inf"]) == counts, row["path"]
    if not finite.numel():
        assert [row[name] for name in ("min", "max", "mean", "std")] == [None] * 4
        return
    spread = float(finite.std(correction=0))
    assert row["min"] == pytest.approx(float(finite.min()), rel=1e-6)
    assert row["max"] == pytest.approx(float(finite.max()), rel=1e-6)
    assert row["mean"] == pytest.approx(float(finite.mean()), rel=1e-5, abs=spread * 1e-7)
    assert row["std"] == pytest.approx(spread, rel=1e-5, abs=0)


def test_every_dtype_in_sizes_around_the_chunk(opened):
    torch.manual_seed(0)
    tensors = {}
    for dtype in DTYPES:
        for count in (0, 1, 7, 70_001, 1_200_003):
            values = torch.randn(count) * 30
            values[::11] = 0
            if dtype.is_floating_point and count > 1:
                values[1::9973], values[2::30011] = math.nan, math.inf
            values = values.abs() if not dtype.is_signed else values
            tensors[f"{dtype}"[6:] + f"_{count}"] = values.to(dtype)
    rows = opened(saved(tensors, "a.pt")).stats()["tensors"]
    assert len(rows) == len(tensors)
    for row in rows:
        assert_exact(row, tensors[row["path"][1:]])


def test_values_that_defeat_a_naive_sum(opened):
    torch.manual_seed(1)
    noise = torch.randn(600_000)
    tensors = {
        "offset": noise * 1e-2 + 1e4,
        "offset64": noise.double() + 1e9,
        "huge": noise * 1e37,
        "huge16": (noise * 1e37).bfloat16(),
        "offset16": (noise[:524_288] + 50).bfloat16(),
        "near16": (noise[:524_288] + 0.9).half(),
        "outlier16": torch.cat([noise[:524_287] * 1e-3, torch.tensor([1e9])]).bfloat16(),
        "tiny16": (noise[:524_288] * 1e-30).bfloat16(),
        "mixed16": torch.cat([noise, torch.linspace(5, 90, 700_001), noise]).bfloat16(),
        "tiny": noise * 1e-30,
        "subnormal": noise * 1e-42,
        "constant": torch.full((500_000,), 0.1),
        "step": torch.cat([noise * 1e-3, noise * 1e-3 + 1e3]),
        "nothing": torch.full((5,), math.nan),
    }
    for row in opened(saved(tensors, "a.pt")).stats()["tensors"]:
        if row["path"] == "/constant":
            assert (row["mean"], row["std"]) == (float(tensors["constant"][0]), 0)
        else:
            assert_exact(row, tensors[row["path"][1:]])


def test_large_integers_keep_every_digit(opened):
    [row] = opened(saved({"n": torch.tensor([2**53 - 1, -(2**52) - 1])}, "a.pt")).stats()["tensors"]
    assert (row["min"], row["max"]) == (-(2**52) - 1, 2**53 - 1)


def test_views_sparse_and_quantized_tensors_and_unsaved_edits(opened):
    torch.manual_seed(2)
    base = torch.randn(300, 400)
    quantized = torch.quantize_per_tensor(base, 0.1, 3, torch.qint8)
    views = {"t": base.t(), "part": base[5:90:3, 7:], "wide": base[0].expand(9, 400)}
    ckpt = opened(saved(views | {"sparse": base.relu().to_sparse(), "q": quantized}, "a.pt"))
    expected = views | {"sparse": base.relu(), "q": quantized.dequantize()}
    for row in ckpt.stats()["tensors"]:
        assert_exact(row, expected[row["path"][1:]])
    assert_exact(ckpt.stats("/t[3:9, ::2]")["tensors"][0], base.t()[3:9, ::2])
    ckpt.cast("/part", "bfloat16")
    assert_exact(ckpt.stats("/part")["tensors"][0], views["part"].bfloat16())


def test_results_are_kept_across_renames_and_clients_but_not_rewrites(new_daemon):
    pid = new_daemon().start()
    ckpt = graftd.open(saved({"w": torch.ones(8_000_000)}, "a.pt"))
    ckpt.stats()
    before = bytes_read(pid)
    ckpt.mv("/w", "/v")
    assert graftd.open("a.pt").stats("/v")["total"]["mean"] == 1
    assert bytes_read(pid) - before < 8_000_000
    ckpt.undo()
    saved({"w": torch.full((8_000_000,), 2.0)}, "a.pt")
    assert ckpt.stats()["total"]["mean"] == 2


@pytest.mark.parametrize("seed", range(6))
def test_histograms_count_as_numpy_does(opened, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    dtype = [torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.float16][seed % 5]
    tensor = (torch.randn(chance.choice([50, 400_000])) * 100).to(dtype)
    if dtype.is_floating_point:
        tensor[3], tensor[4] = math.nan, -math.inf
    result = opened(saved({"w": tensor}, "a.pt")).hist("/w", bins=chance.randint(1, 90))
    values = tensor.double().numpy()
    assert (
        result["counts"] == np.histogram(values[np.isfinite(values)], result["edges"])[0].tolist()
    )
    assert result["nan"] == result["inf"] == int(dtype.is_floating_point)


@pytest.mark.parametrize("shape", [(), (9,), (300, 170), (6, 5, 40, 30), (3, 700_000)])
def test_heatmap_cells_pool_their_elements(opened, shape):
    torch.manual_seed(0)
    tensor = torch.randn(shape)
    result = opened(saved({"w": tensor}, "a.pt")).heatmap("/w", rows=7, columns=11, pool="max")
    down, across = result["rowEdges"], result["columnEdges"]
    matrix = tensor.reshape(down[-1], across[-1])
    for y, line in enumerate(result["values"]):
        for x, cell in enumerate(line):
            assert cell == float(matrix[down[y] : down[y + 1], across[x] : across[x + 1]].max())


def test_a_marked_cell_names_its_first_nan_or_else_its_first_inf(opened):
    tensor = torch.zeros(4, 500, 1000)
    tensor[0, 3, 7] = tensor[0, 4, 2] = tensor[3, 498, 1] = math.inf
    tensor[3, 499, 5] = tensor[3, 499, 9] = math.nan
    picture = opened(saved({"w": tensor}, "a.pt")).heatmap("/w", rows=10, columns=10)
    firsts = [tensor.isinf().flatten().nonzero()[0], tensor.isnan().flatten().nonzero()[0]]
    assert picture["flaggedAt"] == [int(first) for first in firsts]


def test_one_nan_among_millions_is_marked_and_pictures_open(opened):
    tensor = torch.rand(2000, 1000)
    tensor[1999, 0] = math.nan
    ckpt = opened(saved({"w": tensor}, "a.pt"))
    assert ckpt.heatmap("/w", rows=10, columns=10)["flagged"] == [[9, 0, 1, 0]]
    for draw in (ckpt.heatmap, ckpt.hist):
        draw("/w", output="picture.png", force=True)
        with open("picture.png", "rb") as file:
            assert len(Image.open(io.BytesIO(file.read())).convert("RGB").getcolors(1 << 20)) > 3
    with pytest.raises(graftd.ExistsError):
        ckpt.hist("/w", output="picture.png")
    with pytest.raises(graftd.UsageError, match="png"):
        ckpt.hist("/w", output="a.pt", force=True)


def test_a_page_of_the_grid(daemon, tmp_path):
    tensor = torch.arange(120.0).view(2, 6, 10)
    client = daemon.connect()
    client.open(saved({"w": tensor}, tmp_path / "a.pt"))
    page = client.do("grid", path="/w", indices=[1], row=4, column=7, rows=5, columns=2)
    assert page["values"] == tensor[1, 4:, 7:9].tolist()


@pytest.mark.parametrize("columns", [40, 160])
@pytest.mark.parametrize("command", ["stats", "hist fc/weight", "heatmap fc/weight"])
def test_views_fit_the_terminal_and_show_nan(daemon, terminal, columns, command):
    weight = torch.randn(100, 300)
    weight[5, 5] = math.nan
    file = saved({"fc.weight": weight}, "a.pt")
    screen = terminal(daemon, file, *command.split(), columns=400, rows=80)
    screen.wait_for_exit()
    assert "nan" in screen.text.lower()
    lines = daemon.out(file, *command.split(), env={"COLUMNS": str(columns)}).splitlines()
    if command != "stats":
        assert max(map(len, lines)) <= columns
