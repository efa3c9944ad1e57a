"""`ReplaceRows`: the change that puts an adapter's trained tokens into an embedding."""

from graftd_daemon.compute.cast import cast
from graftd_daemon.core.edits.change import Rewrite
from graftd_daemon.core.tensor.data import Data, join
from graftd_daemon.core.tensor.derived import derived, require_dense
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import counted


class ReplaceRows(Rewrite, frozen=True, tag="ReplaceRows"):
    """`indices` are distinct, and say where each of `rows` goes."""

    indices: tuple[int, ...]
    rows: Tensor

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        table, label = require_dense(tensor, path), paths.spell(path)
        if table.shape[1:] != self.rows.shape[1:] or max(self.indices) >= table.shape[0]:
            raise UsageError(
                f"{label} is {list(table.shape)}, and the adapter has rows of "
                f"{list(self.rows.shape[1:])} for tokens up to {max(self.indices)}"
            )
        old, new = contents(table), contents(cast(self.rows, table.dtype, label))
        size, pieces, done = table.nbytes // table.shape[0], list[Data](), 0
        for number, index in sorted(enumerate(self.indices), key=lambda item: item[1]):
            pieces += [old.part(done, index * size - done), new.part(number * size, size)]
            done = (index + 1) * size
        data = join([*pieces, old.part(done, old.nbytes - done)])
        return derived(table, data, table.dtype, table.shape, [self.rows])

    def describe(self) -> list[str]:
        rows = counted(len(self.indices), "row")
        return [f"replace {rows} of {paths.spell(path)}" for path in self.targets]
