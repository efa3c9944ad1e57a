"""Tell that a file which was opened by itself is only one rank's."""

import os
from math import prod

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats import safetensors
from graftd_daemon.formats.api import Checkpoint, RankPart
from graftd_daemon.formats.torch.ranks import dtensor, files, names
from graftd_daemon.formats.torch.ranks.shard_files import CORNERS
from graftd_daemon.formats.torch.ranks.zero_files import STATE, shapes_in

_WAY = "`graftd --whole` on it opens all the ranks"


def _placeholders(root: Node) -> frozenset[int]:
    """The empty tensors that stage 3 of ZeRO stores in the place of parameters."""
    groups = (*files.items(root, "param_shapes").values(), root.children.get("frozen_param_shapes"))
    if not any(map(shapes_in, groups)):
        return frozenset()
    values = (node.value for node in files.items(root, "module").values())
    return frozenset(v.identity for v in values if isinstance(v, Tensor) and v.shape == (0,))


def _has_slices(checkpoint: Checkpoint) -> bool:
    root, (home, name) = checkpoint.root, os.path.split(checkpoint.path)
    if any(symbol.endswith(".DTensor") for symbol in checkpoint.imports):
        meshes = (dtensor.mesh_of(n)[0] for _, n in tree.walk(root) if dtensor.is_dtensor(n))
        return any(mesh == () or prod(mesh) > 1 for mesh in meshes)
    if name == names.MEGATRON_FILE:
        home, name = os.path.split(home)
    member = names.member(name)
    if member is None or member.kind == "dtensor":
        return False
    if member.kind == "safetensors":
        return CORNERS in (safetensors.metadata_of(root) or {})
    second = member.pattern.replace("*", "1".zfill(member.digits))
    count = files.stated_ranks(root) or 1
    return member.rank > 0 or count > 1 or os.path.exists(os.path.join(home, second))


def part_of_ranks(checkpoint: Checkpoint) -> RankPart | None:
    root, name = checkpoint.root, os.path.basename(checkpoint.path)
    if empty := _placeholders(root):
        what = "its parameters are empty placeholders"
        return RankPart(f"{name} is one rank's file of ZeRO stage 3, and {what}; {_WAY}", empty)
    if tree.find(root, (STATE, "partition_count")):
        return RankPart(f"{name} is one rank's partition of a ZeRO optimizer; {_WAY}")
    if any(symbol.endswith(".ShardedTensor") for symbol in checkpoint.imports):
        return RankPart(f"{name} is one rank's file of ShardedTensors, which graftd cannot join")
    if _has_slices(checkpoint):
        return RankPart(f"{name} is one rank's file, with only its slices of the tensors; {_WAY}")
    if name == names.ZERO_MODEL and files.items(root, "param_shapes"):
        what = "without the float32 weights and the optimizer, from which DeepSpeed resumes"
        return RankPart(
            f"{name} is one file of a ZeRO checkpoint, {what}; {_WAY}", is_partial=False
        )
    return None
