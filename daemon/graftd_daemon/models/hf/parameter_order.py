"""The order of a folder's parameters, which a Trainer's optimizer relies on and no file stores."""

import json
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from graftd_daemon.core import tree
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import architecture, settings
from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.hf.helper.process import Request


class Parameter(msgspec.Struct, frozen=True):
    keys: list[str]  # several, if it is stored in pieces, as fused experts are
    shape: tuple[int, ...] | None  # None for an adapter's, which is stored as it is
    group: int | None  # the one that the Trainer gives it, if that is known


class Order(msgspec.Struct, frozen=True):
    name: str  # the model's class
    parameters: list[Parameter]  # those that are stored, as `model.parameters()` gives them


class OfModel(Request[Order], frozen=True):
    config: str
    keys: tuple[str, ...]

    def answer(self, descriptors: Sequence[int]) -> Order:
        from graftd_daemon.models.hf.helper import meta_model, parameters

        return parameters.of_model(meta_model.build(self.config), self.keys)


class OfAdapter(Request[Order], frozen=True):
    base: str  # a folder, or the name of a model in the Hugging Face cache
    keys: tuple[str, ...]

    def answer(self, descriptors: Sequence[int]) -> Order:
        from graftd_daemon.models.hf.helper import meta_model, parameters

        return parameters.of_adapter(meta_model.build(parameters.config_at(self.base)), self.keys)


@lru_cache(maxsize=8)
def _ask(request: OfModel | OfAdapter) -> Order:
    return architecture.ask(request)


def of(root: Node) -> Order:
    """Ask the architecture of a folder's tree, or raise `UnknownArchitectureError`."""
    stored = tuple(".".join(path) for path, _ in tree.tensors(root))
    try:
        adapter, config = (settings.value_of(root, e) for e in (settings.ADAPTER_CONFIG, CONFIG))
        text = json.dumps(config)
    except (keys.NotLiteralError, TypeError):
        raise UnknownArchitectureError("the config holds something that JSON cannot") from None
    if adapter and (not config or any("lora_" in key for key in stored)):
        base = adapter.get("base_model_name_or_path")
        if adapter.get("peft_type") != "LORA":
            raise UnknownArchitectureError("the adapter is not a LoRA")
        if not base or not isinstance(base, str):
            raise UnknownArchitectureError("the adapter's config names no base model")
        return _ask(OfAdapter(base, stored))
    if not config or not isinstance(config.get("model_type"), str):
        raise UnknownArchitectureError("the folder has no config with a `model_type`")
    return _ask(OfModel(text, stored))
