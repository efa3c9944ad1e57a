"""A split GGUF model as one, judged by the gguf package and by llama.cpp."""

import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

PARTS = [f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def write(name="m.gguf", keys="abcde", **options):
    writer = gguf.GGUFWriter(name, "test", **options)
    for value, key in enumerate(keys):
        writer.add_tensor(key, np.full(3, value, "f"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


def values(*files):
    return {t.name: t.data[0] for file in files for t in gguf.GGUFReader(file).tensors}


def test_it_joins_to_the_bytes_of_the_unsplit_model(daemon):
    write(split_max_tensors=2)
    write("whole.gguf")
    assert "--whole" in daemon.run(PARTS[1], "ls").stderr
    assert daemon.run("--whole", PARTS[1], "-c", "check; save joined.gguf").stderr == ""
    assert Path("joined.gguf").read_bytes() == Path("whole.gguf").read_bytes()


def test_a_save_in_place_writes_the_parts_that_changed(new_daemon):
    daemon = new_daemon()
    write(split_max_tensors=2)
    daemon.run("--whole", PARTS[0], "set", "c", "9")
    daemon.kill()
    assert daemon.json("--whole", PARTS[2], "save")["written"] == [os.path.abspath(PARTS[1])]
    daemon.run("--whole", PARTS[0], "-c", "rm e; save")
    assert values(*PARTS) == {"a": 0, "b": 1, "c": 9, "d": 3}
    for part in PARTS:
        assert gguf.GGUFReader(part).fields["split.tensors.count"].contents() == 4


@pytest.mark.parametrize("harm", ["missing", "truncated", "part 2 of 3", "another model"])
def test_a_bad_part_is_named(daemon, harm):
    write(split_max_tensors=2)
    if harm == "missing":
        os.remove(PARTS[1])
    elif harm == "truncated":
        os.truncate(PARTS[1], os.path.getsize(PARTS[1]) - 40)
    elif harm == "another model":
        write("x.gguf", "uvwxyz", split_max_tensors=2)
        shutil.copy("x-00002-of-00003.gguf", PARTS[1])
    else:
        shutil.copy(PARTS[2], PARTS[1])
    told = daemon.out("--whole", PARTS[0], "check", status=1)
    assert harm in told and PARTS[1] in told


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("llama-gguf-split"), reason="needs llama.cpp")
def test_llama_cpp_merges_the_parts_that_it_made_and_graftd_edited(daemon):
    write()
    split = ["llama-gguf-split", "--split-max-tensors", "2", "--no-tensor-first-split"]
    subprocess.run([*split, "m.gguf", "m"], check=True, capture_output=True)
    first = "m-00001-of-00004.gguf"
    daemon.run("--whole", first, "-c", "rm b; mv c z; set e 7; save")
    subprocess.run([split[0], "--merge", first, "all.gguf"], check=True, capture_output=True)
    assert values("all.gguf") == {"a": 0, "z": 2, "d": 3, "e": 7}
