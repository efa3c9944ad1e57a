"""`SetMeanRows`: the change that makes some rows of tensors the means of others."""

from graftd_daemon.core import dtypes
from graftd_daemon.core.edits.change import Rewrite
from graftd_daemon.core.edits.reshape import MeanRows
from graftd_daemon.core.tensor.data import Data, join
from graftd_daemon.core.tensor.derived import derived, require_dense
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, dense
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path


class SetMeanRows(Rewrite, frozen=True, tag="SetMeanRows"):
    """Set a row for each of `sources`, from `first` on, to the mean of the rows that it lists.

    One that lists none gets the mean of the first `known` rows.
    """

    first: int
    sources: tuple[tuple[int, ...], ...]
    known: int

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        table, end = require_dense(tensor, path), self.first + len(self.sources)
        if table.dtype not in dtypes.FLOATS or not table.count or table.shape[:1] < (end,):
            raise UsageError(f"{paths.spell(path)} is not a table of floats with {end:,} rows")
        data, (count, *shape) = contents(table), table.shape
        size = table.nbytes // count

        def mean(rows: Data) -> Data:
            return MeanRows(size, dense(rows, table.dtype, (rows.nbytes // size, *shape)), [])

        usual = mean(data.part(0, self.known * size))  # one for all, so the table is read once
        new = [
            mean(join([data.part(row * size, size) for row in rows])) if rows else usual
            for rows in self.sources
        ]
        before, after = data.part(0, self.first * size), data.part(end * size, (count - end) * size)
        return derived(table, join([before, *new, after]), table.dtype, table.shape)

    def describe(self) -> list[str]:
        rows = f"[{self.first}:{self.first + len(self.sources)}]"
        return [f"set {paths.spell(path)}{rows} to means of other rows" for path in self.targets]
