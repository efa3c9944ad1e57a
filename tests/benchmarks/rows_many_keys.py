"""A model of half a million keys, and edits that come in great numbers."""

import json
import shutil
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import graftd
from benchmarks.harness import row, timed


def _write_experts(folder, layers, experts):
    """A sharded folder with one file for each layer, and three tiny matrices for each expert."""
    Path(folder).mkdir()
    homes, values = {}, np.ones((2, 2), np.float32)
    for layer in range(layers):
        name = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        keys = [
            f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"
            for expert in range(experts)
            for part in ("gate", "up", "down")
        ]
        save_file(dict.fromkeys(keys, values), f"{folder}/{name}", {"format": "pt"})
        homes |= dict.fromkeys(keys, name)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


@row
def half_a_million_keys(bench):
    _write_experts(folder := bench.file("keys"), 96, 1736)

    def open_anew():
        bench.restart()
        return timed(lambda: bench.graftd(folder, "ls"))

    def edit(*words):
        open_anew()
        return timed(lambda: bench.graftd(folder, *words))

    _, peak = bench.memory(lambda: bench.graftd(folder, "ls"))
    bench.limit("the daemon's peak with 500,000 keys in 96 shards open", peak, 600, "MB")
    for words in (["rename", "_proj", "_map"], ["cast", "/", "float16"]):
        job = f"`{words[0]}` of all 500,000"
        bench.compare(job, partial(edit, *words), "opening them", open_anew, 2, runs=1)
    bench.restart()
    shutil.rmtree(folder)


@row
def many_edits(bench):
    for layers in (60, 6):
        _write_experts(bench.file(f"experts-{layers}"), layers, 256)

    def halve(layers):
        with (
            graftd.open(bench.file(f"experts-{layers}"), private=True) as model,
            warnings.catch_warnings(action="ignore"),  # these experts have no router
        ):
            return timed(lambda: model.rm("model/layers/*/mlp/experts/{0..127}", renumber=True))

    def moves(count):
        with graftd.open(bench.file("experts-6")) as model:
            names = [f"model/layers/0/mlp/experts/0/up_proj/{n or 'weight'}" for n in range(count)]
            seconds = timed(lambda: list(map(model.mv, names, names[1:])))
            model.close(force=True)
        return seconds

    job = "`rm --renumber` of half the experts of 60 layers"
    bench.compare(job, partial(halve, 60), "of 6 layers", partial(halve, 6), 12)
    job = "A session of 5,000 edits"
    bench.compare(job, partial(moves, 5000), "500 edits", partial(moves, 500), 12, runs=1)
    for layers in (60, 6):
        shutil.rmtree(bench.file(f"experts-{layers}"))
