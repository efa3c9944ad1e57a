"""Findings that take only the headers: layer numbers, the config, and the index of shards."""

import re
from collections.abc import Iterator
from typing import Any

from graftd_daemon.core import tree
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.hf.reader import Folder
from graftd_daemon.health import siblings
from graftd_daemon.health.architecture import Verdict
from graftd_daemon.health.findings import Finding, Topic
from graftd_daemon.models import gguf
from graftd_daemon.models.anatomy import (
    LAYER_COUNTS,
    SIDE_COUNTS,
    STACKS,
    TOKEN_TABLES,
    is_head,
)
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

Tensors = list[tuple[Path, AnyTensor]]
Stacks = dict[Path, dict[int, Node]]

_WIDTHS = ("hidden_size", "n_embd", "d_model")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_DAMAGE = re.compile(r"mismatch|will not load|not valid|not a JSON|damaged|truncated|is missing")


def problems(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Turn the oddities that a format noticed as it opened the file into findings."""
    for text in checkpoint.problems:
        if "the index does not" in text:
            yield Finding("damage", "index", text)
        else:
            is_checksum = re.search(r"(CRC|checksum)\w* mismatch", text)
            kind: Topic = "checksum" if is_checksum else "file"
            yield Finding("damage" if _DAMAGE.search(text) else "warning", kind, text)


def shard_index(checkpoint: Checkpoint) -> Iterator[Finding]:
    folder = checkpoint.details
    if not isinstance(folder, Folder) or folder.shard_index is None:
        return
    metadata = folder.shard_index.get("metadata")
    stated = metadata.get("total_size") if isinstance(metadata, dict) else None
    tensors = [tensor for shard in folder.shards for tensor in shard.tensors.values()]
    total = sum(tensor.nbytes for tensor in tensors)
    untied = sum({tensor.tie: tensor.nbytes for tensor in tensors}.values())
    on_disk = sum(shard.file.size for shard in folder.shards)
    if isinstance(stated, int | float) and stated not in (total, untied, on_disk):
        text = f"the index gives total_size as {stated:,} bytes, and the shards hold {total:,}"
        yield Finding("warning", "index", text)


def stacks_in(node: Node, path: Path = ()) -> Stacks:
    """The directories of numbered layers or experts."""
    found: Stacks = {}
    if path and path[-1] in (*STACKS, "experts"):
        numbered = {int(n): c for n, c in node.children.items() if re.fullmatch("[0-9]{1,6}", n)}
        found |= {path: numbered} if numbered else {}
    for name, child in node.children.items():
        if child.children and not child.slot.hidden:
            found |= stacks_in(child, (*path, name))
    return found


def gaps(stacks: Stacks) -> Iterator[Finding]:
    """Find skipped layer numbers. Only whole blocks count, as a Sequential skips activations."""
    for path, layers in stacks.items():
        missing = [str(n) for n in range(min(layers), max(layers)) if n not in layers]
        blocks = (
            any(part.children for part in layer.children.values()) for layer in layers.values()
        )
        if missing and all(blocks):
            text = f"the numbers from {min(layers)} to {max(layers)} skip {listed(missing, 12)}"
            yield Finding("warning", "layers", text, paths.spell(path))


def _stated(config: dict[str, Any], names: tuple[str, ...]) -> tuple[str, int] | None:
    return next(((name, config[name]) for name in names if type(config.get(name)) is int), None)


def _layer_counts(config: dict[str, Any], stacks: Stacks) -> Iterator[Finding]:
    stacks = {path: layers for path, layers in stacks.items() if path[-1] in STACKS}
    sides = {side: {p: s for p, s in stacks.items() if p[-2:-1] == (side,)} for side in SIDE_COUNTS}
    if all(sides.values()) and config.get("is_encoder_decoder"):
        for side, names in SIDE_COUNTS.items():
            usual = "num_layers" in config and config.get("model_type") in ("t5", "mt5", "umt5")
            yield from _layer_count(config, sides[side], (*names, "num_layers") if usual else names)
    else:
        yield from _layer_count(config, stacks, LAYER_COUNTS)


def _layer_count(
    config: dict[str, Any], stacks: Stacks, names: tuple[str, ...]
) -> Iterator[Finding]:
    stated = _stated(config, names)
    if stated is None or not stacks or "depths" in config:
        return
    (name, count), path = stated, max(stacks, key=lambda path: len(stacks[path]))
    if not any(sorted(layers) == list(range(count)) for layers in stacks.values()):
        absent = [str(n) for n in range(min(count, 100_000)) if n not in stacks[path]]
        text = f"the config has {name} = {count}, and here there "
        text += f"{'is' if len(stacks[path]) == 1 else 'are'} {counted(len(stacks[path]), 'layer')}"
        text += f", without {listed(absent, 12)}" if absent else ""
        # Spare layers are ignored by loaders, and some models ship them on purpose.
        yield Finding("damage" if absent else "warning", "config", text, paths.spell(path))


def _sizes(config: dict[str, Any], tensors: Tensors) -> Iterator[Finding]:
    def named(*names: str) -> Tensors:
        return [
            (path, tensor)
            for path, tensor in tensors
            if len(tensor.shape) == 2
            and path[-1:] == ("weight",)
            and path[1:]
            and path[-2] in names
        ]

    tables, words = named(*TOKEN_TABLES), _stated(config, ("vocab_size",))
    if tables and words:
        wrong = [item for item in tables + named("lm_head") if item[1].shape[0] != words[1]]
        if all(item in wrong for item in tables):
            is_certain = len(wrong) == len(tables + named("lm_head"))  # some add special rows
            text = (
                f"the config has vocab_size = {words[1]}, and this has {wrong[0][1].shape[0]} rows"
            )
            yield Finding(
                "damage" if is_certain else "warning", "config", text, paths.spell(wrong[0][0])
            )
        elif heads := [item for item in wrong if item not in tables]:
            rows = heads[0][1].shape[0]
            if rows not in config.values() and "quantization_config" not in config:
                text = f"the config has vocab_size = {words[1]}, and this has {rows} rows"
                yield Finding("damage", "config", text, paths.spell(heads[0][0]))
        is_untied = config.get("tie_word_embeddings") is False
        has_head = "ForCausalLM" in str(config.get("architectures"))
        others = [path for path, t in tensors if words[1] in t.shape or is_head(path)]
        if is_untied and has_head and not wrong and len(others) == len(tables):
            yield Finding("damage", "config", "the config ties no head, and there is none")
    if (inner := _stated(config, ("intermediate_size",))) and "quantization_config" not in config:
        found = [(at, t) for at, t in named("down_proj") if at[-3:-2] == ("mlp",)]
        sizes = {t.shape[1] for _, t in found}
        if found and not any(size * n in config.values() for size in sizes for n in (0.5, 1, 2)):
            text = f"the config has intermediate_size = {inner[1]}, and this has {min(sizes)}"
            yield Finding("warning", "config", text, paths.spell(found[0][0]))
    width = _stated(config, _WIDTHS)
    if tables and width and not any(width[1] in tensor.shape for _, tensor in tensors):
        text = f"the config has {width[0]} = {width[1]}, and no tensor has an axis of that size"
        yield Finding("damage", "config", text)


def against_config(config: dict[str, Any], stacks: Stacks, tensors: Tensors) -> Iterator[Finding]:
    section = config.get("text_config")
    section = section if isinstance(section, dict) else config
    yield from _layer_counts(section, stacks)
    if stated := _stated(section, _EXPERT_COUNTS):
        for path, experts in stacks.items():
            if path[-1] == "experts" and len(experts) < stated[1]:
                text = (
                    f"the config has {stated[0]} = {stated[1]}, and here there are {len(experts)}"
                )
                yield Finding("damage", "config", text, paths.spell(path))
    if section:
        yield from _sizes(section, tensors)


def _block_count(root: Node, stacks: Stacks) -> Iterator[Finding]:
    for path, layers in stacks.items():
        if stated := gguf.block_count(root, path):
            yield from _layer_count(dict([stated]), {path: layers}, stated[:1])


def _routers(root: Node, stacks: Stacks) -> Iterator[Finding]:
    for path, experts in stacks.items():
        for name in ("gate", "router") if path[-1] == "experts" else ():
            router = tree.find(root, at := (*path[:-1], name, "weight"))
            if router and isinstance(router.value, Tensor) and len(router.value.shape) == 2:
                shape = router.value.shape
                if len(experts) < min(shape):
                    text = (
                        f"this router is {list(shape)}, and has {counted(len(experts), 'expert')}"
                    )
                    yield Finding("warning", "layers", text, paths.spell(at))


def _empty_weights(tensors: Tensors) -> Iterator[Finding]:
    for path, tensor in tensors:
        if path[-1:] == ("weight",) and tensor.shape == (0,):
            text = "this weight is empty, as when ZeRO-3 or FSDP saves without gathering"
            yield Finding("damage", "shape", text, paths.spell(path))
        elif path[-1:] == ("weight",) and 0 in tensor.shape:
            text = f"this weight is empty: {list(tensor.shape)}"
            yield Finding("warning", "shape", text, paths.spell(path))


def _by_names(root: Node, config: dict[str, Any], stacks: Stacks) -> list[Finding]:
    """What the usual names of tensors and settings suggest is wrong."""
    tensors = tree.tensors(root)
    return [
        *gaps(stacks),
        *(found for stack in stacks.items() for found in siblings.examine(*stack)),
        *_routers(root, stacks),
        *_empty_weights(tensors),
        *_block_count(root, stacks),
        *against_config(config, stacks, tensors),
    ]


def examine(
    root: Node, checkpoint: Checkpoint, config: dict[str, Any], verdict: Verdict
) -> list[Finding]:
    """Where the architecture is known it decides, and names serve only to explain what it found."""
    findings = [*problems(checkpoint), *shard_index(checkpoint), *verdict.findings]
    if verdict.name is None:
        return findings + _by_names(root, config, stacks_in(root))
    if not verdict.findings and not verdict.unchecked:
        return findings
    stacks = stacks_in(root)
    homes = set(map(paths.spell, stacks))
    for guess in _by_names(root, config, stacks):
        below = [f for f in verdict.findings if f"{f.path}/".startswith(f"{guess.path or ''}/")]
        if below and guess.kind == "layers" and guess.path not in homes:
            continue  # the architecture has named the tensors that set this layer apart
        if below and (guess.kind == "config" or guess.path != below[0].path):
            guess.severity = min(finding.severity for finding in below)  # damage sorts first
            findings.append(guess)
        elif verdict.unchecked and not below and guess.kind == "layers":
            findings.append(guess)
    return findings
