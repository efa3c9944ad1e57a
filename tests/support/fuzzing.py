"""Seeded damage, and the only outcomes that it may have."""

import argparse
import contextlib
import copy
import io
import json
import os

import graftd

ROUNDS = int(os.environ.get("GRAFTD_FUZZ_ROUNDS", "100"))
IS_LONG = ROUNDS > 100


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 4])):
        # Headers are at either end.
        near = chance.randrange(min(len(content), chance.choice([200, 2000, len(content)])))
        at = chance.choice([near, len(content) - 1 - near])
        nearby = bytes([(content[at] + chance.choice([1, 255])) % 256])
        fillers = [chance.randbytes(1), bytes([chance.choice(content)]), nearby, b"\0", b"\xff" * 4]
        filler = chance.choice([*fillers, b"9"])
        content[at : at + len(filler) * (chance.random() < 0.9)] = filler
    return content[: chance.randrange(len(content))] if chance.random() < 0.1 else content


_ODD = [
    None,
    True,
    0,
    -1,
    1,
    3,
    1 << 70,
    0.5,
    float("nan"),
    "",
    "x",
    "2",
    [],
    [0],
    [[]],
    {},
    {"x": 1},
]


def _places(value):
    """Each container below a value, with each of its keys."""
    value = vars(value) if isinstance(value, argparse.Namespace) else value
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _misshapen(tensor, chance):
    import torch

    flat = tensor.flatten()
    shapes = [flat, flat[:0], flat[1:], tensor[None], torch.atleast_1d(tensor)[:1], flat[:1].byte()]
    retyped = [tensor.float().to(dtype) for dtype in (torch.int32, torch.uint8, torch.float16)]
    values = [(tensor.float() * factor).to(tensor.dtype) for factor in (0, -1, 1e30)]
    return chance.choice(shapes + retyped + values).clone()


def _with_a_wrong_entry(value, chance, only_tensors=False):
    # By kind first, or the many weights would hide the few settings.
    kinds = {}
    for holder, key in _places(value):
        kinds.setdefault(type(holder[key]).__name__, []).append((holder, key))
    if not kinds:
        return value
    holder, key = chance.choice(chance.choice(list(kinds.values())))
    if chance.random() < 0.2:
        del holder[key]
    elif type(holder[key]).__name__ == "Tensor" and (only_tensors or chance.random() < 0.7):
        holder[key] = _misshapen(holder[key], chance)
    else:
        holder[key] = copy.deepcopy(chance.choice(_ODD))
    return value


def restructured(name, content, chance):
    """A file that still parses, with one entry missing or wrong. Bytes seldom do that by chance."""
    import safetensors.torch
    import torch

    if content[:1] in (b"{", b"[") and not name.endswith(".safetensors"):
        return json.dumps(_with_a_wrong_entry([json.loads(content)], chance) or [0])[1:-1].encode()
    if name.endswith(".safetensors"):
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        tensors = dict(sorted(safetensors.torch.load(content).items()))
        tensors = _with_a_wrong_entry(tensors, chance, only_tensors=True)
        return safetensors.torch.save(tensors, header.get("__metadata__"))
    if name.endswith((".pt", ".pth")) and b"__torch__" not in content and b"DTensor" not in content:
        state = torch.load(io.BytesIO(content), weights_only=False)
        torch.save(_with_a_wrong_entry(state, chance), written := io.BytesIO())
        return written.getvalue()
    return mutated(content, chance)


class Refusals:
    """Counts clear errors, and lets no other through."""

    def __init__(self, daemon):
        self.count = 0
        self._daemon = daemon

    @contextlib.contextmanager
    def allowed(self, case=""):
        try:
            yield
        except (graftd.InternalError, graftd.DaemonError) as error:
            raise AssertionError(f"{case}: {error}\n{self._daemon.log()[-3000:]}") from None
        except graftd.Error:
            self.count += 1
