"""What a PEFT adapter's config and keys mean."""

import re
from itertools import compress
from math import sqrt
from typing import Any, NamedTuple

from graftd_daemon.core import patterns, tree
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree.keys import dotted
from graftd_daemon.core.tree.node import Node
from graftd_protocol.errors import FormatError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

CONFIG_FILE = "adapter_config.json"
_FACTOR = re.compile(r"(.+)\.lora_(?:(A|B)(?:\.\w+)?\.weight|embedding_(A|B)(?:\.\w+)?)")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)\.")
# Settings under which the update is not `scale * B @ A`, or the base is not the one on disk.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "LoRA with a bias",
    "layer_replication": "LoRA with replicated layers",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "LoRA with trainable tokens",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")

Located = tuple[Path, Tensor]


class Factors(NamedTuple):
    a: Located
    b: Located
    scale: float
    is_embedding: bool


class Adapter(NamedTuple):
    """An adapter's tensors, under the base model's keys. `whole` tensors replace the base's."""

    factors: dict[str, Factors]
    whole: dict[str, Located]
    transposed: bool
    stabilised: bool
    trained_apart: list[str]  # of `whole`: copies that were trained, and so lost any tie


def _require_plain_lora(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise UsageError(f"the adapter is of the kind {kind}, and only LoRA can be merged")
    for setting, name in _UNSUPPORTED.items():
        if config.get(setting):
            raise UsageError(f"the adapter is {name} ({setting}), which graftd cannot merge")
    if (start := str(config.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        raise UsageError(
            f"the adapter was initialised by {start}, which changes the base model's weights; "
            "have PEFT convert it to plain LoRA first"
        )


def _settings(config: dict[str, Any], name: str, overrides: str, modules: list[str]) -> list[float]:
    """A setting for each module. As in PEFT, the first pattern that matches overrides it."""
    try:
        chosen = dict.fromkeys(modules, config[name])
        for key, value in dict(config.get(overrides) or {}).items():
            hits = patterns.fullmatch(rf"(.*\.)?({key})", modules)
            chosen |= dict.fromkeys(compress(modules, hits), value)
            modules = [module for module, hit in zip(modules, hits, strict=True) if not hit]
            if not modules:
                break
        return list(map(float, chosen.values()))
    except patterns.PatternError as error:
        raise FormatError(f"{CONFIG_FILE} has no usable {overrides}: {key!r}: {error}") from None
    except (KeyError, TypeError, ValueError, OverflowError):
        raise FormatError(f"{CONFIG_FILE} has no usable {name} or {overrides}") from None


def read(root: Node, config: dict[str, Any], file: str) -> Adapter:
    """Sort an adapter's tensors into low-rank factors and whole tensors."""
    _require_plain_lora(config)
    whole: dict[str, Located] = {}
    halves: dict[str, dict[str, Located]] = {}
    embeddings, unknown = set(), []
    for path, tensor in tree.tensors(root):
        key = dotted(root, path).removeprefix("base_model.model.")
        located = path, require_dense(tensor, path)
        if found := _FACTOR.fullmatch(key):
            if halves.setdefault(found[1], {}).setdefault(found[2] or found[3], located) != located:
                unknown.append(key)
            if found[3]:
                embeddings.add(found[1])
        elif "lora_" in key:
            unknown.append(key)
        elif ".original_module." not in key:  # the untrained twin of a module that was saved whole
            whole[_WRAPPER.sub(".", key)] = located
    unknown += [f"{module}.lora_{next(iter(h))}" for module, h in halves.items() if len(h) < 2]
    if unknown:
        raise UsageError(f"the adapter has keys that a merge would not use: {listed(unknown)}")
    if not halves:
        raise UsageError(f"{file} holds no LoRA weights")
    factors = {}
    ranks = _settings(config, "r", "rank_pattern", list(halves))
    alphas = _settings(config, "lora_alpha", "alpha_pattern", list(halves))
    for (module, half), rank, alpha in zip(halves.items(), ranks, alphas, strict=True):
        shapes = [list(half[side][1].shape) for side in "AB"]
        if rank < 1 or shapes[0][:1] != [rank] or shapes[1][1:2] != [rank] or not shapes[0][1:]:
            raise FormatError(
                f"the adapter's config gives {module} rank {rank:g}, and its factors are "
                f"{shapes[0]} and {shapes[1]}"
            )
        scale = alpha / (sqrt(rank) if config.get("use_rslora") else rank)
        factors[f"{module}.weight"] = Factors(half["A"], half["B"], scale, module in embeddings)
    saved = () if config.get("ensure_weight_tying") else config.get("modules_to_save") or ()
    apart = [key for key in whole if any(f".{name}." in f".{key}" for name in saved)]
    flags = bool(config.get("fan_in_fan_out")), bool(config.get("use_rslora"))
    return Adapter(factors, whole, *flags, apart)
