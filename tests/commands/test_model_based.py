"""Random edits, undos and saves, against a plain dict that is edited by the same rules."""

import gzip
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save, save_file

import graftd
from support import schemes, small_models, specimens
from support.fuzzing import IS_LONG, ROUNDS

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


@pytest.mark.parametrize("seed", range(8 * ROUNDS // 100))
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


# Stacked experts have other names than `weight`.
ALL_SCHEMES = [name for name in schemes.SAMPLES if name not in ("fp8 experts", "mxfp4 experts")]
SCHEMES = ALL_SCHEMES if IS_LONG else ["fp8 blocks", "gptq act-order", "awq", "bnb nf4 nested"]


@pytest.mark.parametrize("scheme", SCHEMES)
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


def _arrays():
    return {key: tensor.numpy() for key, tensor in small_models.weights().items()}


def _flax(path):
    from flax import serialization, traverse_util

    nested = traverse_util.unflatten_dict(_arrays(), sep=".")
    Path(path).write_bytes(serialization.msgpack_serialize(nested))


def _tar(path):
    torch.save(small_models.weights(), "w.pt")
    with tarfile.open(path, "w") as archive:
        archive.add("w.pt")


def _gzip(path):
    Path(path).write_bytes(gzip.compress(save(small_models.weights())))


# Each holds `small_models.weights()`, in the directory that is given.
HOLDERS = {
    **dict.fromkeys(["llama", "checkpoint-2", "dtensor_ranks", "shard_files"], "/"),
    **dict.fromkeys(["zero_stage2", "zero_stage3", "megatron_ranks"], "/model"),
    **dict.fromkeys(["meta_ranks", "llama.gguf", "split_gguf", "w.npz", "w.msgpack", "w.gz"], "/"),
    "w.tar": "/w.pt",
}
WRITERS = specimens.ALL | {"w.msgpack": _flax, "w.tar": _tar, "w.gz": _gzip}
WRITERS["w.npz"] = lambda path: np.savez(path, **_arrays())


def edit_values(checkpoint, top, state, rng):
    """Make a random edit that keeps every shape, and return what torch makes of it."""
    action = rng.choice(["merge", "task", "avg", "lora", "assign", "reorder", "transpose"])
    key = rng.choice([key for key, tensor in state.items() if tensor.shape == (32, 32)])
    path, old = f"{top.rstrip('/')}/{key.replace('.', '/')}", state[key]
    torch.manual_seed(rng.randrange(1000))
    if action in ("merge", "task", "avg"):
        other, base = ({k: torch.randn_like(t) for k, t in state.items()} for _ in range(2))
        other_file, base_file = (f"{rng.getrandbits(64)}.safetensors" for _ in range(2))
        save_file(other, other_file), save_file(base, base_file)
        if action == "task":
            checkpoint.merge([other_file], method="task", base=base_file, path=top)
            return {k: t + other[k] - base[k] for k, t in state.items()}
        getattr(checkpoint, action)([other_file], weights=[0.25, 0.75], path=top)
        return {k: t / 4 + other[k] * 0.75 for k, t in state.items()}
    if action == "lora":
        down, up, module = torch.randn(2, 32), torch.randn(32, 2), key.removesuffix(".weight")
        folder = Path(str(rng.getrandbits(64)))
        folder.mkdir()
        factors = {"lora_A": down, "lora_B": up}
        factors = {f"base_model.model.{module}.{name}.weight": t for name, t in factors.items()}
        save_file(factors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text('{"peft_type":"LORA","r":2,"lora_alpha":1}')
        checkpoint.merge_lora(folder, path=top)
        return state | {key: old + up @ down / 2}
    if action == "assign":
        checkpoint[path] = new = torch.randn(32, 32)
        return state | {key: new}
    if action == "reorder":
        checkpoint.slice(f"{path}[{(order := rng.sample(range(32), 32))}]", no_follow=True)
        return state | {key: old[order]}
    checkpoint.transpose(path, no_follow=True)
    return state | {key: old.T.contiguous()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", HOLDERS)
def test_every_layout_keeps_the_values_of_random_arithmetic(opened, name):
    rng, top = random.Random(name), HOLDERS[name]
    WRITERS[name](name)
    checkpoint = opened(specimens.entry(name))

    def weights(holder):
        found = holder.state_dict(top)
        return {key: t.clone() for key, t in found.items() if not key.startswith("__")}

    state = on_disk = weights(checkpoint)
    totals = (sum(t.double().sum() for t in d.values()) for d in (state, small_models.weights()))
    torch.testing.assert_close(*totals)
    done, undone = [], []
    actions = ["edit"] * 5 + ["undo", "undo", "redo", "save", "revert"]
    for action in [*rng.choices(actions, k=ROUNDS // (5 if IS_LONG else 20)), "edit", "save"]:
        if action == "edit":
            done, undone, state = [*done, state], [], edit_values(checkpoint, top, state, rng)
        elif action == "save":
            checkpoint.save()
            on_disk = state
            with graftd.open(specimens.entry(name), private=True) as fresh:
                torch.testing.assert_close(weights(fresh), state, rtol=1e-4, atol=1e-4)
        elif action == "revert":
            if checkpoint.revert()["effects"]:
                done, undone, state = [*done, state], [], on_disk
        else:
            source, target = (done, undone) if action == "undo" else (undone, done)
            if source:
                getattr(checkpoint, action)()
                target.append(state)
                state = source.pop()
        torch.testing.assert_close(weights(checkpoint), state, rtol=1e-4, atol=1e-4)
