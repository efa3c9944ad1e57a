"""Findings that come from holding a model's keys and shapes against its architecture."""

import glob
import os
from typing import Any, NamedTuple

from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.tensor.tensor import AnyTensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.formats.hf import companions
from graftd_daemon.formats.hf.reader import Folder
from graftd_daemon.health.findings import Finding, Severity
from graftd_daemon.models import quantized
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import architecture
from graftd_daemon.models.hf.architecture import (
    BadConfigError,
    Misfit,
    Shapes,
    UnknownArchitectureError,
)
from graftd_daemon.models.hf.config import config_in
from graftd_protocol import paths
from graftd_protocol.units import counted, listed

_PLAIN = {"float16", "bfloat16", "float32", "float64", "int64", "bool"}
_CONV1D = {"c_attn", "q_attn", "c_proj", "c_fc"}
_DECLARATIONS = ("quantization_config", "compression_config", "quantization")


class Verdict(NamedTuple):
    findings: list[Finding]
    name: str | None = None  # the class that the weights were held against, if any
    unchecked: str | None = None  # a sentence that says what was not held against it, and why


class Weights(NamedTuple):
    shapes: Shapes
    packed: set[str]  # the quantized modules that do not decode, which are left out of `shapes`
    decoded: set[str]  # the keys of those that do, which are in it with the shapes of their values


def config_of(root: Node, checkpoint: Checkpoint) -> dict[str, Any]:
    """The config of the model that these weights are. An adapter's weights are no such model."""
    if _entry(checkpoint).startswith("adapter_"):
        return {}
    if CONFIG in root.children:
        return config_in(root) or {}
    return companions.stored_config(checkpoint) or {}


def _entry(checkpoint: Checkpoint) -> str:
    folder = checkpoint.details
    return folder.entry if isinstance(folder, Folder) else os.path.basename(checkpoint.path)


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _lineage(key: str) -> list[str]:
    """The modules that a key is in: `a` and `a.b` for `a.b.c`."""
    return [key[:at] for at, letter in enumerate(key) if letter == "."]


def _is_packed(key: str, tensor: AnyTensor, config: dict[str, Any]) -> bool:
    if tensor.dtype in _PLAIN or tensor.dtype.startswith("complex"):
        return False
    is_declared = any("quantization" in name for name in config)
    return is_declared or tensor.dtype in dtypes.FLOAT8 or "weight" in key.rpartition(".")[2]


def weights_in(root: Node, config: dict[str, Any]) -> Weights:
    """The keys and shapes that the loader would be given."""
    tensors = {".".join(path): tensor for path, tensor in tree.tensors(quantized.logical(root))}
    decoded = {".".join(at) for at, group in quantized.groups(root).items() if not group.problem}
    packed = {_module(k) for k in tensors.keys() - decoded if _is_packed(k, tensors[k], config)}
    packed = {module for module in packed if packed.isdisjoint(_lineage(module))}
    shapes = {key: t.shape for key, t in tensors.items() if packed.isdisjoint(_lineage(key))}
    return Weights(shapes, packed, decoded)


def _without_packed(found: Misfit, packed: set[str]) -> Misfit:
    """Drop what quantizing explains: packed weights seem missing, and their scales extra."""
    holders = packed | {module for each in packed for module in _lineage(each)}
    excused = {_module(key) for key in found.missing} & holders
    # A packed module under a name that the model lacks could be any of the missing matrices.
    has_strays = any(excused.isdisjoint([each, *_lineage(each)]) for each in packed)
    missing = {
        key: shape
        for key, shape in found.missing.items()
        if _module(key) not in excused and not (has_strays and len(shape) > 1)
    }
    return Misfit(found.name, missing, found.misshapen)


def _without_layouts(found: Misfit, decoded: set[str]) -> tuple[Misfit, set[str]]:
    """Drop what a quantizing loader's own layout explains, and name the modules left unchecked.

    It may split fused experts into linear layers, turn a Conv1D into one, or add scales and biases.
    """
    lacks_experts = any("expert" in key for key in found.missing)
    strays = {_module(key) for key in found.extra if lacks_experts and key in decoded}
    turned = {key for key in decoded if _module(key).rpartition(".")[2] in _CONV1D}
    misshapen = {
        key: wrong
        for key, wrong in found.misshapen.items()
        if not (key in turned and wrong.stored[::-1] == wrong.expected)
    }
    extra = [key for key in found.extra if key.endswith(".weight")]
    return Misfit(found.name, found.missing, misshapen, extra), strays


