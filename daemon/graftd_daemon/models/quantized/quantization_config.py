"""Keeps a config, and what else describes a model's quantization, in step with its weights."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Put, Remove
from graftd_daemon.core.edits.edit import Edit
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import gguf, typed_values
from graftd_daemon.models.anatomy import CONFIG, is_head
from graftd_daemon.models.hf import settings as hf_settings
from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.hf.linear_layers import LinearLayer, linear_layers
from graftd_daemon.models.quantized.index import groups_under, logical
from graftd_daemon.models.quantized.settings import METADATA, Settings, config_of, settings_at
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed

SKIPPED = "modules_to_not_convert"
_OWN_LISTS = {
    "bitsandbytes": "llm_int8_skip_modules",
    "compressed-tensors": "ignore",
    "modelopt": "ignore",
}
_SYNONYMS = ("ignored_layers", "exclude_modules")  # which vLLM reads first, if they are there
_CACHE_SCALES = re.compile(r"(attn|attention)\.([kv]_proj\.)?(q|k|v|kv|prob)_(scale|zero_point)$")
_COMFY = "_quantization_metadata"
_FILE_TYPES = {"float32": 0, "float16": 1, "Q4_0": 2, "Q8_0": 7, "bfloat16": 32}


def home_of(root: Node, path: Path) -> Path:
    """The nearest directory above a weight that has a config, or else the root."""
    homes = (path[:depth] for depth in range(len(path) - 1, 0, -1))
    return next((home for home in homes if CONFIG in tree.get(root, home).children), ())


def put(edit: Edit, path: Path, value: object) -> None:
    new = from_python(value, separator=None)
    edit.apply(Put(((path, new),), brief(new, 60)))


def layers_of(model: Node) -> list[LinearLayer]:
    """A model's linear layers, by its architecture. Raises `UnknownArchitectureError`."""
    with suppress(keys.NotLiteralError):
        if config := hf_settings.value_of(model, CONFIG):
            return linear_layers(config)
    raise UnknownArchitectureError("there is no config")


def by_key(model: Node) -> dict[str, Path]:
    return {".".join(path): path for path, _ in tree.tensors(model)}


def _plain_modules(model: Node, decoded: list[Path], is_first: bool) -> list[str]:
    """The names that tell a loader of decoded weights.

    The first list takes the place of the loader's own, which has the head, so it must be complete.
    """
    plain = {".".join(at): at for at, t in tree.tensors(logical(model)) if isinstance(t, Tensor)}
    left, names = {".".join(path) for path in decoded}, []
    try:
        layers = layers_of(model)
    except UnknownArchitectureError as error:
        progress.warn(f"the config names modules as they are stored, which is not checked: {error}")
        heads = ["lm_head", *(".".join(at[:-1]) for at in plain.values() if is_head(at))]
        layers, names = [], heads if is_first else []
    present = by_key(logical(model))
    for layer in layers:
        stored = [key for key in layer.stored if key in present]
        is_plain, is_touched = all(key in plain for key in stored), not left.isdisjoint(stored)
        if is_touched and not is_plain:
            raise UsageError(
                f"{layer.name} loads as one module, so decode all of its weights or none"
            )
        if is_touched or (is_first and is_plain and (stored or layer.is_head)):
            names.append(layer.name)
        left.difference_update(stored)
    return [*names, *sorted(key.rpartition(".")[0] for key in left)]


def _skip(edit: Edit, home: Path, place: Path, decoded: list[Path]) -> None:
    model = tree.get(edit.root, home)
    method, config, *_ = settings_at(model, Settings())
    if method == "gptq":  # it has no list, and GPTQModel and vLLM read these exclusions
        names, key = _plain_modules(model, decoded, is_first=False), "dynamic"
        rules = {f"-:{re.escape(name)}$": dict[str, Any]() for name in names}
        old = config.get(key)
        put(edit, (*home, *place, key), rules | (old if isinstance(old, dict) else {}))
    else:
        key = _OWN_LISTS.get(method, SKIPPED)
        names = _plain_modules(model, decoded, is_first=not config.get(key))
        set_skipped(edit, (*home, *place), config, key, [*as_list(config.get(key)), *names])
    said = paths.printable(listed(names))
    if method == "gptq":
        progress.warn(f"the config's {key} now leaves out {said}, which not every loader reads")
    else:
        progress.notice(f"the config's {key} now has {said}")


def as_list(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else []


def set_skipped(
    edit: Edit, place: Path, config: dict[str, Any], key: str, names: Iterable[str]
) -> None:
    new, old = list(dict.fromkeys(names)), as_list(config.get(key))
    put(edit, (*place, key), new)
    for synonym in _SYNONYMS:
        if own := as_list(config.get(synonym)):
            kept = [name for name in own if name in new or name not in old]
            put(edit, (*place, synonym), list(dict.fromkeys([*kept, *new])))


def _follow_metadata(edit: Edit, home: Path, decoded: list[Path], is_plain: bool) -> None:
    """torchao and ComfyUI describe each quantized weight in the file's metadata."""
    settings, table = settings_at(tree.get(edit.root, home), Settings()), (*home, METADATA)
    for key in map(".".join, decoded):
        if '"_tensor_data_names"' in (settings.note(key) or ""):
            put(edit, (*table, key), '{"_type": "Tensor"}')
    if text := settings.note(_COMFY):
        if is_plain:
            edit.apply(Remove(((*table, _COMFY),)))
            return
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            note, gone = json.loads(text), {".".join(path[:-1]) for path in decoded}
            note["layers"] = {k: v for k, v in note["layers"].items() if k not in gone}
            put(edit, (*table, _COMFY), json.dumps(note))


def follow_decoding(edit: Edit, decoded: list[Path]) -> None:
    homes: dict[Path, list[Path]] = {}
    for path in decoded:
        home = home_of(edit.root, path)
        homes.setdefault(home, []).append(path[len(home) :])
    for home, own in homes.items():
        model = tree.get(edit.root, home)
        found, is_plain = config_of(model), not groups_under(edit.root, home)
        _follow_metadata(edit, home, own, is_plain)
        if not is_plain:
            if found:
                _skip(edit, home, found[0], own)
            continue
        spare = [
            path
            for path, _ in tree.tensors(model, home)
            if path[-1] == "scaled_fp8" or (found and _CACHE_SCALES.search(".".join(path)))
        ]
        if spare:
            edit.apply(Remove(tuple(spare)))
            said = f"{counted(len(spare), 'tensor')} that only a quantized model reads"
            progress.notice(f"removed {said}: {listed(list(map(paths.spell, spare)))}")
        if found:
            edit.apply(Remove(((*home, *found[0]),)))
            progress.notice(f"the config follows: {found[0][-1]} is removed")


def follow_file_type(edit: Edit) -> None:
    """GGUF's `general.file_type` names the type that most of the weights have."""
    counts = Counter[str]()
    for _, tensor in tree.tensors(edit.root):
        counts[tensor.dtype] += tensor.count if len(tensor.shape) > 1 else 0
    [(usual, _)] = counts.most_common(1)
    values = {"general.file_type": _FILE_TYPES.get(usual)}
    if "Q8_0" in counts or "Q4_0" in counts:
        values["general.quantization_version"] = 2
    for name, value in values.items():
        if value is not None and value != gguf.setting(edit.root, name):
            new = typed_values.like(tree.find(edit.root, (METADATA, name)), value)
            edit.apply(Put((((METADATA, name), new),), str(value)))
            progress.notice(f"the metadata follows: {name} = {value}")
