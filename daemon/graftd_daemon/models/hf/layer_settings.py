"""How a config's settings that speak of layers read once those layers have moved.

These are readings by name alone. With transformers they are proposals, which a build then judges.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Config = dict[str, Any]
Place = tuple[str, ...]  # of a setting in nested configs
Settings = dict[Place, Any]

ABOUT_LAYERS = re.compile(
    r"layer(?!_?norm)|block(?!_size)|depth|dense|period|offset|interval|every|pattern|freq|step"
)
# Lists that may happen to be as long as the model is deep.
_NOT_PER_LAYER = re.compile(r"architectures|token|conv_|label|image|out_|stage_|rope_s")
_NUMBERS = re.compile(r"(layer|block)s?(_(ids?|idx|index))?$|indices|indexes|idxs")
_FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers")


def leaves(config: Config, home: Place = ()) -> Iterator[tuple[Place, Any]]:
    """List every setting, including those in nested configs."""
    for name, value in config.items():
        if isinstance(value, dict) and value and not any(map(str.isdecimal, map(str, value))):
            yield from leaves(value, (*home, name))
        else:
            yield (*home, name), value


def at(config: Any, place: Place) -> Any:
    for step in place:
        try:
            config = config[step]
        except (LookupError, TypeError):
            return None
    return config


def with_settings(config: Config, settings: Mapping[Place, Any]) -> Config:
    result = copy.deepcopy(config)
    for place, value in settings.items():
        holder: Any = result
        for step in place[:-1]:
            if holder.get(step) is None:
                holder[step] = {}
            holder = holder[step]
        holder[place[-1]] = value
    return result


def is_integers(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def holds_numbers(name: str, value: object, count: int) -> bool:
    """Whether a setting lists some layers by number, as against having an item for each."""
    if not (isinstance(value, list) and is_integers(value) and _NUMBERS.search(name)):
        return False
    is_distinct = len(set(value)) == len(value) and all(abs(number) <= count for number in value)
    return is_distinct and not re.search(r"^num_|per_|token", name)


def renumbered(numbers: list[int], sources: Sequence[int], first: int = 0) -> list[int]:
    """Give the new numbers of the layers in a list, which are counted from `first`."""
    return [now for now, was in enumerate(sources, first) if was + first in numbers]


def tapped(numbers: list[int], sources: Sequence[int], count: int, first: int) -> list[int]:
    """Give the new numbers of layers whose outputs are read. A lost one gives way to the last."""

    def place(number: int) -> int:
        old = number - first if number >= 0 else count + number
        earlier = [(was, now) for now, was in enumerate(sources) if was <= old]
        new = max(earlier)[1] if earlier else -1
        return max(new + first, 0) if number >= 0 else new - len(sources)

    return list(map(place, numbers))


def has_item_for_each(name: str, value: object, count: int) -> bool:
    is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in name)
    return is_sequence and len(value) == count  # type: ignore[arg-type]


def rearranged(value: Any, sources: Sequence[int]) -> Any:
    items = [value[source % len(value)] for source in sources]
    return "".join(items) if isinstance(value, str) else items


def usual(section: Config, count: int, sources: Sequence[int]) -> Config:
    """Give the usual reading of one config's settings, for a stack that had `count` layers."""
    new: Config = {}
    for name, value in section.items():
        if name in _FIRST_LAYERS and type(value) is int and value <= count:
            new[name] = sum(source < value for source in sources)
        elif _NOT_PER_LAYER.search(name):
            continue
        elif holds_numbers(name, value, count):
            new[name] = renumbered(value, sources)
        elif has_item_for_each(name, value, count):
            new[name] = rearranged(value, sources)
        elif isinstance(value, dict) and "layer" in name and all(str(n).isdecimal() for n in value):
            old = {int(number): item for number, item in value.items()}
            new[name] = {str(now): old[was] for now, was in enumerate(sources) if was in old}
    if "attention_layers" in new and "attention_types" in section:  # GPT-Neo says it twice
        new["attention_types"] = [[new["attention_layers"], 1]]
    if section.get("stage_names") == _stages(count):  # a backbone whose stages are its layers
        new["stage_names"] = names = _stages(len(sources))
        if is_integers(taps := section.get("out_indices")):
            new["out_indices"] = taps = list(dict.fromkeys(tapped(taps or [], sources, count, 1)))
            new["out_features"] = [names[tap] for tap in taps]
    return new


def _stages(count: int) -> list[str]:
    return ["stem", *(f"stage{number + 1}" for number in range(count))]
