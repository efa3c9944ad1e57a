"""Search for the settings under which transformers builds the old model with its layers moved.

The search starts from the usual reading of the settings' names, with implicit patterns written out
as transformers resolves them. It then changes one setting at a time while that removes differences.
"""

import json
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from graftd_daemon.core.limits import MAX_BUILD_SECONDS
from graftd_daemon.models.hf import layer_settings
from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.hf.helper import comparison, meta_model
from graftd_daemon.models.hf.helper.comparison import Difference
from graftd_daemon.models.hf.layer_settings import ABOUT_LAYERS, Config, Place, Settings, at, leaves
from graftd_daemon.models.hf.restack import Moves, Outcome, Restack

_SECONDS = MAX_BUILD_SECONDS / 3  # after which the best settings so far must do
_MOST_BUILDS = 80
_COUNT = re.compile(r"layer|depth|block|num_stages")
_TAP = re.compile(r"(?<!^n)(?<!num)(?<!per)_layer(_id|_idx|_index)?$")


class _Trial(NamedTuple):
    settings: Settings
    differences: list[Difference]
    lengths: dict[str, int]


def _resolved(config: Config) -> Config:
    """Fill in all that a config leaves to defaults and patterns."""
    try:
        full = meta_model.parse_config(json.dumps(config)).to_dict()
    except UnknownArchitectureError:
        raise
    except Exception as error:
        raise UnknownArchitectureError(meta_model.summary(error)) from None
    resolved: Config = json.loads(json.dumps(full, default=str))
    return resolved


