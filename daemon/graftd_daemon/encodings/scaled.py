"""Float8, int8 or float4 codes, with a scale for the tensor, each channel or each block.

transformers' float8, torchao, MXFP8, NVFP4 and most of compressed-tensors differ only in names.
"""

from typing import Any

from graftd_daemon.encodings import codes
from graftd_daemon.encodings.matrix import Block, Matrix, Rows


class Scaled(Matrix, frozen=True, tag="Scaled"):
    """The parts are the codes, the scales, and then one for each of `extras`."""

    block: Block
    # "zeros" has the scales' shape; "groups" is a g_idx; "factor" and "divisor" scale the scales.
    extras: tuple[str, ...] = ()
    float4: bool = False

    def band(self) -> int:
        return self.block[0]

    def codes(self, rows: Rows) -> tuple[Any, Any]:
        """The codes without sign, and the level that each stands for."""
        stored = rows.stored(rows.parts[0], rows.parts[0].shape[-1])
        if self.float4:
            return codes.unpacked(stored, 4, rows.width), codes.float4_levels()
        return stored.view("uint8"), codes.byte_values(stored.dtype)

    def zeros(self, rows: Rows) -> Any:
        return rows.grid(rows.parts[2 + self.extras.index("zeros")], self.block)

    def rows(self, rows: Rows) -> Any:
        extras = dict(zip(self.extras, rows.parts[2:], strict=False))
        scales, groups = rows.grid(rows.parts[1], self.block), self.block[1]
        if rows.parts[1].dtype == "uint8":
            scales = codes.powers_of_two(scales)
        whole = rows.height, rows.width
        if "factor" in extras:
            scales = scales * rows.grid(extras["factor"], whole)
        if "divisor" in extras:
            scales = scales / rows.grid(extras["divisor"], whole)
        if "groups" in extras:
            order = rows.flat(extras["groups"])
            if not (order == -1).all():  # which is how compressed-tensors says that it has none
                groups = codes.checked_groups(order, scales.shape[1])
        zeros = self.zeros(rows) if "zeros" in extras else None
        return rows.looked_up(*self.codes(rows), scales, zeros, groups)
