"""A training run in a bucket."""

import numpy as np
import pytest
from safetensors.numpy import save

import graftd


@pytest.fixture
def run(gs):
    for name in ("step-2", "step-10/model", "old [1]/step-1", ".hidden/step-3"):
        gs.put(f"{gs.top}/{name}.safetensors", save({"w": np.ones(2, "f")}))
    gs.put(f"{gs.top}/log.txt", b"loss 1")
    return gs.at


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("", [1, 2, 10]),
        ("step-?.safetensors", [2]),
        ("**/*.safetensors", [1, 2, 10]),
        ("old [1]/*", [1]),
        ("old [1]/step-1.safetensors", [1]),
    ],
)
def test_a_folder_or_a_glob_names_a_run(run, name, steps):
    rows = graftd.Run(f"{run}/{name}").table()["rows"]
    assert [(row["step"], row["health"]) for row in rows] == [(step, "ok") for step in steps]


@pytest.mark.parametrize("name", ["typo", "typo-*"])
def test_a_run_that_is_not_there_is_an_error(run, name):
    with pytest.raises(graftd.NotFoundError):
        graftd.Run(f"{run}/{name}").table()
