"""Files with random damage give a result or a clear error, and nothing else."""

import os
import pickle
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from graftd_protocol.errors import InternalError
from support.samples import network, saved, training_state
from support.wire import RpcError

ROUNDS = int(os.environ.get("GRAFTD_FUZZ_ROUNDS", "150"))


def _mixed():
    dense = torch.eye(4)
    quantized = torch.quantize_per_channel(
        dense, torch.ones(4), torch.zeros(4).long(), 0, torch.qint8
    )
    odd = [dense[1:, ::2], dense.to_sparse(), dense.to_sparse_csr(), quantized, np.ones((2, 2))]
    return {"odd": odd, "module": network().classifier, "set": {1}, 3: np.float32(1)}


def _write_pickle(path):
    with open(path, "wb") as file:
        pickle.dump({"a": np.arange(4), "b": [torch.ones(2), (1.5, "x")]}, file, 2)


WRITERS = {
    "zip": lambda path: saved(training_state(), path),
    "mixed": lambda path: saved(_mixed(), path),
    "legacy": lambda path: saved(_mixed(), path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: save_file(network().state_dict(), path, {"format": "pt"}),
    "pickle": _write_pickle,
}


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(content))
        match rng.randrange(8):
            case 0:
                del content[at + 1 :]
            case 1:
                content[at:at] = rng.randbytes(rng.randint(1, 4))
            case 2:
                content[at] = (content[at] + rng.choice([1, 255])) % 256
            case _:
                content[at] = rng.choice([rng.randrange(256), rng.choice(content)])
    return content


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", WRITERS)
def test_random_damage(daemon, tmp_path, kind):
    rng, path, client = random.Random(kind), tmp_path / "file", daemon.connect()
    WRITERS[kind](str(path))
    original, refused = path.read_bytes(), 0
    steps = [("tree", {}), ("cat", {}), ("info", {}), ("hash", {}), ("detach", {})]
    steps.insert(-1, ("export", {"path": "/", "destination": f"{path}.pt", "force": True}))
    for number in range(ROUNDS):
        path.write_bytes(damaged(original, rng))
        for name, params in [("open", {}), *steps]:
            try:
                client.open(path, private=True) if name == "open" else client.do(name, **params)
            except RpcError as error:
                assert error.code != InternalError.code, (number, name, daemon.log())
                refused += 1
                if name == "open":
                    break
    assert refused > ROUNDS // 10
