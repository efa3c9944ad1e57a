"""No save lets anyone read what they could not read before."""

import os
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
# The owner and user 777 may read and write. The mode shows the mask where the group's bits are.
SHARED_WITH_ONE = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *entry)
    for entry in [(1, 6, -1), (2, 6, 777), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
)


def mode(path):
    return os.stat(path).st_mode & 0o777


def weights(path, permissions):
    save_file({"a": torch.ones(4), "b": torch.ones(4)}, path)
    os.chmod(path, permissions)


def set_acl(path, name):
    try:
        os.setxattr(path, name, SHARED_WITH_ONE)
    except OSError:
        pytest.skip("needs a file system with ACLs")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("permissions", [0o600, 0o664])
def test_new_shards_get_the_mode_of_the_old(daemon, permissions):
    os.mkdir("m"), weights("m/model.safetensors", permissions)
    daemon.run("m", "save", "--shard", "16")
    assert [mode(path) for path in Path("m").iterdir()] == [permissions] * 3


def test_a_copy_is_no_more_open_than_its_original(daemon):
    os.mkdir("m", 0o750), os.mkdir("m/notes", 0o700), weights("m/model.safetensors", 0o640)
    Path("m/secret.txt").touch(0o600), Path("m/README.md").touch(), Path("m/notes/a.txt").touch()
    daemon.run("m", "export", "/", "out/")
    modes = {".": 0o750, "notes": 0o700, "secret.txt": 0o600, "README.md": 0o644}
    modes["model.safetensors"] = 0o640
    assert {name: mode(f"out/{name}") for name in modes} == modes


@pytest.mark.parametrize("umask", [0o077, 0o002])
def test_the_umask_is_the_clients(daemon, umask):
    weights("a.safetensors", 0o666), daemon.start()
    os.umask(umask)
    daemon.run("a.safetensors", "-c", "export / b.pt; export / out/; hist a -o a.png")
    assert {mode(path) for path in ("b.pt", "out/model.safetensors", "a.png")} == {0o666 & ~umask}
    assert mode("out") == 0o777 & ~umask


def test_a_private_file_that_was_deleted_comes_back_private(daemon):
    weights("a.safetensors", 0o600)
    daemon.run("a.safetensors", "mv", "a", "c")
    os.remove("a.safetensors")
    daemon.run("a.safetensors", "save")
    assert mode("a.safetensors") == 0o600


def test_an_acl_is_kept_and_its_mask_is_not_given_to_the_group(daemon):
    weights("a.safetensors", 0o600), set_acl("a.safetensors", ACL)
    daemon.run("a.safetensors", "-c", "mv a c; save; export / b.pt")
    assert os.getxattr("a.safetensors", ACL) == SHARED_WITH_ONE and mode("b.pt") == 0o600


def test_a_folders_default_acl_does_not_reach_a_file_that_had_none(daemon):
    weights("a.safetensors", 0o640), set_acl(".", DEFAULT_ACL)
    daemon.run("a.safetensors", "-c", "mv a c; save")
    assert ACL not in os.listxattr("a.safetensors") and mode("a.safetensors") == 0o640


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_one_groups_rights_do_not_pass_to_another(daemon):
    weights("a.safetensors", 0o640), os.chown("a.safetensors", -1, 777)
    daemon.run("a.safetensors", "-c", "mv a c; save; export / b.pt")
    assert (os.stat("a.safetensors").st_gid, mode("a.safetensors")) == (777, 0o640)
    assert mode("b.pt") == 0o600
