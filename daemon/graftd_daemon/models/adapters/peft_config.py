"""What a PEFT adapter's config means."""

import re
from collections.abc import Iterable
from itertools import compress
from math import isfinite, sqrt
from typing import Any

import msgspec

from graftd_daemon.core import patterns
from graftd_protocol.errors import FormatError, UsageError

FILE = "adapter_config.json"
# Settings that only training reads, or that name things. Any other that is set is refused.
_IGNORED = {
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("task_type", "inference_mode", "lora_dropout", "bias", "layers_pattern", "merge_weights"),
    *("megatron_config", "megatron_core", "runtime_config", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("modules_to_tie", "target_modules_to_tie"),
}
_VARIANTS = {
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "LoRA with replicated layers",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class Config(msgspec.Struct, frozen=True):
    """The settings that bear on a merge, under PEFT's names."""

    r: int
    lora_alpha: float
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    use_dora: bool | None = False
    lora_bias: bool | None = False
    fan_in_fan_out: bool | None = False
    ensure_weight_tying: bool | None = False
    init_lora_weights: bool | str | None = True
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    peft_version: str | None = None

    def ranks_and_scales(self, names: list[str]) -> list[tuple[int, float]]:
        """The rank and the scale of each of these modules or parameters."""
        ranks = _overridden(self.r, self.rank_pattern, "rank_pattern", names)
        alphas = _overridden(self.lora_alpha, self.alpha_pattern, "alpha_pattern", names)
        if min(ranks) < 1 or not all(map(isfinite, alphas)):
            raise FormatError(f"{FILE} has no usable r or lora_alpha")
        return [
            (rank, alpha / (sqrt(rank) if self.use_rslora else rank))
            for rank, alpha in zip(ranks, alphas, strict=True)
        ]

    def targets(self, modules: list[str]) -> list[str]:
        """The modules that PEFT would give a LoRA."""
        spared = set(_chosen(self.exclude_modules, "exclude_modules", modules))
        found = _chosen(self.target_modules, "target_modules", modules)
        layers = self.layers_to_transform
        numbers = {f".{n}." for n in ([layers] if isinstance(layers, int) else layers or ())}
        return [
            module
            for module in found
            if module not in spared and not self.is_saved_whole(module)
            if not numbers or not numbers.isdisjoint(re.findall(r"\.\d+\.", module)[:1])
        ]

    def is_saved_whole(self, key: str) -> bool:
        return any(f".{name}." in f".{key}." for name in self.modules_to_save or ())

    def token_indices(self, module: str) -> list[int]:
        given = self.trainable_token_indices
        if isinstance(given, dict):
            return next((own for name, own in given.items() if module.endswith(name)), [])
        return given or []


def is_among(name: str, endings: Iterable[str] | None) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


def _matches(pattern: str, setting: str, names: list[str]) -> list[bool]:
    try:
        return patterns.fullmatch(pattern, names)
    except patterns.PatternError as error:
        raise FormatError(f"{FILE} has no usable {setting}: {pattern!r}: {error}") from None


def _chosen(choice: str | list[str] | None, setting: str, names: list[str]) -> list[str]:
    if isinstance(choice, str):
        return list(compress(names, _matches(choice, setting, names)))
    return [name for name in names if is_among(name, choice)]


def _overridden(
    usual: Any, overrides: dict[str, Any] | None, setting: str, names: list[str]
) -> list[Any]:
    """A setting for each name. As in PEFT, the first pattern that matches overrides it."""
    chosen: dict[str, Any] = {}
    for key, value in (overrides or {}).items():
        if left := [name for name in names if name not in chosen]:
            hits = _matches(rf"(.*\.)?({key})", setting, left)
            chosen |= dict.fromkeys(compress(left, hits), value)
    return [chosen.get(name, usual) for name in names]


def parse(fields: dict[str, Any]) -> Config:
    """Check a config, and refuse by name whatever graftd has not verified against PEFT."""
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise UsageError(f"the adapter's peft_type is {kind!r}, and only 'LORA' can be merged")
    for setting, value in fields.items():
        if value and setting in _VARIANTS:
            name = _VARIANTS[setting]
            raise UsageError(f"the adapter is {name} ({setting}), which graftd cannot merge")
        if value and setting not in _IGNORED and setting not in Config.__struct_fields__:
            raise UsageError(
                f"the adapter sets {setting}, which graftd has not verified against PEFT; if that "
                "has no bearing on a merge, remove it from the adapter's config"
            )
    if (start := str(fields.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        raise UsageError(
            f"the adapter was initialised by {start}, which changes the base model's weights; "
            "have PEFT convert it to plain LoRA first"
        )
    if start not in _PLAIN_STARTS:
        raise UsageError(f"the adapter has init_lora_weights={start}, which graftd does not know")
    try:
        return msgspec.convert(fields, Config, strict=False)
    except msgspec.ValidationError as error:
        raise FormatError(f"{FILE} is not usable: {error}") from None
