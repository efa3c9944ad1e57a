"""`Site`: a directory that may hold a quantized weight, as a scheme's recogniser examines it."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import to_array
from graftd_daemon.core.tensor.encoding import Encoding
from graftd_daemon.core.tensor.tensor import Encoded, Shape, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.encodings.matrix import Block
from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.settings import Settings
from graftd_protocol import paths
from graftd_protocol.paths import Path

_MOST_COLUMNS = 1 << 22  # a row is decoded whole
_MOST_STATE_BYTES = 1 << 20
# They say how to quantize a module's inputs and outputs, and mean nothing without the weight's.
_ACTIVATIONS = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "scale_input"),
    *("output_scale", "output_zero_point", "activation_scale", "qscale_act", "comfy_quant"),
)


class UndecodableError(Exception):
    def __init__(self, problem: str, damaged: Path | None = None) -> None:
        self.problem, self.damaged = problem, damaged


class Site:
    """Names are relative to the directory, with a slash between their segments."""

    def __init__(self, home: Path, node: Node, stem: str, settings: Settings) -> None:
        self.home, self.node, self.stem, self.settings = home, node, stem, settings
        self.scheme, self.dtype = settings.method, settings.dtype
        self.bits: int | None = None
        self._claimed: dict[Path, Tensor] = {}

    def path(self, name: str) -> Path:
        return (*self.home, *name.split("/"))

    def find(self, name: str) -> Tensor | None:
        node = tree.find(self.node, tuple(name.split("/")))
        return node.value if node and isinstance(node.value, Tensor) else None

    def claim(self, scheme: str, bits: int | None, *names: str) -> None:
        """Name the scheme, and take into the group whatever is at or below these names."""
        self.scheme, self.bits = scheme, bits
        extra = _ACTIVATIONS if self.stem == "weight" else [f"{self.stem}_activation_scale"]
        for name in (*names, *extra):
            if (node := self.node.children.get(name)) is not None:
                found = tree.tensors(node, (*self.home, name), hidden=True)
                self._claimed |= {at: t for at, t in found if isinstance(t, Tensor)}

    def claim_all(self, scheme: str) -> None:
        """Claim what may belong to a scheme whose keys are not known: all but the bias."""
        names = [
            name
            for name, child in self.node.children.items()
            if name.startswith(self.stem)
            or (self.stem == "weight" and isinstance(child.value, Tensor))
        ]
        names.sort(key=lambda name: -(found.nbytes if (found := self.find(name)) else 0))
        self.claim(scheme, None, *(name for name in names if not name.endswith("bias")))

    def damage(self, name: str, fault: str) -> UndecodableError:
        return UndecodableError(f"{paths.spell(self.path(name))} {fault}", self.path(name))

    def unknown(self, reason: str = "") -> UndecodableError:
        told = reason or "which graftd does not know"
        return UndecodableError(f"it is quantized as {self.scheme}, {told}")

    def part(self, name: str, kinds: Collection[str], *shapes: Shape) -> Tensor:
        """A tensor that must be there, with one of these dtypes and, if any, of these shapes."""
        tensor = self.find(name)
        if tensor is None:
            raise self.damage(name, "is missing")
        if tensor.dtype not in kinds:
            raise self.damage(name, f"is {tensor.dtype}, which {self.scheme} does not store there")
        if shapes and tensor.shape not in shapes:
            raise self.misshapen(name, list(shapes[0]))
        if not tensor.count:
            raise self.damage(name, "is empty")
        return tensor

    def matrix(self, name: str, kinds: Collection[str], stacked: bool = True) -> Tensor:
        tensor = self.part(name, kinds)
        if len(tensor.shape) < 2 or (len(tensor.shape) > 2 and not stacked):
            raise self.misshapen(name, "a matrix")
        return tensor

    def misshapen(self, name: str, wanted: object) -> UndecodableError:
        tensor = self.find(name)
        assert tensor is not None
        return self.damage(name, f"has shape {list(tensor.shape)}, where {wanted} is needed")

    def read(self, name: str, kinds: Collection[str]) -> Any:
        """The values of a small part that describes the others."""
        tensor = self.part(name, kinds)
        if tensor.nbytes > _MOST_STATE_BYTES:
            raise self.misshapen(name, "a short list")
        return to_array(tensor, ReadContext())

    def block(self, name: str, shape: Shape, declared: Sequence[Block] = ()) -> Block:
        """The block that each of the scales at `name` covers. In `declared`, 0 is a whole axis."""
        scales = self.part(name, dtypes.ITEM_SIZES)
        *stack, height, width = (1, *shape)[-max(len(shape), 2) :]
        options = [(rows or height, columns or width) for rows, columns in declared]
        grids = {
            block: (*stack, -(-height // block[0]), -(-width // block[1]))
            for block in options or [(height, width), (1, width)]
        }
        fitting = {
            (min(block[0], height), min(block[1], width))
            for block, grid in grids.items()
            if _is_grid(scales.shape, grid) or (scales.count == 1 and prod(grid[-2:]) == 1)
        }
        is_alike = len(scales.shape) == len(shape) >= 2 and scales.shape[:-2] == shape[:-2]
        if is_alike and not fitting and not declared:
            fitting = _guessed_blocks(height, width, *scales.shape[-2:])
        if not fitting:
            wanted = list(next(iter(grids.values()))) if declared else f"a grid over {list(shape)}"
            raise self.misshapen(name, wanted)
        if len(fitting) > 1:
            raise self.unknown("and neither the shapes nor a config settle the size of its blocks")
        return fitting.pop()

    def group(self, encoding: Encoding, shape: Shape, *parts: Tensor) -> Group:
        """The finished group. `parts` are in the encoding's order: codes, scales, the rest."""
        if shape[-1] > _MOST_COLUMNS:
            raise self.unknown(f"with rows of more than {_MOST_COLUMNS:,} values")
        others = [tensor for tensor in self._claimed.values() if tensor not in parts]
        tensor = Encoded(
            fresh(), self.scheme, self.scheme, shape, (*parts, *others), decoder=encoding
        )
        scales = tuple(
            at for at, t in self._claimed.items() if t in parts[1:] and t.dtype in dtypes.FLOATS
        )
        dtype = self.dtype or ("float16" if parts[1].dtype == "float16" else "bfloat16")
        path = self.path(self.stem)
        return Group(path, (*self._claimed,), self.scheme, self.bits, tensor, dtype, scales=scales)

    def failed(self, error: UndecodableError) -> Group | None:
        if not (parts := tuple(self._claimed.values())):
            return None
        tensor = Encoded(fresh(), self.scheme, self.scheme, parts[0].shape, parts)
        found = self.path(self.stem), (*self._claimed,), self.scheme, self.bits, tensor
        return Group(*found, self.dtype or "bfloat16", error.problem, error.damaged)


