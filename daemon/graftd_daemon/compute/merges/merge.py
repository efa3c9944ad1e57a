"""`Merge`: the change that replaces tensors by a function of themselves and of others."""

from collections.abc import Mapping

from graftd_daemon.compute.expression import Expression
from graftd_daemon.compute.map import mapped
from graftd_daemon.core.edits.change import Change, rewrite_tied
from graftd_daemon.core.stored import Stored
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_protocol import paths
from graftd_protocol.errors import ConflictError
from graftd_protocol.paths import Path


def require_shape(tensor: AnyTensor, shape: tuple[int, ...], path: Path) -> Tensor:
    """Refuse a tensor of another shape. A command has checked this, but `reload` may meet one."""
    if tensor.shape != shape:
        raise ConflictError(f"{paths.spell(path)} is now {list(tensor.shape)}, not {list(shape)}")
    return require_dense(tensor, path)


class Method(Stored, frozen=True, tag="Method"):
    """A way to merge, with its settings. Operand 0 is the session's own tensor."""

    def verb(self) -> str:
        raise NotImplementedError

    def expression(self, dtype: str, path: Path) -> Expression:
        """The arithmetic for the tensor at `path`, whose result has this dtype."""
        raise NotImplementedError

    def may_overflow(self) -> bool:
        """Whether a result can be out of range although all operands have its dtype."""
        return False

    def check_replay(self) -> None:
        """Raise if the method holds figures that were taken from the session's own tensors."""


class Planned(Method, frozen=True, tag="Planned"):
    """An expression for each tensor, with that tensor's weights and thresholds as constants."""

    name: str
    expressions: Mapping[Path, Expression]
    is_measured: bool
    extrapolates: bool

    def verb(self) -> str:
        return f"merge ({self.name})"

    def expression(self, dtype: str, path: Path) -> Expression:
        return self.expressions[path]

    def may_overflow(self) -> bool:
        return self.extrapolates

    def check_replay(self) -> None:
        if self.is_measured:
            raise ConflictError(f"{self.name} measured the earlier weights, so merge again")


class Merge(Change, frozen=True, tag="Merge"):
    """Merge tensors. `operands` gives each target its counterpart in every other checkpoint."""

    operands: tuple[tuple[Path, tuple[Tensor, ...]], ...]
    method: Method

    def apply(self, root: Node) -> Node:
        others = dict(self.operands)

        def merge(tensor: AnyTensor, path: Path) -> AnyTensor:
            own = require_shape(tensor, others[path][0].shape, path)
            is_mixed = any(other.dtype != own.dtype for other in others[path])
            label = paths.spell(path) if is_mixed or self.method.may_overflow() else ""
            expression = self.method.expression(own.dtype, path)
            return mapped(expression, (own, *others[path]), own.dtype, label)

        return rewrite_tied(root, tuple(others), merge)

    def touched(self) -> list[Path]:
        return [path for path, _ in self.operands]

    def describe(self) -> list[str]:
        return [f"{self.method.verb()} {paths.spell(path)}" for path in self.touched()]

    def check_replay(self, root: Node) -> None:
        self.method.check_replay()