def _undeclared(root: Node, checkpoint: Checkpoint, config: dict[str, Any]) -> list[Finding]:
    """Find quantized weights that transformers would take for plain ones."""
    groups = quantized.groups(root)
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    if not groups or any(part.get(name) for part in parts for name in _DECLARATIONS):
        return []
    folder = checkpoint.model_folder() or ""
    # AutoGPTQ and ModelOpt have kept their settings in a file of their own, for other loaders.
    is_alone = os.path.isdir(folder) and not glob.glob("*quant*.json", root_dir=folder)
    text = (
        f"it has no quantization_config, so transformers would not decode "
        f"{counted(len(groups), 'quantized weight')}; `dequantize` makes them plain"
    )
    return [Finding("damage" if is_alone else "warning", "config", text, f"/{CONFIG}")]


def _findings(found: Misfit, severity: Severity) -> list[Finding]:
    def at(key: str) -> str:
        return paths.spell(tuple(key.split(".")))

    findings = []
    for key, shape in found.missing.items():
        text = f"missing: {found.name} needs {list(shape)}"
        if key.endswith(architecture.ONLY_FOR_TRAINING):
            findings.append(Finding("warning", "missing", f"{text}, but only to train", at(key)))
        else:
            findings.append(Finding(severity, "missing", text, at(key)))
    for key, wrong in found.misshapen.items():
        text = f"is {list(wrong.stored)}, and {found.name} needs {list(wrong.expected)}"
        if wrong.stored[::-1] == wrong.expected:
            text += ": it is transposed"
        findings.append(Finding(severity, "shape", text, at(key)))
    text = f"extra: {found.name} does not use it"
    return findings + [Finding("warning", "extra", text, at(key)) for key in found.extra]


def _not_checked(reason: object) -> str:
    return f"keys and shapes were not checked against the architecture: {reason}"


def examine(root: Node, checkpoint: Checkpoint) -> Verdict:
    if not (config := config_of(root, checkpoint)):
        is_adapter = _entry(checkpoint).startswith("adapter_")
        if checkpoint.format != "hf":
            return Verdict([])
        reason = "this is an adapter" if is_adapter else "there is no config"
        return Verdict([], None, _not_checked(reason))
    if not (entry := _entry(checkpoint)).startswith(("model", "pytorch_model")):
        return Verdict([], None, _not_checked(f"transformers does not load {entry}"))
    if not isinstance(config.get("model_type"), str):  # known without waiting for the helper
        return Verdict([], None, _not_checked("the config has no `model_type`"))
    weights = weights_in(root, config)
    # A model that comes with code of its own may differ from its namesake in transformers.
    has_code = "auto_map" in config
    try:
        found = architecture.misfit(config, weights.shapes)
    except UnknownArchitectureError as error:
        if isinstance(error, BadConfigError) and not has_code:
            finding = Finding("damage", "config", str(error), f"/{CONFIG}")
            return Verdict([finding], None, _not_checked("the config does not build"))
        return Verdict([], None, _not_checked(error))
    limits = []
    found, odd = _without_layouts(found, weights.decoded) if weights.decoded else (found, set())
    if packed := weights.packed | odd:
        found = _without_packed(found, packed)
        limits.append(f"the shapes of {counted(len(packed), 'quantized module')}")
    if not config.get("architectures"):  # only a base model has a pooler
        missing = {key: shape for key, shape in found.missing.items() if "pooler." not in key}
        found = Misfit(found.name, missing, found.misshapen)
        limits.append("the head, since the config has no `architectures`")
    if has_code and (found.missing or found.misshapen):
        limits.append("the model's own code, which may expect other weights")
    findings = _findings(found, "warning" if has_code else "damage")
    findings += [] if has_code else _undeclared(root, checkpoint, config)
    return Verdict(findings, found.name, f"not checked: {'; '.join(limits)}" if limits else None)


def loader_warning(root: Node, checkpoint: Checkpoint) -> str | None:
    """A sentence that says why transformers would not load this tree whole, if it would not."""
    verdict = examine(root, checkpoint)
    harms = []
    for kind, harm in (
        ("missing", "transformers would fill in random weights for {}, missing here: {}"),
        ("shape", "transformers would refuse {} of the wrong shape: {}"),
    ):
        if found := [str(finding.path) for finding in verdict.findings if finding.kind == kind]:
            harms.append(harm.format(counted(len(found), "tensor"), listed(found)))
    harms += [f"the config is wrong: {f.message}" for f in verdict.findings if f.kind == "config"]
    return paths.printable("; ".join(harms)) or None
