"""What llama.cpp expects of a GGUF model: its count of blocks, their lists, and float32 norms."""

import re
from collections.abc import Callable

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Put
from graftd_daemon.core.edits.trail import Trail
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import layer_stacks, typed_values
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_METADATA = "__metadata__"
_COUNTS: dict[Path, str] = {("blk",): "block_count", ("v", "blk"): "vision.block_count"}
_NOT_PER_LAYER = re.compile(r"rope\.dimension_sections|classifier|image_|vision\.")
# From these llama.cpp works out a block's kind by its number, unless they are lists.
_PATTERNS = (
    "attention.sliding_window_pattern",
    "attention.shared_kv_layers",
    "full_attention_interval",
    "interleave_moe_layer_step",
    "moe_every_n_layers",
    "nextn_predict_layers",
    "rescale_every_n_layers",
)
# The matrices that llama.cpp's converter keeps in float32, as it does every vector.
_FLOAT32_MATRICES = re.compile(
    r"(_norm|ffn_gate_inp(_shexp)?|position_embd|token_types|ssm_conv1d\w*|shortconv\.conv"
    r"|time_mix_(first|(decay_)?w[12]|lerp_fused)|posnet\.\d+\.norm[12])\.weight$"
)


def setting(root: Node, name: str) -> object:
    node = tree.find(root, (_METADATA, name))
    try:
        return node and keys.to_python(node)
    except keys.NotLiteralError:
        return None


def block_count(root: Node, stack: Path) -> tuple[str, int] | None:
    """Find the key and value that count a stack. One file of a split model has none."""
    name = f"{setting(root, 'general.architecture')}.{_COUNTS.get(stack)}"
    count, is_whole = setting(root, name), setting(root, "split.count") in (None, 0, 1)
    return (name, count) if type(count) is int and is_whole else None


def needs_float32(path: Path, tensor: AnyTensor) -> bool:
    name = ".".join(path)
    return len(tensor.shape) < 2 or path[-1] != "weight" or bool(_FLOAT32_MATRICES.search(name))


def spared_from_cast(root: Node, found: list[tuple[Path, AnyTensor]], dtype: str) -> set[Path]:
    """Find the tensors that llama.cpp would abort on in another dtype than their float32."""
    if dtype == "float32" or setting(root, "general.architecture") is None:
        return set()
    spared = [at for at, tensor in found if tensor.dtype == "float32" and needs_float32(at, tensor)]
    if spared:
        progress.notice(f"llama.cpp needs float32 for {listed(list(map(paths.spell, spared)))}")
    return set(spared)


def _warn_of_patterns(root: Node, scope: str, sources: list[int]) -> None:
    found = {name: setting(root, scope + name) for name in _PATTERNS}
    names = [scope + name for name, value in found.items() if type(value) is int and value]
    if found[_PATTERNS[0]] is None and setting(root, f"{scope}attention.sliding_window"):
        names.append(f"{scope}attention.sliding_window")
    if names and sources != list(range(len(sources))):
        progress.warn(
            f"llama.cpp may apply {listed(names)} by a block's number, so the blocks that moved "
            "may not run as they did"
        )


def _follow(stack: Path, trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    change, stated = layer_stacks.Restack(trail, root, stack), block_count(root, stack)
    if not change.has_changed:
        return
    if stated is None or stated[1] != change.old_count:
        progress.warn(f"the metadata is left as it is; `set` its count of {paths.spell(stack)}")
        return
    table, scope = root.children[_METADATA], stated[0].removesuffix("block_count")
    change.notice_gaps()
    settings: dict[str, object] = {stated[0]: change.count}
    if type(dense := setting(root, name := f"{scope}leading_dense_block_count")) is int:
        settings[name] = sum(source < dense for source in change.sources)
    _warn_of_patterns(root, scope, change.sources)
    for name in table.children:
        is_own = name.startswith(scope) and not _NOT_PER_LAYER.search(name.removeprefix(scope))
        items = setting(root, name) if is_own else None
        if isinstance(items, list) and len(items) == change.old_count:
            settings[name] = change.rearranged(name, items, setting(trail.saved, name))
    settings = {name: value for name, value in settings.items() if value != setting(root, name)}
    for name, value in settings.items():
        apply(
            Put((((_METADATA, name), typed_values.like(table.children[name], value)),), str(value))
        )
    if settings:
        said = listed([f"{name} = {value}" for name, value in settings.items()])
        progress.notice(f"the metadata follows: {paths.printable(said)}")


def follow(trail: Trail, root: Node, apply: Callable[[Change], Node]) -> None:
    table = root.children.get(_METADATA)
    if table and table is trail.before.children.get(_METADATA):
        for stack in (
            layer_stacks.touched(trail) if "general.architecture" in table.children else ()
        ):
            _follow(stack, trail, root, apply)
