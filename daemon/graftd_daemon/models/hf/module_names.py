"""Layer numbers outside a model's own settings: in module names, patterns, heads and adapters."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.hf import layer_settings, settings
from graftd_daemon.models.layer_stacks import Restack
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed


class _Renamer:
    """Rewrites the names in a JSON value that lie in one stack, and collects what it cannot."""

    def __init__(self, change: Restack, rivals: list[Path]) -> None:
        self._change = change
        self._rivals = rivals  # other stacks with the same last name
        self.stale: list[str] = []
        last = re.escape(change.stack[-1])
        self._numbered = re.compile(rf"((?:\w+\\?\.)*)(?<!\w){last}(\\?\.)(\d+)(?=$|\\?\.|\$)")
        # A pattern that picks layers by their digits, such as `layers\.(0|1)` or `layers.[0-3]`.
        self._picks = re.compile(rf"(?<!\w){last}\\?\.(?!\[0-9\][+*])[(\[?:!]*\d")

    def _stacks(self, found: re.Match[str]) -> list[Path]:
        """List the stacks that a name can mean, since it may lack or add leading segments."""
        named = (*re.findall(r"\w+", found[1]), self._change.stack[-1])
        stacks = [self._change.stack, *self._rivals]
        exact = [stack for stack in stacks if stack == named]
        own = [name for name in named if name not in ("model", "base_model")]
        return exact or [stack for stack in stacks if set(own) <= set(stack)]

    def names(self, text: str) -> list[str]:
        """Give a name's successors: none if its layer is gone, and several if it was copied."""
        found = list(self._numbered.finditer(text))
        picks = len(self._picks.findall(text))
        if not picks or (
            len(found) == picks == 1 and self._change.stack not in self._stacks(found[0])
        ):
            return [text]
        if len(found) != 1 or picks != 1 or self._stacks(found[0])[1:]:
            self.stale.append(text)
            return [text]
        start, end = found[0].span(3)
        numbers = self._change.places_of(int(found[0][3]))
        return [f"{text[:start]}{number}{text[end:]}" for number in numbers]

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {new: self.value(v) for key, v in value.items() for new in self.names(str(key))}
        if isinstance(value, list):
            groups = (self.names(v) if isinstance(v, str) else [self.value(v)] for v in value)
            return [item for group in groups for item in group]
        if isinstance(value, str) and len(names := self.names(value)) != 1:
            self.stale.append(value)
            return value
        return names[0] if isinstance(value, str) else value


def _numbers(entry: str, config: dict[str, Any], change: Restack, is_alone: bool) -> dict[str, Any]:
    """Renumber the settings of generation and of adapters that give layers by number alone."""
    new, heads = dict[str, Any](), config.get("alignment_heads")
    if "decoder" in change.stack and isinstance(heads, list):
        pairs = [pair for pair in heads if layer_settings.is_integers(pair) and len(pair) == 2]
        if pairs == heads:
            moved = [[now, head] for was, head in pairs for now in change.places_of(was)]
            new["alignment_heads"] = moved
            if pairs and not moved:
                progress.warn("no alignment head is left, so the times of words cannot be found")
    chosen = config.get("layers_to_transform")
    chosen = [chosen] if type(chosen) is int else chosen
    if entry == settings.ADAPTER_CONFIG and chosen and layer_settings.is_integers(chosen):
        if is_alone:
            new["layers_to_transform"] = sorted(n for was in chosen for n in change.places_of(was))
        else:
            progress.warn(f"layers_to_transform is left as {chosen}, since other stacks use it too")
    for name in ("layer_replication", "dola_layers", "assistant_early_exit"):
        if config.get(name) and not isinstance(config[name], str):
            progress.warn(f"{name} in {settings.FILES[entry]} still has the old layer numbers")
    return new


def updates(root: Node, change: Restack, namesakes: list[Path]) -> Iterator[tuple[Path, Any]]:
    """List the settings that follow a stack's layers, and warn of those that cannot."""
    rivals = [stack for stack in namesakes if stack != change.stack]
    for entry, file in settings.FILES.items():
        config, renamer = None, _Renamer(change, rivals)
        with suppress(keys.NotLiteralError):
            config = settings.value_of(root, entry) if entry != settings.TOKENIZER_CONFIG else None
        if not config:
            continue
        new = renamer.value(config) | _numbers(entry, config, change, not rivals)
        for name, value in config.items():
            yield from _differing((entry, name), value, new.get(name, value))
        if renamer.stale:
            stale = paths.printable(listed(renamer.stale, 4))
            progress.warn(f"{file} still picks layers by their old numbers in {stale}; `set` that")


def _differing(path: Path, old: Any, new: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(old, dict) and old.keys() == new.keys():
        for name in old:
            yield from _differing((*path, name), old[name], new[name])
    elif repr(old) != repr(new):  # NaN equals nothing
        yield path, new
