"""The change that gives a pickled class or function another name."""

from msgspec.structs import replace

from graftd_daemon.core.construction import Construction
from graftd_daemon.core.edits.change import Change
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, Symbol, Value
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.paths import Path


class Reclass(Change, frozen=True, tag="Reclass"):
    """`old` is a whole name, or a module or package that several are in."""

    old: str
    new: str

    def _text(self, name: str) -> str:
        is_hit = name == self.old or name.startswith(self.old + ".")
        return self.new + name[len(self.old) :] if is_hit else name

    def _symbol(self, symbol: Symbol) -> Symbol:
        if self._text(symbol.module) != symbol.module:
            return Symbol(self._text(symbol.module), symbol.name)
        text = self._text(symbol.describe())
        if text == symbol.describe():
            return symbol
        module, *name = text.rsplit(".", symbol.name.count(".") + 1)  # Outer.Inner stays nested
        if not name:
            raise UsageError(f"{self.new} needs its module too, as in models.{self.new}")
        return Symbol(module, ".".join(name))

    def _value(self, value: Value | None) -> Value | None:
        if isinstance(value, Symbol):
            return self._symbol(value)
        if isinstance(value, Container) and isinstance(recipe := value.recipe, Construction):
            function = recipe.function and self._symbol(recipe.function)
            if function is not recipe.function or self._text(value.type_name) != value.type_name:
                recipe = replace(recipe, function=function)
                return replace(value, recipe=recipe, type_name=self._text(value.type_name))
        if isinstance(value, Tensor | Encoded):
            traits = value.traits
            subclass = traits.subclass and self._symbol(traits.subclass)
            attributes = traits.attributes and self._node(traits.attributes)
            if subclass is not traits.subclass or attributes is not traits.attributes:
                return replace(
                    value, traits=replace(traits, subclass=subclass, attributes=attributes)
                )
        return value

    def _node(self, node: Node) -> Node:
        value, key = self._value(node.value), node.slot.key and self._node(node.slot.key)
        children = {name: self._node(child) for name, child in node.children.items()}
        is_same = all(child is node.children[name] for name, child in children.items())
        if is_same and value is node.value and key is node.slot.key:
            return node
        return Node(value, children, node.rank, replace(node.slot, key=key))

    def apply(self, root: Node) -> Node:
        after = self._node(root)
        if after is root:
            raise NotFoundError(
                f"no class or module is called {paths.printable(self.old)}; `info` lists them"
            )
        return after

    def touched(self) -> list[Path]:
        return [()]

    def describe(self) -> list[str]:
        return [paths.printable(f"rename the class or module {self.old} to {self.new}")]
