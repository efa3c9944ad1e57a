"""A config's model, built on the meta device: it has shapes and settings, and no values."""

import json
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, MODEL_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.utils.generic import ContextManagers

from graftd_daemon.models.hf.architecture import BadConfigError, UnknownArchitectureError

# These choose code to run, or how to store weights, and not which weights there are.
_DROPPED = {"auto_map", "quantization_config", "fusion_config", "trust_remote_code"}


def parse_config(text: str) -> PreTrainedConfig:
    """Turn the JSON of a `config.json` into the config class that transformers has for it."""
    fields = json.loads(text, object_hook=_without_code)
    kind = fields.get("model_type")
    if not isinstance(kind, str):
        raise UnknownArchitectureError("the config has no `model_type`")
    if kind not in CONFIG_MAPPING:
        version = transformers.__version__
        raise UnknownArchitectureError(f"transformers {version} does not know `{kind}`")
    config_class: Any = CONFIG_MAPPING[kind]
    config: PreTrainedConfig = config_class.from_dict(config_class._decode_special_floats(fields))
    return config


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if name not in _DROPPED and not name.endswith("_implementation")
    }


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that the config names, or the base model of its type if it names none."""
    if not config.architectures:
        if type(config) not in MODEL_MAPPING:
            raise UnknownArchitectureError("the config has no `architectures`")
        found: Any = MODEL_MAPPING[type(config)]
        base: type[PreTrainedModel] = found[0] if isinstance(found, tuple | list) else found
        return base
    name = config.architectures[0]
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        version = transformers.__version__
        raise UnknownArchitectureError(f"transformers {version} has no model class `{name}`")
    if config.extra_files:
        raise UnknownArchitectureError(f"`{name}` keeps some of its weights in further files")
    if found.config_class is not type(config) and not _is_auto_class(name, config.model_type):
        raise UnknownArchitectureError(f"`{name}` is not a model of the type `{config.model_type}`")
    return found


def _is_auto_class(name: str, kind: str) -> bool:
    """Whether an `AutoModel` loads this type with this class. A few types borrow another's."""
    tables = (table for title, table in vars(modeling_auto).items() if title.endswith("_NAMES"))
    return any(table.get(kind) == name for table in tables)


def build(text: str) -> Any:
    """Build the model as `from_pretrained` does before it loads weights, so with none tied."""
    try:
        config = parse_config(text)
        kind: Any = model_class(config)
        contexts = kind.get_init_context(torch.float32, False, False, False)
        with ContextManagers(contexts):
            return kind(config).eval()
    except UnknownArchitectureError:
        raise
    except Exception as error:
        # A missing package, the network, or memory is this machine's lack and not the config's.
        is_lack = isinstance(error, ImportError | OSError | MemoryError) or "allocate" in str(error)
        failure = UnknownArchitectureError if is_lack else BadConfigError
        raise failure(f"transformers cannot build it: {summary(error)}") from None


def summary(error: BaseException) -> str:
    error = error.__cause__ or error  # a config's validation wraps the error that says why
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(": ")
