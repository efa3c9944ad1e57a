"""Random edits, undos and saves, against a plain dict that is edited by the same rules."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

import graftd
from support import specimens

NAMES = ["a", "b", "c", "0", "10"]
ACTIONS = ["mv"] * 5 + ["cp", "cp", "rm", "set", "undo", "undo", "redo", "save", "revert"]


def below(key, prefix):
    return key == prefix or key.startswith(prefix + ".")


def is_taken(state, prefix):
    return any(below(key, prefix) for key in state)


def random_key(rng):
    return ".".join(rng.choices(NAMES, k=rng.randint(1, 3)))


def expected_after(state, action, source, destination, number):
    """The new dict, or None if the edit must be refused."""
    if action == "rm":
        return {key: value for key, value in state.items() if not below(key, source)}
    if action == "set":
        return {**state, source: float(number)} if source in state else None
    is_directory = is_taken(state, destination) and destination not in state
    target = f"{destination}.{source.rpartition('.')[2]}" if is_directory else destination
    into_itself = below(destination, source) and is_taken(state, destination)
    renamed = {key: target + key[len(source) :] for key in state if below(key, source)}
    if action == "cp":
        return None if is_taken(state, target) else state | {renamed[k]: state[k] for k in renamed}
    if into_itself or target == source or is_taken(state.keys() - renamed.keys(), target):
        return None
    return {renamed.get(key, key): value for key, value in state.items()}


def numbers(tensors):
    return [(key, tensor[0].item()) for key, tensor in tensors.items()]


@pytest.mark.parametrize("seed", range(8))
def test_random_sessions(opened, seed):
    rng = random.Random(seed)
    tensors = {random_key(rng): torch.full((3,), float(number)) for number in range(25)}
    file, load = ("a.pt", torch.load) if seed % 2 else ("a.safetensors", load_file)
    (torch.save if seed % 2 else save_file)(tensors, file)
    state = on_disk = dict(numbers(load(file)))
    checkpoint, done, undone = opened(file), [], []
    for number in range(100, 250):
        action = rng.choice(ACTIONS)
        if action in ("undo", "redo"):
            source, target = (done, undone) if action == "undo" else (undone, done)
            if not source:
                with pytest.raises(graftd.Error, match="nothing to"):
                    getattr(checkpoint, action)()
                continue
            getattr(checkpoint, action)()
            target.append(state)
            state = source.pop()
        elif action == "save":
            checkpoint.save()
            on_disk = state
        elif action == "revert":
            if checkpoint.revert()["effects"]:
                done, undone, state = [*done, state], [], on_disk
        elif state:
            segments = rng.choice(list(state)).split(".")
            source = ".".join(segments[: rng.randint(1, len(segments))])
            destination = random_key(rng)
            new = expected_after(state, action, source, destination, number)
            arguments = {"rm": [source], "set": [source, number]}.get(action, [source, destination])
            if new is None:
                with pytest.raises(graftd.Error):
                    getattr(checkpoint, action)(*arguments)
            else:
                getattr(checkpoint, action)(*arguments)
                done, undone, state = [*done, state], [], new
        assert numbers(checkpoint.state_dict()) == list(state.items()), (number, action)
        assert numbers(load(file)) == list(on_disk.items()), (number, action)


@pytest.mark.parametrize("scheme", ["fp8 blocks", "gptq act-order", "awq", "bnb nf4 nested"])
def test_a_quantized_weight_keeps_its_values_through_random_edits(opened, scheme):
    rng, state = random.Random(scheme), {"m0", "m1", "m2"}
    values = specimens.write_quantized("q", scheme, sorted(state))
    checkpoint, done = opened("q"), []
    for number in range(3, 40):
        action = rng.choice(["mv", "mv", "cp", "cp", "rm", "undo", "save", "dequantize"])
        module, new = rng.choice(sorted(state)), f"m{number}"
        tail = rng.choice(["", "/weight"])
        if action in ("mv", "cp"):
            getattr(checkpoint, action)(module + tail, new + tail)
            done, state = [*done, state], state - {module if action == "mv" else ""} | {new}
        elif action == "rm" and len(state) > 1:
            checkpoint.rm(module + tail)
            done, state = [*done, state], state - {module}
        elif action == "undo" and done:
            checkpoint.undo()
            state = done.pop()
        elif action == "save":
            checkpoint.save()
        elif action == "dequantize":
            checkpoint.dequantize(dtype="float32")
            decoded = checkpoint.state_dict()
            assert decoded.keys() == {f"{module}.weight" for module in state}, number
            for weight in decoded.values():
                torch.testing.assert_close(weight, torch.from_numpy(values), rtol=1e-3, atol=0)
            checkpoint.undo()
        assert {key.partition(".")[0] for key in checkpoint.state_dict()} == state, (number, action)
