"""Files with random damage give a result or a clear error, in bounded memory."""

import random
from pathlib import Path

import pytest

import graftd
from graftd.transport.attachment import Attachment
from support import specimens
from support.daemons import Daemon, status_bytes
from support.fuzzing import Refusals, mutated

PARTS = {
    "folder": ["folder/model.safetensors.index.json"],
    "m.ckpt": ["m.ckpt.index", "checkpoint"],
    "run": ["run/.metadata", "run/__0_0.distcp"],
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
@pytest.mark.parametrize("name", specimens.WRITERS | specimens.COMPOSITES)
def test_a_mutated_file(daemon, name):
    chance = random.Random(name)
    specimens.write(name)
    parts = PARTS.get(name) or sorted(filter(Path.is_file, Path(name).rglob("*"))) or [name]
    originals = {Path(part): Path(part).read_bytes() for part in parts}
    refusals, rescuer = Refusals(daemon), Attachment(name, "fuzzer")
    for number in range(specimens.rounds(name)):
        victim = chance.choice(list(originals))
        victim.write_bytes(mutated(originals[victim], chance))
        opened = "." if victim.name == "checkpoint" else name
        with refusals.allowed(number), graftd.open(opened, private=True) as ckpt:
            for look in (ckpt.tree, ckpt.cat, ckpt.info, ckpt.graph):
                with refusals.allowed(number):
                    look()
            if ckpt.parameters()["parameters"] < TOO_LARGE_TO_READ:
                for scan in (ckpt.hash, ckpt.check, ckpt.stats):
                    with refusals.allowed(number):
                        scan()
                Path("copies").mkdir(exist_ok=True)
                ckpt.save(f"copies/{name}", force=True)
        rescue = {"file": str(Path(name).absolute()), "destination": f"{daemon.home}/rescued.pt"}
        with refusals.allowed(number):
            if name in ("zip.pt", "m.safetensors"):
                rescuer.call("graftd/salvage", rescue | {"force": True})
        victim.write_bytes(originals[victim])
    assert status_bytes(daemon.pid, "VmHWM") < 1e9
