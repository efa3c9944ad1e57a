"""Ranks' files: DTensors and the variants of DCP from a real job, and tensor-parallel slices."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import graftd
from support import rank_jobs
from support.comparing import assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore")
RANK = "model_world_size_4_rank_{}.pt"
SHARD = "shard-0000{}-model-00001-of-00001.safetensors"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    command = [sys.executable, "-P", rank_jobs.__file__, "meshes", folder]
    subprocess.run(command, check=True, timeout=240)
    return folder


def copy_of(saves, kind):
    return Path(shutil.copytree(saves / kind, "run"))


def about_ranks(checkpoint):
    return [finding for finding in checkpoint.check()["findings"] if finding["kind"] == "ranks"]


def flip(file, tensor):
    """Change a value in a file, where its checksum is not read first."""
    content = bytearray(Path(file).read_bytes())
    content[content.index(tensor.numpy().tobytes())] ^= 1
    Path(file).write_bytes(content)


@pytest.mark.parametrize(
    "kind", ["line", "hybrid", "grid", "named", "safe", "uncoordinated", "hub"]
)
def test_a_folder_opens_as_the_whole_state_dict(saves, opened, kind):
    whole = torch.load(saves / "whole.pt")
    if kind in ("line", "hybrid", "grid"):
        whole["head.weight"] = whole["embed.weight"]
    checkpoint = opened(saves / kind)
    checkpoint.export("/", "out.safetensors", lossy=True)
    assert_same_weights(load_file("out.safetensors"), whole)
    assert checkpoint.parameters(unique=True)["tensors"] == 5
    assert checkpoint.check()["ok"]
    assert not about_ranks(checkpoint)


def test_one_file_says_that_it_is_one_and_whole_opens_its_set(saves, daemon, opened):
    for file in (saves / "line" / RANK.format(1), saves / "hub" / SHARD.format(2)):
        assert "one rank's file" in daemon.run(file, "parameters").stderr
        assert "one rank's file" in daemon.out(file, "check", "--strict", status=1)
        assert daemon.json("--whole", file, "where")["file"] == str(file.parent)
    optimizer = opened(saves / "line/optim_world_size_4_rank_3.pt", whole=True)
    optimizer.save("alone")
    assert len(os.listdir("alone")) == 4
    assert_same_weights(optimizer.state_dict("/state/0"), torch.load(saves / "whole.pt"))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("line", RANK.format(3)),
        ("grid", RANK.format(0)),
        ("hub", SHARD.format(2)),
        ("uncoordinated", "__3.metadata"),
        ("uncoordinated", "__1_0.distcp"),
        ("safe", "__1_0.distcp"),
    ],
)
@pytest.mark.parametrize("accident", [os.remove, lambda file: os.truncate(file, 200)])
def test_a_lost_rank_is_named_with_its_tensors(saves, opened, kind, name, accident):
    accident(copy_of(saves, kind) / name)
    with pytest.raises(graftd.FormatError, match=f"{name}.*embed.weight"):
        opened("run")


def test_sharded_tensors_are_refused_by_name(saves, opened):
    with pytest.raises(graftd.Error, match="FSDP 1's ShardedTensors"):
        opened(saves / "older")


def test_an_export_warns_of_plain_tensors_that_differ_by_rank(saves, opened):
    [warning] = opened(saves / "own").export("/", "own.pt")["warnings"]
    assert "different values for /experts," in warning
    assert not opened(saves / "named").export("/", "same.pt")["warnings"]


def test_an_export_warns_of_a_norm_that_is_divided(opened):
    slices = divided(llama() | {"mixer.norm.weight": ((8,), 0)})[1]
    [warning] = opened(consolidated(slices)).export("/", "out.pt")["warnings"]
    assert "different values for /mixer/norm/weight," in warning


def test_a_folder_of_steps_names_the_last(daemon):
    for step in (9, 10):
        os.makedirs(f"run/global_step{step}")
    assert "such as global_step10" in daemon.error("run", "ls")


def test_placeholders_are_not_exported_as_weights(daemon):
    shapes = [{"w": torch.Size((2, 4))}]
    torch.save({"module": {"w": torch.empty(0)}, "param_shapes": shapes}, "rank.pt")
    assert "empty placeholders" in daemon.error("rank.pt", "export", "module", "m.safetensors")
    assert not os.path.exists("m.safetensors")
    assert "only what one rank holds" in daemon.run("rank.pt", "export", "/", "all.pt").stderr


def test_check_names_the_lost_rank_of_a_whole_that_does_not_open(saves, daemon):
    os.remove(copy_of(saves, "line") / RANK.format(2))
    assert RANK.format(2) in daemon.out("--whole", f"run/{RANK.format(0)}", "check", status=1)


def test_a_lost_replica_is_damage_but_the_weights_are_whole(saves, opened):
    os.remove(copy_of(saves, "hybrid") / RANK.format(0))
    assert not opened("run").check()["ok"]
    assert torch.equal(opened("run")["/up/weight"], torch.load(saves / "whole.pt")["up.weight"])


def test_a_rank_of_another_job_is_named(saves, opened):
    shutil.copy(saves / "grid" / RANK.format(2), copy_of(saves, "line"))
    with pytest.raises(graftd.FormatError, match=f"{RANK.format(2)} holds other tensors"):
        opened("run")


@pytest.mark.parametrize(
    ("kind", "name"), [("line", RANK.format(2)), ("uncoordinated", "__2_0.distcp")]
)
def test_check_compares_the_ranks_copies(saves, opened, kind, name):
    flip(copy_of(saves, kind) / name, torch.load(saves / "whole.pt")["up.weight"])
    [finding] = about_ranks(opened("run"))
    assert (finding["severity"], finding["path"]) == ("damage", "/up/weight")
    assert name in finding["message"]


def test_new_values_are_saved_in_each_ranks_dtensors(saves, opened):
    checkpoint = opened(copy_of(saves, "grid"))
    checkpoint["/fc/weight"] = new = torch.arange(56).reshape(8, 7).bfloat16()
    checkpoint["/embed/weight"] = torch.full((33, 6), 3.0)
    checkpoint.set("/step", 8)
    checkpoint.save()
    last = torch.load(f"run/{RANK.format(3)}", weights_only=False)
    assert torch.equal(last["fc.weight"]._local_tensor, new[4:, 4:])
    assert last["head.weight"]._local_tensor.eq(3).all()
    assert last["step"] == 8
    checkpoint.rm("/up")
    with pytest.raises(graftd.UsageError, match=r"/up was removed.*`export / DEST"):
        checkpoint.save()


@pytest.mark.parametrize("kind", ["safe", "uncoordinated"])
def test_a_variant_of_dcp_saves_as_an_ordinary_one(saves, opened, kind):
    checkpoint = opened(copy_of(saves, kind))
    checkpoint.rm("/step")
    if kind == "uncoordinated":
        with pytest.raises(graftd.UsageError, match="each rank wrote its own index"):
            checkpoint.save()
    checkpoint.save(None if kind == "safe" else "new")
    dcp_to_torch_save(checkpoint.file, "back.pt")
    assert_same_weights(torch.load("back.pt"), torch.load(saves / "whole.pt"))


def divided(axes, ranks=2):
    """Random weights, and each rank's slices. `axes` has each one's shape, and its axis or None."""
    torch.manual_seed(0)
    whole = {key: torch.randn(shape) for key, (shape, _) in axes.items()}
    return whole, [
        {
            key: t if axes[key][1] is None else t.chunk(ranks, axes[key][1])[rank].clone()
            for key, t in whole.items()
        }
        for rank in range(ranks)
    ]


def consolidated(slices, **params):
    os.makedirs("run", exist_ok=True)
    for rank, state in enumerate(slices):
        torch.save(state, f"run/consolidated.{rank:02}.pth")
    if params:
        Path("run/params.json").write_text(json.dumps(params))
    return "run"


def llama(embedding_axis=0):
    return {
        "tok_embeddings.weight": ((12, 8), embedding_axis),
        "layers.0.attention.wk.weight": ((4, 8), 0),
        "layers.0.attention.wo.weight": ((8, 8), 1),
        "layers.0.feed_forward.w2.weight": ((8, 16), 1),
        "layers.0.feed_forward.w3.weight": ((16, 8), 0),
        "norm.weight": ((8,), None),
        "output.weight": ((12, 8), 0),
    }


@pytest.mark.parametrize("embedding_axis", [0, 1])
def test_metas_files_join_by_their_names(daemon, opened, embedding_axis):
    whole, slices = divided(llama(embedding_axis), 4)
    key = "layers.0.attention.wk.weight"  # with more ranks than heads, neighbours share one
    for rank, state in enumerate(slices):
        state[key] = whole[key].chunk(2)[rank // 2].clone()
    assert_same_weights(opened(consolidated(slices, dim=8)).state_dict(), whole)
    assert "come from their names" in daemon.run("run", "--private", "ls").stderr
    assert "one rank's file" in daemon.run("run/consolidated.00.pth", "ls").stderr


def test_a_lost_last_rank_shows_by_the_settings_or_is_said_to_be_possible(daemon):
    slices = divided(llama(), 4)[1][:3]
    assert "joined 3 ranks; nothing here says" in daemon.run(consolidated(slices), "ls").stderr
    assert "consolidated.03.pth is missing" in daemon.error(
        "--private", consolidated(slices, dim=8), "ls"
    )


def test_an_unknown_axis_is_not_guessed(daemon, opened):
    whole, slices = divided(llama() | {"mixer.weight": ((4, 4), 1), "gain": ((4,), None)})
    done = daemon.run(consolidated(slices), "export", "/", "out.safetensors")
    assert "single ranks' slices, and not whole tensors: /mixer/weight/0" in done.stderr
    checkpoint = opened("run")
    assert torch.equal(checkpoint["/mixer/weight/1"], slices[1]["mixer.weight"])
    assert torch.equal(checkpoint["/gain"], whole["gain"])


def test_a_config_gives_the_axes(opened):
    axes = {
        "transformer.wte.weight": ((12, 8), 0),
        "transformer.h.0.mlp.c_fc.weight": ((8, 32), 1),
        "transformer.h.0.mlp.c_proj.weight": ((32, 8), 0),
        "transformer.h.0.mlp.c_proj.bias": ((8,), None),
    }
    whole, slices = divided(axes)
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 12}
    config |= {"n_embd": 8, "n_layer": 1, "n_head": 2}
    Path(consolidated(slices), "config.json").write_text(json.dumps(config))
    assert_same_weights(opened("run").state_dict(), whole)


def test_megatrons_files_join_with_the_gate_first_and_save_back(opened):
    whole, slices = divided(
        {
            "layers.0.self_attention.linear_qkv.weight": ((12, 4), 0),
            "layers.0.self_attention.linear_qkv.layer_norm_weight": ((4,), None),
            "layers.0.mlp.linear_fc1.weight": ((12, 4), 0),
            "layers.0.mlp.linear_fc2.weight": ((4, 6), 1),
            "layers.0.mlp.linear_fc2.bias": ((4,), None),
        }
    )
    gate, up = whole[key := "layers.0.mlp.linear_fc1.weight"].chunk(2)
    for rank, state in enumerate(slices):
        state[key] = torch.cat([gate.chunk(2)[rank], up.chunk(2)[rank]])
        os.makedirs(f"run/mp_rank_0{rank}")
        saved = {"args": argparse.Namespace(tensor_model_parallel_size=2), "model": state}
        saved["rng_state"] = torch.full((2,), rank)
        torch.save(saved, f"run/mp_rank_0{rank}/model_optim_rng.pt")
    checkpoint = opened("run/mp_rank_01/model_optim_rng.pt", whole=True)
    assert_same_weights(checkpoint.state_dict("/model"), whole)
    assert not about_ranks(checkpoint)
    checkpoint["/model/layers/0/mlp/linear_fc1/weight"] = torch.cat([torch.zeros(6, 4), up])
    checkpoint.save()
    second = torch.load("run/mp_rank_01/model_optim_rng.pt", weights_only=False)
    assert torch.equal(second["model"][key], torch.cat([torch.zeros(3, 4), up[3:]]))
    assert second["rng_state"].tolist() == [1, 1]
    shutil.rmtree("run/mp_rank_01")
    with pytest.raises(graftd.FormatError, match=r"mp_rank_01/model_optim_rng\.pt is missing"):
        opened("run", private=True)
