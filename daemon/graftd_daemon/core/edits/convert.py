"""The change that lays a model's weights out anew: each new tensor is made from old ones."""

from collections.abc import Sequence

from msgspec.structs import replace

from graftd_daemon.core import tree
from graftd_daemon.core.edits.change import Change, Remove, tensor_at
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.edits.reshape import Reshape, Shaping
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.derived import concatenated, require_dense
from graftd_daemon.core.tensor.tensor import PLAIN, AnyTensor, Shape, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError, UsageError
from graftd_protocol.paths import Path


class Ingredient(Stored, frozen=True, tag="Ingredient"):
    """The tensor at `path`, rearranged by `steps`. Their own targets are empty."""

    path: Path
    steps: tuple[Shaping, ...] = ()


class Recipe(Stored, frozen=True, tag="Recipe"):
    """A tensor of `shape`, whose elements are those of its ingredients, one after another."""

    target: Path
    shape: Shape
    ingredients: tuple[Ingredient, ...]


def stacked(tensors: Sequence[Tensor], shape: Shape, path: Path) -> Tensor:
    """A tensor of `shape` that holds the elements of each of `tensors` in turn."""
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise UsageError(f"the parts of {paths.spell(path)} differ in dtype; `cast` them first")
    flat = [Reshape((), (-1,)).shaped(tensor, path) for tensor in tensors]
    return Reshape((), shape).shaped(concatenated(flat, 0), path)


def for_torch(tensor: AnyTensor) -> AnyTensor:
    """The tensor as one that `load_state_dict` takes, which a NumPy array is not."""
    is_array = isinstance(tensor, Tensor) and tensor.traits.family == "numpy"
    return replace(tensor, traits=PLAIN) if is_array else tensor


def _made(root: Node, recipe: Recipe) -> AnyTensor:
    parts = []
    for ingredient in recipe.ingredients:
        tensor = require_dense(tensor_at(root, ingredient.path), ingredient.path)
        for step in ingredient.steps:
            tensor = step.shaped(tensor, ingredient.path)
        parts.append(tensor)
    return for_torch(stacked(parts, recipe.shape, recipe.target) if parts[1:] else parts[0])


class Convert(Change, frozen=True, tag="Convert"):
    """Replace tensors by those made of them. A container that this empties is removed."""

    recipes: tuple[Recipe, ...]
    sources: tuple[tuple[Path, Shape], ...]

    def apply(self, root: Node) -> Node:
        draft = Draft(root)
        for path, _ in self.sources:
            draft.detach_value(path)
        draft = Draft(self._without_emptied(draft.finish()))
        for recipe in self.recipes:
            source = recipe.ingredients[0].path
            node = Node(_made(root, recipe), rank=tree.get(root, source).rank)
            draft.attach(recipe.target, node, came_from=tree.owner(root, source)[0])
        return draft.finish()

    def _without_emptied(self, root: Node) -> Node:
        needed = {recipe.target[:n] for recipe in self.recipes for n in range(len(recipe.target))}
        above = {path[:n] for path, _ in self.sources for n in range(1, len(path))} - needed
        for path in sorted(above, key=len, reverse=True):
            node = tree.find(root, path)
            if node and node.is_directory and not tree.listing(node):
                root = Remove((path,)).apply(root)
        return root

    def touched(self) -> list[Path]:
        return [path for path, _ in self.sources] + [recipe.target for recipe in self.recipes]

    def describe(self) -> list[str]:
        return [
            f"convert {', '.join(paths.spell(each.path) for each in recipe.ingredients)} -> "
            f"{paths.spell(recipe.target)}"
            for recipe in self.recipes
        ]

    def check_replay(self, root: Node) -> None:
        for path, shape in self.sources:
            if tensor_at(root, path).shape != shape:
                raise ConflictError(f"{paths.spell(path)} no longer has the shape {list(shape)}")
