"""Files with random damage give a result or a clear error, in bounded memory."""

import random
from pathlib import Path

import pytest

import graftd
from graftd.transport.attachment import Attachment
from support import small_models, specimens
from support.daemons import Daemon, status_bytes
from support.fuzzing import Refusals, mutated, restructured

PARTS = {
    "folder": ["folder/model.safetensors.index.json"],
    "m.ckpt": ["m.ckpt.index", "checkpoint"],
    "run": ["run/.metadata", "run/__0_0.distcp"],
}
# Edits that read what looking does not.
EDITS = {
    "llama": [lambda c: c.resize("model/embed_tokens", 14), lambda c: c.quantize(scheme="fp8")],
    "checkpoint-2": [lambda c: c.lr(scale=0.5), lambda c: c.rm("model/layers/0", renumber=True)],
    "zero_stage2": [lambda c: c.lr(scale=0.5), lambda c: c.set("model/lm_head/weight", 1)],
    "zero_stage3": [lambda c: c.lr(scale=0.5), lambda c: c.set("model/lm_head/weight", 1)],
    "dtensor_ranks": [lambda c: c.set("lm_head/weight", 1)],
    "llama.gguf": [lambda c: c.quantize(scheme="q8_0"), lambda c: c.rm("blk/0", renumber=True)],
    **{name: [lambda c: c.dequantize()] for name in specimens.ALL if name.startswith("q_")},
}
# Commands of which the damaged checkpoint is an argument, or the input.
WITH_LLAMA = {
    "adapter": lambda llama, _: llama.merge_lora("adapter"),
    "llama": lambda llama, _: llama.merge(["llama"]),
    "meta_ranks": lambda _, c: c.export("/", "like/", like="sound", force=True),
    "megatron_ranks": lambda _, c: c.export("/", "like/", like="sound", force=True),
}
TOO_LARGE_TO_READ = 200_000_000  # damage can declare a valid tensor of any size


@pytest.fixture(scope="module")
def _fuzzed_daemon():
    daemon = Daemon()
    yield daemon
    daemon.stop()


@pytest.fixture
def daemon(_fuzzed_daemon, monkeypatch):
    """A daemon that has only met these files, so that its peak memory is theirs."""
    monkeypatch.setenv("GRAFTD_HOME", _fuzzed_daemon.home)
    return _fuzzed_daemon


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", specimens.ALL)
def test_a_mutated_file(daemon, name):
    chance = random.Random(name)
    specimens.write(name)
    parts = PARTS.get(name) or sorted(filter(Path.is_file, Path(name).rglob("*"))) or [name]
    originals = {Path(part): Path(part).read_bytes() for part in parts}
    if name in WITH_LLAMA:
        small_models.model_folder("sound", seed=1)
    refusals, rescuer = Refusals(daemon), Attachment(name, "fuzzer")
    for number in range(specimens.rounds(name)):
        victim = chance.choice(list(originals))
        if name in specimens.VARIETIES and number % 4 != 1:
            victim.write_bytes(restructured(victim.name, originals[victim], chance))
        else:
            victim.write_bytes(mutated(originals[victim], chance))
        opened = "." if victim.name == "checkpoint" else specimens.entry(name)
        with refusals.allowed(number), graftd.open(opened, private=True) as ckpt:
            for look in (ckpt.tree, ckpt.cat, ckpt.info, ckpt.graph):
                with refusals.allowed(number):
                    look()
            if ckpt.parameters()["parameters"] < TOO_LARGE_TO_READ:
                for scan in (ckpt.hash, ckpt.check, ckpt.stats):
                    with refusals.allowed(number):
                        scan()
                if name in WITH_LLAMA:
                    with refusals.allowed(number), graftd.open("sound", private=True) as llama:
                        WITH_LLAMA[name](llama, ckpt)
                        llama.hash()
                for edit in EDITS.get(name, []):
                    with refusals.allowed(number):
                        edit(ckpt)
                Path("copies").mkdir(exist_ok=True)
                ckpt.save(f"copies/{name}", force=True)
        rescue = {"file": str(Path(name).absolute()), "destination": f"{daemon.home}/rescued.pt"}
        with refusals.allowed(number):
            if name in ("zip.pt", "m.safetensors"):
                rescuer.call("graftd/salvage", rescue | {"force": True})
        victim.write_bytes(originals[victim])
    assert status_bytes(daemon.pid, "VmHWM") < 1e9
