"""Checkpoints inside zip, tar and gzip. The standard library and torch judge what is saved."""

import gzip
import io
import os
import re
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

from support import specimens

KINDS = ["stored.zip", "deflated.zip", "plain.nemo", "packed.tar.gz"]


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def members(value=1.0):
    return {
        "config.json": b'{"width": 2}',
        "./weights.ckpt": pickled({"fc.weight": torch.full((2, 2), value), "step": 3}),
        "ema/model.safetensors": save({"w": torch.arange(4.0)}),
    }


def pack(name, files):
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", 0 if "stored" in name else 8) as archive:
            for member, content in files.items():
                archive.writestr(member, content)
        return name
    with tarfile.open(name, "w:gz" if name.endswith(".gz") else "w") as archive:
        for member, content in files.items():
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return name


def unpacked(name):
    if name.endswith(".zip"):
        with zipfile.ZipFile(name) as archive:
            return {member: archive.read(member) for member in archive.namelist()}
    with tarfile.open(name, "r:gz" if name.endswith(".gz") else "r:") as archive:
        return {info.name: archive.extractfile(info).read() for info in archive}


def weight(content):
    return torch.load(io.BytesIO(content))["fc.weight"][0, 0]


def weight_and_step(name):
    content = unpacked(name)["./weights.ckpt"]
    return weight(content), torch.load(io.BytesIO(content))["step"]


@pytest.mark.parametrize("name", KINDS)
def test_an_edit_saves_with_the_other_members_intact(daemon, name):
    before = unpacked(pack(name, members()))
    assert daemon.out(name, "ls").split() == ["ema/", "weights.ckpt/"]
    daemon.run(name, "-c", "check; set weights.ckpt/fc/weight 3; save -n; save")
    after = unpacked(name)
    assert list(after) == list(before)
    assert weight(after.pop("./weights.ckpt")) == 3 and after.items() <= before.items()
    daemon.run(name, "-c", f"undo; export ema/model.safetensors w.safetensors; save old-{name}")
    assert weight(unpacked(f"old-{name}")["./weights.ckpt"]) == 1
    assert load(Path("w.safetensors").read_bytes())["w"].tolist() == [0, 1, 2, 3]
    pack(name, members(2.0) | {"config.json": b'{"width": 3}'})
    told = daemon.out(f"old-{name}", "diff", name, status=1)
    assert "fc/weight" in told and "config.json" in told


@pytest.mark.parametrize("name", ["deflated.zip", "plain.nemo"])
def test_a_removed_member_goes_and_a_stray_is_refused(daemon, name):
    daemon.run(pack(name, members()), "mv", "ema", "other")
    assert "/other" in daemon.error(name, "save")
    assert "config.json did not" in daemon.run(name, "-c", "rm other; save").stderr
    assert list(unpacked(name)) == ["config.json", "./weights.ckpt"]


def test_a_gzip_is_its_checkpoint(daemon):
    Path("m.pt.gz").write_bytes(gzip.compress(members()["./weights.ckpt"]))
    daemon.run("m.pt.gz", "-c", "set fc/weight 2; save; save m.pt; rm step; save m.safetensors.gz")
    assert weight(gzip.decompress(Path("m.pt.gz").read_bytes())) == 2
    assert torch.load("m.pt")["step"] == 3
    assert load(gzip.decompress(Path("m.safetensors.gz").read_bytes()))["fc.weight"][0, 0] == 2


def test_edits_outlive_the_daemon_and_follow_a_new_archive(new_daemon):
    daemon, name = new_daemon(), pack("packed.tar.gz", members())
    daemon.run(name, "-c", "set weights.ckpt/fc/weight 3; save; undo; set */step 4")
    daemon.kill()
    daemon.run(name, "save")
    assert weight_and_step(name) == (1, 4)
    daemon.run(name, "set", "*/step", "6")
    pack(name, members(5.0))
    assert "changed on disk" in daemon.error(name, "save")
    daemon.run(name, "-c", "reload; save")
    assert weight_and_step(name) == (5, 6)


@pytest.mark.parametrize("name", ["stored.zip", "plain.nemo"])
@pytest.mark.parametrize("member", ["../x.pt", "/x.pt", "a\\..\\..\\x.txt"])
def test_a_name_that_leads_outside_is_refused(daemon, name, member):
    assert "leads out" in daemon.error(pack(name, members() | {member: pickled({})}), "ls")


@pytest.mark.parametrize("name", KINDS)
def test_a_truncated_archive_is_damage(daemon, name):
    pack(name, members())
    os.truncate(name, 1024 if name.endswith("nemo") else os.path.getsize(name) - 30)
    assert re.search("truncated|directory is damaged", daemon.out(name, "check", status=1))


def test_damage_that_only_the_archive_s_crc_shows_is_not_passed_on(daemon):
    content = Path(pack("stored.zip", members())).read_bytes()
    Path("stored.zip").write_bytes(content.replace(b"\0\0\x40\x40", b"\0\0\x40\x41"))
    assert "CRC mismatch in ema/model.safetensors" in daemon.out("stored.zip", "check", status=1)
    assert "CRC" in daemon.error("stored.zip", "export", "ema/model.safetensors", "w.pt")
    assert "CRC" in daemon.error("stored.zip", "-c", "set ema/*/w 2; save")
    daemon.run("stored.zip", "revert")


def test_a_damaged_member_is_named_and_kept_beside_those_that_open(daemon):
    files = {"a.pt": pickled({"w": torch.ones(9)})[:-40]} | members()
    assert "a.pt is damaged" in daemon.out(pack("deflated.zip", files), "check", status=1)
    daemon.run("deflated.zip", "-c", "set */step 4; save")
    assert unpacked("deflated.zip")["a.pt"] == files["a.pt"]
    assert weight_and_step("deflated.zip") == (1, 4)


def test_expansion_past_the_limit_is_refused(daemon):
    start, zeros = gzip.compress(members()["./weights.ckpt"]), gzip.compress(bytes(16 << 20))
    Path("bomb.pt.gz").write_bytes(start + zeros * 1000)
    assert "past the limit" in daemon.error("bomb.pt.gz", "ls")
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.pt", b"")
        archive.filelist[0].file_size = 1 << 40
    assert "past the limit" in daemon.error("bomb.zip", "ls")


@pytest.mark.reference
def test_stable_baselines_loads_what_is_saved(daemon):
    agents = pytest.importorskip("stable_baselines3")
    made = agents.PPO("MlpPolicy", "CartPole-v1", device="cpu")
    made.save("agent.zip")
    daemon.run("agent.zip", "-c", "check; set policy.pth/action_net/bias 2; save")
    made.policy.action_net.bias.data[:] = 2
    loaded = agents.PPO.load("agent.zip", device="cpu")
    assert torch.equal(loaded.policy.action_net.bias, made.policy.action_net.bias)
    assert torch.equal(loaded.policy.value_net.weight, made.policy.value_net.weight)


@pytest.mark.parametrize("name", ["agent.zip", "m.nemo", "m.tar.gz"])
def test_an_archive_without_any_member_is_not_saved(daemon, name):
    before = Path(specimens.write(name)).read_bytes()
    assert "every member is removed" in daemon.error("--private", name, "-c", "rm policy.pth; save")
    assert Path(name).read_bytes() == before
