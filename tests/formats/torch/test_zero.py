"""ZeRO checkpoints, written by DeepSpeed on three ranks, and judged by DeepSpeed."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import graftd
from support import rank_jobs
from support.comparing import assert_same_weights

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore")]
STAGES = (1, 2, 3)
MOMENTS = ("exp_avg", "exp_avg_sq")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The running job, which has saved each stage in `job.folder`, and waits to resume."""
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    folder = tmp_path_factory.mktemp("zero")
    command = [sys.executable, "-P", rank_jobs.__file__, "zero", folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            assert "saved\n" in process.stdout
            process.folder = folder
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def copy_of(job, stage, name="run"):
    return Path(shutil.copytree(job.folder / f"zero{stage}", name))


def partition(folder, rank):
    return next(Path(folder).glob(f"global_step*/*rank_{rank}_mp_rank_00_optim_states.pt"))


def moments(checkpoint, kind):
    found = checkpoint.state_dict("/optimizer/state")
    return {key.removesuffix("." + kind): t for key, t in found.items() if key.endswith(kind)}


@pytest.mark.parametrize("stage", STAGES)
def test_the_weights_and_moments_are_deepspeeds(job, opened, stage):
    folder = job.folder / f"zero{stage}"
    joined, live = (torch.load(f"{folder}.{kind}.pt") for kind in ("joined", "live"))
    if stage == 1:  # DeepSpeed's script leaves out what is frozen, though the files have it
        joined["2.weight"] = live["module"]["2.weight"]
    checkpoint = opened(folder)
    checkpoint.export("/model", "model.safetensors")
    assert_same_weights(load_file("model.safetensors"), joined)
    assert checkpoint.parameters("/model", unique=True)["tensors"] == len(joined) - 1
    for kind in MOMENTS:
        assert_same_weights(moments(checkpoint, kind), live[kind])
    assert checkpoint["/optimizer/param_groups/1/params"] == ["1.bias", "2.bias", "3.bias"]
    assert [f for f in checkpoint.check()["findings"] if f["kind"] != "pickle"] == []
    assert opened(partition(folder, 2), whole=True).file == str(folder / "global_step2")


@pytest.mark.parametrize("stage", (2, 3))
@pytest.mark.parametrize(
    ("accident", "cause"),
    [
        (lambda file, _: file.unlink(), "is missing"),
        (lambda file, _: os.truncate(file, 900), "is damaged .the file is truncated"),
        (lambda file, earlier: shutil.copy(earlier, file), "is of another save: its optimizer"),
        (lambda file, _: shutil.copy(partition("run", 0), file), "was saved as .*rank_0"),
    ],
)
def test_a_bad_partition_is_named_with_its_tensors(job, opened, stage, accident, cause):
    file = partition(copy_of(job, stage), 2)
    accident(file, partition(job.folder / f"earlier{stage}", 2))
    with pytest.raises(graftd.FormatError, match=f"{file.name} {cause}.*3.weight") as caught:
        opened("run")
    assert ("0.weight" in str(caught.value)) == (stage == 3)


def test_parameters_that_were_dealt_round_robin_are_deepspeeds(job, opened):
    weights = opened(job.folder / "dealt").state_dict("/model")
    assert_same_weights(weights, torch.load(job.folder / "dealt.joined.pt"))


def test_a_flipped_bit_stops_an_export(job, opened):
    file = partition(copy_of(job, 3), 1)
    flat = torch.load(file, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"][0]
    content = bytearray(file.read_bytes())
    content[content.index(flat.detach().numpy().tobytes())] ^= 1
    file.write_bytes(content)
    with pytest.raises(graftd.Error, match="CRC mismatch"):
        opened("run").export("/model", "model.safetensors")
    assert not opened("run").check()["ok"]


def test_check_finds_a_partition_of_another_run(job, opened):
    file = partition(copy_of(job, 2), 1)
    state = torch.load(file, weights_only=False)
    state["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data += 1
    torch.save(state, file)
    found = [f for f in opened("run").check()["findings"] if f["kind"] == "ranks"]
    assert found
    assert all(file.name in finding["message"] for finding in found)


@pytest.mark.parametrize(
    "edit",
    [
        "rm model/3",
        "mv model/1 model/9",
        "cast model bfloat16",
        "slice model/3/bias :2",
        "set model/extra 1",
        "rm optimizer",
        "untie model/4/weight; set model/4/weight 0",
        "set optimizer/state/1/bias/step 9",
    ],
)
def test_an_edit_that_the_layout_cannot_hold_is_refused(job, daemon, edit):
    before = partition(copy_of(job, 3), 0).read_bytes()
    assert "`export /model DEST" in daemon.error("--private", "run", "-c", f"{edit}; save")
    assert partition("run", 0).read_bytes() == before


def test_one_file_says_what_it_lacks(job, daemon):
    file = job.folder / "zero3/global_step2/zero_pp_rank_1_mp_rank_00_model_states.pt"
    assert "--whole" in daemon.run(file, "ls").stderr
    assert "empty placeholders" in daemon.error(file, "export", "module", "m.safetensors")
    assert "one rank's partition" in daemon.out(partition(job.folder / "zero2", 0), "check")


def test_deepspeed_resumes_from_edited_saves(job, opened):
    """It ends the job, so it comes last."""
    expected = {}
    for stage in STAGES:
        edited = job.folder / f"edited{stage}"
        checkpoint = opened(copy_of(job, stage, f"run{stage}" if stage == 1 else edited))
        weights = "model/0/weight", "model/1/bias", "model/2/weight", "model/1/table"
        for path in (*weights, "optimizer/state/3/weight/exp_avg"):
            checkpoint[path] = torch.rand_like(checkpoint[path])
        checkpoint.set("/global_steps", 40)
        checkpoint.lr(0.003)
        expected[stage] = checkpoint.state_dict("/model"), moments(checkpoint, "exp_avg")
        checkpoint.save(edited if stage == 1 else None)
    job.communicate("\n", timeout=240)
    assert job.returncode == 0
    for stage, (weights, averages) in expected.items():
        live = torch.load(job.folder / f"edited{stage}.live.pt")
        assert_same_weights(live["master"], {key: weights[key] for key in live["master"]})
        rounded = {key: weights[key].to(tensor.dtype) for key, tensor in live["module"].items()}
        assert_same_weights(live["module"], rounded)
        assert_same_weights(live["exp_avg"], averages)
        assert (max(live["lr"]), live["steps"]) == (0.003, 40)
