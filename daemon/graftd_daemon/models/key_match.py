"""Which of a checkpoint's unexpected keys are a model's missing ones under another name."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from graftd_daemon.core.tensor.tensor import Shape
from graftd_daemon.core.tree.node import natural

Key = tuple[str, ...]
Shapes = dict[Key, Shape]

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


class Pairing(NamedTuple):
    old: Key
    new: Key
    sure: bool
    reason: str


def _numbers(key: Key) -> tuple[str, ...]:
    return tuple(re.findall("[0-9]+", ".".join(key)))


def _by_numbers(keys: list[Key]) -> dict[tuple[str, ...], list[Key]]:
    found: dict[tuple[str, ...], list[Key]] = {}
    for key in keys:
        found.setdefault(_numbers(key), []).append(key)
    return found


def _in_order(keys: list[Key]) -> list[Key]:
    """The keys as stored, unless their format sorted them, which puts layer 10 before layer 2."""
    is_sorted = keys in (sorted(keys), sorted(keys, key=".".join))
    return sorted(keys, key=lambda key: natural(".".join(key))) if is_sorted else keys


def _modern(key: Key) -> Key:
    return (*key[:-1], _OLD_NAMES.get(key[-1], key[-1]))


def _substitution(old: Key, new: Key) -> tuple[Key, Key]:
    """The two keys without the ending that they share."""
    old, new = _modern(old), _modern(new)
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    return old, new


class _Matcher:
    def __init__(self, unexpected: Shapes, missing: Shapes) -> None:
        self.unexpected, self.missing = dict(unexpected), dict(missing)
        self.pairings: list[Pairing] = []

    def accept(self, old: Key, new: Key, sure: bool, reason: str) -> None:
        del self.unexpected[old], self.missing[new]
        self.pairings.append(Pairing(old, new, sure, reason))

    def grouped(self, trait: Callable[[Key, Shape], Hashable]) -> list[tuple[list[Key], list[Key]]]:
        groups: dict[Hashable, tuple[list[Key], list[Key]]] = {}
        for side, shapes in enumerate((self.unexpected, self.missing)):
            for key, shape in shapes.items():
                groups.setdefault(trait(key, shape), ([], []))[side].append(key)
        return list(groups.values())

    def by_numbers(self, trait: Callable[[Key, Shape], Hashable], reason: str) -> None:
        """Among keys of one trait, pair those that alone have their numbers."""
        for olds, news in self.grouped(trait):
            own, theirs = _by_numbers(olds), _by_numbers(news)
            # Dense_1 is not fc1 where one side counts from 0 and the other from 1.
            if own.keys() <= theirs.keys() or theirs.keys() <= own.keys():
                for numbers, keys in own.items():
                    if len(keys) == len(theirs.get(numbers, ())) == 1:
                        self.accept(keys[0], theirs[numbers][0], True, reason)

    def by_prefix(self) -> None:
        """Pair keys of one shape that differ only by a prefix, if they have no rival."""
        longer: list[tuple[Key, Key]] = []
        for key, shape in self.unexpected.items():
            longer += [
                (key, key[n:]) for n in range(len(key)) if self.missing.get(key[n:]) == shape
            ]
        for key, shape in self.missing.items():
            ends = (key[n:] for n in range(len(key)))
            longer += [(end, key) for end in ends if self.unexpected.get(end) == shape]
        longer = [pair for pair in longer if _numbers(pair[0]) == _numbers(pair[1])]
        self.accept_unrivalled(longer, "the prefix differs")

    def by_example(self) -> None:
        """Repeat the accepted renames on other keys, of any shape: a new head is still the head."""
        rules = {_substitution(pairing.old, pairing.new) for pairing in self.pairings}
        replacements: dict[Key, list[Key]] = {}
        for old, new in rules:
            replacements.setdefault(old, []).append(new)
        found = [
            (key, new + key[n:])
            for key in self.unexpected
            for n in range(len(key))
            for new in replacements.get(key[:n], ())
            if new + key[n:] in self.missing
        ]
        self.accept_unrivalled(list(dict.fromkeys(found)), "like its neighbours")

    def accept_unrivalled(self, pairs: list[tuple[Key, Key]], reason: str) -> None:
        olds, news = (Counter(pair[side] for pair in pairs) for side in (0, 1))
        for old, new in pairs:
            if olds[old] == news[new] == 1:
                self.accept(old, new, True, reason)


def _doubted(
    pairings: list[Pairing], trusted: set[tuple[Key, Key]], is_partial: bool
) -> list[Pairing]:
    """Mark as unsure the pairings that rest on one layer's shape or join siblings' names."""
    rules = [_substitution(pairing.old, pairing.new) for pairing in pairings]
    support, result = Counter(rules), []
    for pairing, rule in zip(pairings, rules, strict=True):
        old, new = (key[-1] if key else "" for key in rule)
        are_siblings = len(old) == len(new) and sum(map(str.__ne__, old, new)) == 1
        is_thin = rule not in trusted and (are_siblings or (is_partial and support[rule] <= 2))
        result.append(pairing._replace(sure=False) if is_thin else pairing)
    return result


def pair_up(unexpected: Shapes, missing: Shapes) -> list[Pairing]:
    """Pair unexpected keys with missing ones. A sure pair has no rival, and keeps numbers."""
    matcher = _Matcher(unexpected, missing)
    matcher.by_prefix()
    by_prefix = {_substitution(pairing.old, pairing.new) for pairing in matcher.pairings}
    matcher.by_example()
    for length in range(max(map(len, unexpected), default=0), 0, -1):

        def ending(key: Key, shape: Shape, length: int = length) -> Hashable:
            # A lone vector of some width says too little to go by its last name alone.
            is_telling = length > 1 or len(shape) > 1
            return (_modern(key)[-length:], shape) if is_telling else object()

        matcher.by_numbers(ending, "only it has this shape and ending")
        matcher.by_example()
    for olds, news in matcher.grouped(lambda key, shape: (_modern(key)[-1], shape)):
        if len(olds) == len(news):
            for old, new in zip(_in_order(olds), _in_order(news), strict=True):
                matcher.accept(old, new, False, "the same shape, in the same order")
    return _doubted(matcher.pairings, by_prefix, bool(matcher.unexpected and matcher.missing))