def _is_grid(shape: Shape, grid: Shape) -> bool:
    """Whether scales have the shape of a grid. Those that leave out its last ones do."""
    return shape + (1,) * (len(grid) - len(shape)) == grid


def _sizes(length: int, count: int) -> set[int]:
    """The likely sizes of `count` blocks over an axis: equal ones, or a power of two."""
    least = -(-length // count)
    sizes = {1 << (least - 1).bit_length()} | ({least} if length % count == 0 else set())
    return {size for size in sizes if -(-length // size) == count}


def _guessed_blocks(height: int, width: int, rows: int, columns: int) -> set[Block]:
    """The blocks that a grid of scales may stand for: runs within a row, or squares."""
    if rows == height:
        return {(1, width // columns)} if width % columns == 0 else set()
    if rows == 1 and columns == width:
        return {(height, 1)}
    sizes = _sizes(height, rows) if rows > 1 else _sizes(width, columns)
    fits = (size for size in sizes if (-(-height // size), -(-width // size)) == (rows, columns))
    return {(min(size, height), min(size, width)) for size in fits}


def is_size(value: object) -> bool:
    return type(value) is int and value > 0


def block_setting(value: object) -> list[Block]:
    """A config's block size as a list of one, or of none if it has none that makes sense."""
    if isinstance(value, list | tuple) and len(value) == 2 and all(map(is_size, value)):
        return [(value[0], value[1])]
    return []
