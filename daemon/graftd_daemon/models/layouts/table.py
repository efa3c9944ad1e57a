"""`Weight`: a tensor on its way to another layout, with the record of how it was made."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.edits.convert import Ingredient, stacked
from graftd_daemon.core.edits.reshape import Reshape, Shaping, Slice
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import AnyTensor, Shape
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models.key_match import Key
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


class LayoutError(UsageError):
    """A layout was recognised, and cannot be converted without a guess."""


class Weight(NamedTuple):
    tensor: AnyTensor
    ingredients: tuple[Ingredient, ...]
    reason: str = ""  # for its new name or layout; empty while it has neither
    sure: bool = True

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def sources(self) -> list[Path]:
        return [ingredient.path for ingredient in self.ingredients]

    @property
    def is_rearranged(self) -> bool:
        return len(self.ingredients) > 1 or bool(self.ingredients[0].steps)

    def because(self, reason: str, sure: bool = True) -> "Weight":
        both = f"{self.reason}; {reason}" if self.reason else reason
        return self._replace(reason=both, sure=self.sure and sure)

    def then(self, step: Shaping) -> "Weight":
        [ingredient] = self.ingredients
        tensor = step.shaped(require_dense(self.tensor, ingredient.path), ingredient.path)
        ingredient = replace(ingredient, steps=(*ingredient.steps, step))
        return self._replace(tensor=tensor, ingredients=(ingredient,))

    def at(self, index: object) -> "Weight":
        return self.then(Slice((), str(index)))

    def reshaped(self, *shape: int) -> "Weight":
        return self.then(Reshape((), shape))

    def halves(self) -> tuple["Weight", "Weight"]:
        half = self.shape[0] // 2
        return self.at(f":{half}"), self.at(f"{half}:")


Table = dict[Key, Weight]


def joined(weights: Sequence[Weight], shape: Shape) -> Weight:
    tensors = [require_dense(weight.tensor, weight.sources[0]) for weight in weights]
    ingredients = tuple(each for weight in weights for each in weight.ingredients)
    tensor = stacked(tensors, shape, ingredients[0].path)
    return weights[0]._replace(tensor=tensor, ingredients=ingredients)


def key_of(text: str) -> Key:
    return tuple(text.split("."))


def spell(key: Key) -> str:
    return paths.printable(".".join(key))


def put(table: Table, key: Key, weight: Weight) -> None:
    if (other := table.setdefault(key, weight)) is not weight:
        both = " and ".join(paths.spell(each.sources[0]) for each in (other, weight))
        raise LayoutError(f"{both} would both become {spell(key)}")


def table_of(path: Path, node: Node) -> Table:
    """The tensors below a node, by the keys that they have if nested dicts are joined by dots."""
    found: Table = {}
    for at, tensor in tree.tensors(node):
        if not at or at[-1] not in keys.transient_buffers(tree.get(node, at[:-1])):
            put(found, key_of(".".join(at)), Weight(tensor, (Ingredient(path + at),)))
    return found
