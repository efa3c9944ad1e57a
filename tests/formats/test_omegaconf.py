"""A pickled OmegaConf config reads and edits as a mapping, judged by OmegaConf."""

import dataclasses

import pytest
import torch
from omegaconf import OmegaConf

PLAIN = {
    "lr": 0.1,
    "net": {"width": 4, "sizes": [1, {"a": 2}]},
    "twice": "${lr}",
    "a.b": None,
    3: 4,
}


@dataclasses.dataclass
class Schema:
    depth: int = 2
    tags: list[str] | None = None


@pytest.fixture
def checkpoint(opened):
    torch.save({"hp": OmegaConf.create(PLAIN), "typed": OmegaConf.structured(Schema)}, "a.ckpt")
    return opened("a.ckpt")


def saved(checkpoint, name="hp"):
    assert checkpoint.save()["warnings"] == []
    return torch.load("a.ckpt", weights_only=False)[name]


def test_it_reads_as_a_mapping(checkpoint):
    assert checkpoint["hp"] == PLAIN
    assert checkpoint["typed"] == {"depth": 2, "tags": None}
    assert OmegaConf.to_container(saved(checkpoint)) == PLAIN


def test_edits_reach_the_real_lookup(checkpoint):
    checkpoint.set("hp/lr", 0.5)
    checkpoint.set("hp/new", {"list": [1, "${lr}"], "near": "${..lr}"})
    checkpoint.rm(["hp/net/sizes/0"])
    checkpoint.mv(["hp/net"], "hp/model")
    checkpoint.cp(["hp/model"], "hp/other")
    checkpoint.set("hp/other/width", 8)
    assert not any("_content" in each["path"] for each in checkpoint.diff()["differences"])
    config = saved(checkpoint)
    assert (config.lr, config["lr"], config.twice, config.new.near) == (0.5,) * 4
    assert list(config.new.list) == [1, 0.5]
    assert config.model == {"width": 4, "sizes": [{"a": 2}]}
    assert (config.other.width, "net" in config) == (8, False)
    assert config.other.sizes[0]._get_full_key("a") == "other.sizes[0].a"
    assert OmegaConf.merge(config, {"new": {"list": [3]}}).new.list == [3]


def test_an_export_for_the_safe_loader_has_plain_values(checkpoint):
    checkpoint.export("hp", "plain.pt", weights_only=True)
    assert torch.load("plain.pt") == PLAIN


def test_a_schema_is_kept(checkpoint):
    checkpoint.set("typed/depth", 5)
    checkpoint.set("typed/tags", ["a"])
    assert OmegaConf.to_object(saved(checkpoint, "typed")) == Schema(5, ["a"])


def test_the_paths_of_its_internals_still_work(checkpoint):
    checkpoint.set("hp/_content/net/_content/width/_val", 9)
    checkpoint.set("hp/lr", 0.5)
    config = saved(checkpoint)
    assert (config.net.width, config.lr) == (9, 0.5)
