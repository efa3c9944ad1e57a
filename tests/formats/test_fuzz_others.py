"""Damaged DCP, GGUF, NumPy, Flax and TorchScript files give a result or a clear error."""

import contextlib
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

import graftd
from support import foreign, samples

ROUNDS = int(os.environ.get("GRAFTD_FUZZ_ROUNDS", "100"))
ARRAYS = {"a/w": np.eye(3, order="F"), "s": np.array(["x"]), "o": np.array({"k": np.ones(2)})}
WRITERS = {
    "m.gguf": foreign.write_gguf,
    "m.msgpack": foreign.write_flax,
    "m.pt": foreign.write_torchscript,
    "m.npy": lambda path: np.save(path, np.eye(3, dtype=">f4")),
    "records.npy": lambda path: np.save(path, np.ones(3, [("a", "<i4"), ("b", "S2", (2,))])),
    "objects.npy": lambda path: np.save(path, ARRAYS["o"]),
    "m.npz": lambda path: np.savez(path, **ARRAYS),
    "packed.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "run/.metadata": lambda _: dcp.save(samples.training_state(), checkpoint_id="run"),
    "run/__0_0.distcp": lambda _: dcp.save(samples.network().state_dict(), checkpoint_id="run"),
}


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        # Headers are at either end.
        near = chance.randrange(min(len(content), chance.choice([200, 2000, len(content)])))
        at = chance.choice([near, len(content) - 1 - near])
        filler = chance.choice([chance.randbytes(1), chance.randbytes(1), b"\0", b"\xff" * 4, b"9"])
        content[at : at + len(filler)] = filler
    return content[: chance.randrange(len(content))] if chance.random() < 0.1 else content


@contextlib.contextmanager
def clear_errors():
    try:
        yield
    except (graftd.InternalError, graftd.DaemonError):
        raise
    except graftd.Error:
        pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
def test_a_mutated_file(daemon, name):
    WRITERS[name](name)
    original, chance, top = Path(name).read_bytes(), random.Random(name), name.partition("/")[0]
    for _ in range(ROUNDS):
        Path(name).write_bytes(mutated(original, chance))
        with clear_errors(), graftd.open(top, private=True) as checkpoint:
            for look in (checkpoint.tree, checkpoint.cat, checkpoint.hash):
                with clear_errors():
                    look()
            checkpoint.save(f"copy-{top}", force=True)