class _Search:
    def __init__(self, request: Restack) -> None:
        self._deadline, self._builds = time.monotonic() + _SECONDS, 0
        self._config, self._old = json.loads(request.config), comparison.built(request.config)
        stated = {place: value for place, value in leaves(self._config) if value is not None}
        self._full = layer_settings.with_settings(_resolved(self._config), stated)
        try:
            saved = comparison.built(request.saved_config)
            self._saved = _resolved(json.loads(request.saved_config))
        except UnknownArchitectureError:
            saved, self._saved = self._old, {}
        paths = {comparison.stack_path(self._old, move.stack): move for move in request.moves}
        self._moves = {path: self._as_built(path, move) for path, move in paths.items()}
        self._wanted = comparison.expected(self._old, saved, self._moves)
        self._sections: list[tuple[Place, Moves]] = []

    def _as_built(self, path: str, move: Moves) -> Moves:
        """Leave out layers for predicting further tokens, which are stored but not built."""
        count = self._old.lengths[path]
        extras = [v for place, v in leaves(self._full) if re.search("nextn|mtp", place[-1])]
        if move.old_count == count:
            return move
        sources = [source for source in move.sources if source < count]
        if move.old_count - count in extras and sources == move.sources[: len(sources)]:
            return replace(move, old_count=count, sources=sources)
        raise UnknownArchitectureError(
            f"it gives {move.stack} {count} layers, and there were {move.old_count}"
        )

    def _try(self, settings: Settings) -> _Trial | None:
        self._builds += 1
        config = layer_settings.with_settings(self._config, settings)
        try:
            new = comparison.built(json.dumps(config))
        except UnknownArchitectureError:
            return None
        echoes = [(place[-1], value) for place, value in settings.items()]
        found = comparison.differences(self._wanted, new.traits, self._moves, echoes)
        return _Trial(settings, found, new.lengths)

    @property
    def _is_spent(self) -> bool:
        return self._builds >= _MOST_BUILDS or time.monotonic() > self._deadline

    def _counts(self, path: str, move: Moves) -> Iterator[Settings]:
        """Propose settings that may count a stack's layers, the likeliest first."""
        words = set(re.split(r"[._]", f"{path}.{move.stack}".replace("visual", "vision")))
        words |= {"text"} if words.isdisjoint({"vision", "audio"}) else set()
        found: list[Settings] = []
        for place, value in leaves(self._full):
            if not _COUNT.search(place[-1]):
                continue
            if type(value) is int and value == move.old_count:
                found.append(dict.fromkeys(self._spellings(place), len(move.sources)))
            for number, item in enumerate(value) if layer_settings.is_integers(value) else ():
                if item == move.old_count and len(found) < _MOST_BUILDS:
                    found.append(
                        {place: [*value[:number], len(move.sources), *value[number + 1 :]]}
                    )

        def likelihood(settings: Settings) -> tuple[int, bool]:
            name = "_".join(next(iter(settings)))
            shared = words.intersection(name.split("_")) - {"layers", "layer", "model"}
            return len(shared), name.endswith("num_hidden_layers")

        yield from sorted(found, key=likelihood, reverse=True)
        # A list of the layers' kinds, or of the stages' depths, may be all there is.
        for place, value in leaves(self._full):
            is_about_them = re.search("layer|depths", place[-1])
            if is_about_them and layer_settings.has_item_for_each("", value, move.old_count):
                yield {place: layer_settings.rearranged(value, move.sources)}

    def _spellings(self, place: Place) -> list[Place]:
        """List a setting with the aliases under which the file has it too."""
        section: Any = self._old.model.config
        for name in place[:-1]:
            section = getattr(section, name, None)
        aliases = getattr(section, "attribute_map", {})
        own = aliases.get(place[-1], place[-1])
        names = [name for name in at(self._full, place[:-1]) if aliases.get(name, name) == own]
        return [(*place[:-1], name) for name in names]

    def _usual(self, home: Place, move: Moves) -> Settings:
        section = at(self._full, home)
        new = layer_settings.usual(section, move.old_count, move.sources)
        for name, items in new.items():
            original = at(self._saved, (*home, name))
            if layer_settings.has_item_for_each(name, items, len(move.sources)) and original:
                for number in move.strangers:  # it was moved aside, as in a swap
                    if isinstance(items, list) and move.saved.get(number, 1 << 30) < len(original):
                        items[number] = original[move.saved[number]]
        return {(*home, name): value for name, value in new.items() if value != section[name]}

    def _pinned(self, settings: Settings) -> Settings:
        """Add the defaults that the settings would shift, such as the depth of T5's decoder."""
        try:
            new = _resolved(layer_settings.with_settings(self._config, settings))
        except UnknownArchitectureError:
            return settings
        shifted = {
            place: value
            for place, value in leaves(self._full)
            if type(value) is int and at(self._config, place) is None and at(new, place) != value
        }
        return shifted | settings

    def _starts(self, path: str, move: Moves) -> Iterator[tuple[Place, Settings]]:
        if len(move.sources) == move.old_count:  # find its settings as if it had lost a layer
            move_less = replace(move, sources=list(range(max(move.old_count - 1, 1))))
            for home, settings in self._starts(path, move_less):
                trial = self._try(settings)
                if trial and trial.lengths.get(path) == len(move_less.sources):
                    yield home, self._usual(home, move)
                    break
            yield (), {}
            return
        for count in self._counts(path, move):
            home = next(iter(count))[:-1]
            usual = self._usual(home, move)
            named = {place: v for place, v in usual.items() if ABOUT_LAYERS.search(place[-1])}
            is_staged = layer_settings.is_integers(next(iter(count.values())))
            choices = [{}, usual] if is_staged else [usual, named, {}]
            if count == {(*home, "depths"): usual.get((*home, "depths"))}:  # the stages themselves
                choices = [usual]
            for others in choices:
                yield home, self._pinned(others | count)

    def _counted(self, settings: Settings, path: str, move: Moves) -> _Trial:
        """Extend the settings so that the stack is built with its new length."""
        best: tuple[Place, _Trial] | None = None
        tried = []
        for home, start in self._starts(path, move):
            if start not in tried and not (best and (self._is_spent or best[0] != home)):
                tried.append(start)
                trial = self._try(start | settings)
                is_counted = trial and trial.lengths.get(path) == len(move.sources)
                if trial and is_counted and (not best or _cost(trial) < _cost(best[1])):
                    best = home, trial
            if best and (not best[1].differences or len(move.sources) == move.old_count):
                break
        if best is None:
            raise UnknownArchitectureError(
                f"no setting was found that builds {len(move.sources)} layers in {move.stack}"
            )
        self._sections.append((best[0], move))
        return best[1]

    def _nearby(self) -> Iterator[tuple[Place, Any, Moves]]:
        """List the settings beside each count, and those further out that name its section."""
        for home, move in self._sections:
            for place, value in leaves(self._full):
                is_outer = place[:-1] == home[: len(place) - 1]
                section = home[-1] if home else ""
                is_about_it = section.startswith(place[-1].partition("_")[0])
                if place[:-1] == home or (is_outer and is_about_it):
                    yield place, value, move

    def _alternatives(self, trial: _Trial) -> Iterator[Settings]:
        """Propose other values, one setting at a time."""
        scales = [
            each.wanted / each.found
            for each in trial.differences[:1]
            if isinstance(each.wanted, float) and isinstance(each.found, float) and each.found
        ]
        later: list[Settings] = []
        for place, value, move in self._nearby():
            name, count = place[-1], len(move.sources)
            is_cycle = isinstance(value, list) and value and re.search("layer|types|pattern", name)
            # Where stages have gone, so have their widths, even if a head then does not fit.
            depths = trial.settings.get((*place[:-1], "depths"))
            is_of_stages = isinstance(depths, list) and len(depths) == count != move.old_count
            if place in trial.settings and type(value) is not int and not is_of_stages:
                yield {place: value}
            if layer_settings.holds_numbers(name, value, move.old_count):
                yield from ({place: reading} for reading in _readings(value, move))
            if is_cycle or layer_settings.has_item_for_each(name, value, move.old_count):
                yield {place: layer_settings.rearranged(value, move.sources)}
            elif scales and type(value) in (int, float) and "depth" in name:
                yield {place: trial.settings.get(place, value) * scales[0]}
            elif type(value) is int and ABOUT_LAYERS.search(name) and value <= move.old_count:
                if trial.settings.get(place) == count:
                    continue
                first = sum(source < value for source in move.sources)
                last = sum(source >= move.old_count - value for source in move.sources)
                yield from ({place: number} for number in (first, last))
                later += [{place: number} for number in range(min(count, 8) + 1)]
        yield from later

    def _improved(self, trial: _Trial) -> _Trial:
        tried = [trial.settings]
        while trial.differences:
            for change in self._alternatives(trial):
                settings = self._changed(trial.settings | change)
                if settings not in tried and not self._is_spent:
                    tried.append(settings)
                    if (new := self._try(settings)) and _cost(new) < _cost(trial):
                        trial = new
                        break
            else:
                break
        return trial

    def _changed(self, settings: Settings) -> Settings:
        return {place: v for place, v in settings.items() if v != at(self._config, place)}

    def _with_taps(self, trial: _Trial) -> tuple[_Trial, list[str]]:
        """Renumber the settings that name layers but change no build, and list doubtful ones."""
        doubts = []
        for place, value, move in self._nearby():
            name = place[-1]
            is_one = type(value) is int and bool(_TAP.search(name)) and not name.startswith("num")
            numbers = [value] if is_one else value
            is_backbone = name == "out_indices" and at(self._full, (*place[:-1], "stage_names"))
            if is_backbone or not layer_settings.holds_numbers(name, numbers, move.old_count):
                continue
            readings = [r for r in _readings(numbers, move) if not is_one or len(r) == 1]
            options = [reading[0] for reading in readings] if is_one else readings
            now = trial.settings.get(place, value)
            if options == [now]:
                continue
            shifted = now + 1 if is_one else [number + 1 for number in now] or [0]
            probe = self._try(trial.settings | {place: shifted})
            if probe and probe.differences != trial.differences:
                continue  # builds depend on it, so the search has judged it
            trials = [self._try(trial.settings | {place: option}) for option in options]
            alike = [each for each in trials if each and each.differences == trial.differences]
            if len(alike) == len(options) == 1:
                trial = alike[0]
            elif any(each.settings[place] != now for each in alike):
                spelled = " or ".join(str(each.settings[place]) for each in alike)
                doubts.append(f"{'.'.join(place)} = {now} (was {value}; try {spelled})")
        return trial, doubts

    def run(self) -> Outcome:
        start = _Trial({}, [], {})
        for path, move in self._moves.items():
            start = self._counted(start.settings, path, move)
        best = self._improved(start)
        if _cost(best)[0]:  # a config that is partly right is only harder to put right
            best = start
        best, doubts = self._with_taps(best)
        settings = list(self._changed(best.settings).items())
        return Outcome(settings, comparison.in_brief(best.differences), doubts, not _cost(best)[0])


def _cost(trial: _Trial) -> tuple[int, int]:
    return sum(each.is_of_weights for each in trial.differences), len(trial.differences)


def _readings(numbers: list[int], move: Moves) -> list[list[int]]:
    """List what layer numbers become if they count from 0 or 1, and mark layers or read them."""
    found = [layer_settings.tapped(numbers, move.sources, move.old_count, n) for n in (0, 1)]
    if min(numbers, default=0) >= 0:
        found = [layer_settings.renumbered(numbers, move.sources, n) for n in (0, 1)] + found
    return [reading for n, reading in enumerate(found) if reading not in found[:n]]


def search(request: Restack) -> Outcome:
    return _Search(request).run()
