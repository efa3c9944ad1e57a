"""Tensors of another dtype, converted a chunk at a time as they are read."""

from graftd_daemon.compute.expression import operand
from graftd_daemon.compute.map import mapped
from graftd_daemon.core.edits.change import Rewrite
from graftd_daemon.core.tensor.derived import require_dense
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_protocol import paths
from graftd_protocol.paths import Path

_ITSELF = operand(0)


def cast(tensor: Tensor, dtype: str, label: str) -> Tensor:
    return tensor if tensor.dtype == dtype else mapped(_ITSELF, [tensor], dtype, label)


class Cast(Rewrite, frozen=True, tag="Cast"):
    dtype: str

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        return cast(require_dense(tensor, path), self.dtype, paths.spell(path))

    def describe(self) -> list[str]:
        return [f"cast {paths.spell(path)} to {self.dtype}" for path in self.targets]
