"""Plan new keys, as the framework spells them, as moves."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Move
from graftd_daemon.core.edits.reorder import numbered
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Located, Node
from graftd_daemon.core.values import Container, Scalar
from graftd_protocol import paths
from graftd_protocol.errors import ExistsError, UsageError
from graftd_protocol.paths import Path

# Given keys, each with the character that joins its segments, the new keys.
Renamer = Callable[[list[tuple[str, str]]], list[str]]


def _has_text_key(node: Node) -> bool:
    key = node.slot.key
    return key is None or (isinstance(key.value, Scalar) and isinstance(key.value.value, str))


def _segments(holder: Node, key: str, containers: Collection[str]) -> Path:
    """Split a key into names. `n.x` stays whole beside a container `n`."""
    separator = holder.value.separator if isinstance(holder.value, Container) else None
    if separator is None:
        return (key,)
    pieces = tuple(key.split(separator))
    if containers and any(separator.join(pieces[:n]) in containers for n in range(1, len(pieces))):
        return (key,)
    return pieces if all(pieces) else (key,)


def routes_in(home: Path, holder: Node, new_keys: dict[Path, str]) -> list[tuple[Path, Path]]:
    """The moves that give entries of one container, by their paths below it, those keys."""
    separator, final, containers = keys.separator_of(holder), dict[str, Path](), set()
    for relative, child in tree.entries(holder):
        if child.slot.hidden or not _has_text_key(child):
            continue
        key = new_keys.get(relative)
        if key is None:
            key = keys.key_text(relative, child, separator)
        elif not key:
            raise UsageError(f"{paths.spell(home + relative)} would be left without a name")
        if (other := final.setdefault(key, relative)) != relative:
            both = f"{paths.spell(home + other)} and {paths.spell(home + relative)}"
            raise ExistsError(f"{both} would both be called {paths.printable(key)}")
        if type(child.value) is Container:
            containers.add(key)
    return [(home + old, home + _segments(holder, k, containers)) for old, k in new_keys.items()]


def _scopes(root: Node, path: Path, node: Node) -> Iterator[tuple[Path, Node, list[Located]]]:
    """Each container with keys at or below `path`, and those of its entries."""
    progress.current().advance()
    below = tree.entries(node)
    if isinstance(node.value, Container):
        yield path, node, below
    elif path:
        home, holder = tree.owner(root, path)
        own = below if node.value is None else [((), node), *below]
        yield home, holder, [(path[len(home) :] + relative, child) for relative, child in own]
    for relative, child in below:
        if type(child.value) is Container and not child.slot.hidden:
            yield from _scopes(root, path + relative, child)


def renames(
    root: Node, matches: list[Located], renamer: Renamer, spared: Collection[Path]
) -> list[Move]:
    """A move for each depth, deepest first, so that a dict is renamed after its own keys."""
    places: list[tuple[Path, Path]] = []
    old: list[tuple[str, str]] = []
    for home, holder, entries in (scope for match in matches for scope in _scopes(root, *match)):
        assert isinstance(holder.value, Container)
        if holder.value.is_sequence or home in spared:
            continue
        separator = keys.separator_of(holder)
        for relative, child in entries:
            if not child.slot.hidden and _has_text_key(child):
                places.append((home, relative))
                old.append((keys.key_text(relative, child, separator), separator))
    wanted: dict[Path, dict[Path, str]] = {}
    for (home, relative), (key, _), new in zip(places, old, renamer(old), strict=True):
        if new != key:
            wanted.setdefault(home, {})[relative] = new
    levels: dict[int, list[tuple[Path, Path]]] = {}
    for home, new_keys in wanted.items():
        levels.setdefault(len(home), []).extend(routes_in(home, tree.get(root, home), new_keys))
    return [Move(tuple(levels[depth]), values_only=True) for depth in sorted(levels)[::-1]]


def closing_gaps(root: Node, removed: list[Path]) -> list[Move]:
    """The moves that lower each layer's number by those removed before it. Older gaps stay."""
    gone: dict[tuple[Path, str], list[int]] = {}
    for path in removed:
        if not (found := numbered(path[-1])):
            raise UsageError(
                f"--renumber takes numbered layers, and {paths.spell(path)} is not one"
            )
        gone.setdefault((path[:-1], found[0]), []).append(found[1])
    levels: dict[int, list[tuple[Path, Path]]] = {}
    for (stack, stem), numbers in gone.items():
        node = tree.get(root, stack)
        if isinstance(node.value, Container) and node.value.is_sequence:
            continue  # a list has no gaps
        numbers.sort()
        for own, name in _layers(node, stem).items():
            if (shift := bisect_left(numbers, own)) and numbers[shift : shift + 1] != [own]:
                pair = (*stack, name), (*stack, _renumbered(name, stem, own - shift))
                levels.setdefault(len(stack), []).append(pair)
    return [Move(tuple(levels[depth])) for depth in sorted(levels, reverse=True)]


def _layers(stack: Node, stem: str) -> dict[int, str]:
    found = ((numbered(name), name) for name in tree.listing(stack))
    return {own[1]: name for own, name in found if own and own[0] == stem}


def _renumbered(name: str, stem: str, number: int) -> str:
    """A layer's name with another number, padded with zeros if it was."""
    width = len(name) - len(stem) if name[len(stem)] == "0" else 0
    return f"{stem}{number:0{width}}"


def making_room(root: Node, place: Path, count: int) -> tuple[list[Path], Move]:
    """Plan new layers at a numbered place: where to add them, and the move that then sorts them."""
    stack, node = place[:-1], tree.find(root, place[:-1])
    stem, first = (place and numbered(place[-1])) or ("", -1)
    if first < 0 or node is None or not (layers := _layers(node, stem)):
        raise UsageError(
            f"--insert takes a place among numbered layers, and not {paths.spell(place)}"
        )
    if first > (end := max(layers) + 1):
        raise UsageError(f"{paths.spell(place)} would leave a gap, since the last is {end - 1}")
    like = layers[min(layers)]
    spare = [(*stack, _renumbered(like, stem, end + n)) for n in range(count)]
    news = {(*stack, name): own + count for own, name in layers.items() if own >= first}
    news |= {path: first + n for n, path in enumerate(spare)}
    pairs = ((old, (*stack, _renumbered(like, stem, new))) for old, new in news.items())
    return spare, Move(tuple(pair for pair in pairs if pair[0] != pair[1]))
