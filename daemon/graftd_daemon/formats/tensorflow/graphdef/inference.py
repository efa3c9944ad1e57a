"""The dtypes and shapes that TensorFlow's common operations give. Any other gives an unknown."""

from collections.abc import Sequence

from graftd_daemon.core.limits import MAX_NODE_OUTPUTS
from graftd_daemon.graph import shapes
from graftd_daemon.graph.shapes import Attributes, integers, known, shaped
from graftd_daemon.graph.signals import UNKNOWN, Dim, Signal, refined

Inputs = Sequence[Signal]


def _spatial(a: Attributes, rank: int) -> tuple[range, int]:
    """The axes that a window slides over, and that of the channels."""
    channels_first = a.get("data_format", "").startswith("NC")
    return (range(2, rank), 1) if channels_first else (range(1, rank - 1), rank - 1)


def _windowed(x: Signal, a: Attributes, window: Sequence[Dim], channels: Dim) -> Signal:
    dims = list(known(x.shape))
    axes, channel_axis = _spatial(a, len(dims))
    for axis, size in zip(axes, window, strict=True):
        explicit = sum(a.get("explicit_paddings", [])[2 * axis : 2 * axis + 2])
        padding = None if a["padding"] == "SAME" else explicit
        dilation = a["dilations"][axis] if a.get("dilations") else 1
        dims[axis] = shapes.windows(dims[axis], size, a["strides"][axis], dilation, padding)
    dims[channel_axis] = channels
    return shaped(dims)


def _convolution(x: Inputs, a: Attributes) -> Signal:
    kernel = known(x[1].shape)
    return _windowed(x[0], a, kernel[:-2], kernel[-1])


def _depthwise(x: Inputs, a: Attributes) -> Signal:
    kernel = known(x[1].shape)
    return _windowed(x[0], a, kernel[:-2], shapes.scaled(kernel[-2], kernel[-1]))


def _pool(x: Inputs, a: Attributes) -> Signal:
    axes, channel_axis = _spatial(a, len(a["ksize"]))
    if a["ksize"][channel_axis] != 1:
        return UNKNOWN
    return _windowed(x[0], a, [a["ksize"][n] for n in axes], known(x[0].shape)[channel_axis])


def _matmul(x: Inputs, a: Attributes) -> Signal:
    flips = a.get("transpose_a") or a.get("adj_x"), a.get("transpose_b") or a.get("adj_y")
    sides = [known(each.shape) for each in x[:2]]
    left, right = (shapes.flipped(side, flip) for side, flip in zip(sides, flips, strict=True))
    return shaped(shapes.matmul(left, right))


def _pack(x: Inputs, a: Attributes) -> Signal:
    axis = a.get("axis", 0)
    return shapes.concatenated([shapes.expanded(each, [axis]) for each in x], axis)


def _split(x: Inputs, a: Attributes) -> list[Signal]:
    (axis,), count = integers(x[0]), _count(a, "num_split")
    size = known(x[1].shape)[axis]
    part = size // count if isinstance(size, int) else None
    return [shapes.resized(x[1].shape, axis, part)] * count


def _split_sizes(x: Inputs, a: Attributes) -> list[Signal]:
    (axis,) = integers(x[2])
    return [shapes.resized(x[0].shape, axis, None if n < 0 else n) for n in integers(x[1])]


def _strided_slice(x: Inputs, a: Attributes) -> Signal:
    if a.get("ellipsis_mask") or a.get("new_axis_mask"):
        return UNKNOWN
    dims, values, kept = known(x[0].shape), x[0].values, list[Dim]()
    bounds = list(zip(*map(integers, x[1:4]), strict=True))
    for axis, (start, stop, step) in enumerate(bounds):
        masks = (a.get(f"{name}_mask", 0) >> axis & 1 for name in ("begin", "end", "shrink_axis"))
        from_start, to_end, shrinks = masks
        part = slice(None if from_start else start, None if to_end else stop, step)
        kept += [] if shrinks else [shapes.sliced(dims[axis], part)]
        values = values and ((values[start],) if shrinks else values[part])
    return shaped([*kept, *dims[len(bounds) :]], values if len(dims) == 1 else None)


def _slice(x: Inputs, a: Attributes) -> Signal:
    parts = zip(known(x[0].shape), integers(x[1]), integers(x[2]), strict=True)
    return shaped([n if n >= 0 else shapes.scaled(size, 1, -start) for size, start, n in parts])


def _pad(x: Inputs, a: Attributes) -> Signal:
    pads = integers(x[1])
    return shapes.padded(x[0].shape, pads[::2], pads[1::2])


def _resize(x: Inputs, a: Attributes) -> Signal:
    batch, _, _, channels = known(x[0].shape)
    return shaped((batch, *(x[1].values or (None, None)), channels))


def _depth_to_space(x: Inputs, a: Attributes) -> Signal:
    dims, block = list(known(x[0].shape)), a["block_size"]
    axes, channel_axis = _spatial(a, 4)
    for axis in axes:
        dims[axis] = shapes.scaled(dims[axis], block)
    dims[channel_axis] = shapes.quotient((dims[channel_axis],), (block, block))
    return shaped(dims)


def _reduce(x: Inputs, a: Attributes) -> Signal:
    return shapes.reduced(x[0].shape, integers(x[1]), a.get("keep_dims", False))


def _gather(x: Inputs, a: Attributes) -> Signal:
    axis = integers(x[2])[0] if x[2:] else 0
    return UNKNOWN if a.get("batch_dims") else shapes.gathered(x[0], x[1], axis)


def _cast(x: Inputs, a: Attributes) -> Signal:
    is_exact = a["DstT"] == "int64" or (a["DstT"] == "int32" and shapes.fits_int32(x[0].values))
    return shaped(x[0].shape, x[0].values if is_exact else None)


def _count(a: Attributes, key: str) -> int:
    return min(int(a[key]), MAX_NODE_OUTPUTS)


_COMPARISONS = "Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr"
_TESTS = "IsNan IsInf IsFinite LogicalNot"
_RANDOM = "RandomUniform RandomStandardNormal TruncatedNormal"
_SOURCES = "Placeholder PlaceholderV2 PlaceholderWithDefault Variable VariableV2"
_NORMS = "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"
_RESIZES = "ResizeBilinear ResizeBicubic ResizeArea"

_SHAPES = shapes.table(
    {
        "Identity StopGradient Snapshot PreventGradient": shapes.passed,
        "Abs Neg Sign Square Sqrt Rsqrt Exp Expm1 Log Log1p Reciprocal Floor Ceil Round Sin Cos "
        "Erf Erfc Tanh Sigmoid Relu Relu6 LeakyRelu Elu Selu Softplus Softsign Softmax LogSoftmax "
        "LRN BiasAdd BiasAddV1 CheckNumerics ZerosLike OnesLike ClipByValue Cumsum ReverseV2 "
        f"BatchNormWithGlobalNormalization EnsureShape {_TESTS} {_NORMS}": shapes.same,
        "Add AddV2 AddN Sub Mul Div RealDiv DivNoNan FloorDiv FloorMod Pow Maximum Minimum "
        f"SquaredDifference SelectV2 {_COMPARISONS}": shapes.elementwise,
        _SOURCES: lambda x, a: shaped(a["shape"]),
        _RANDOM + " Fill Conv2DBackpropInput": lambda x, a: shaped(shapes.as_shape(x[0])),
        "BroadcastTo": lambda x, a: shaped(shapes.as_shape(x[1])),
        "Select": lambda x, a: shaped(x[1].shape),
        "Cast": _cast,
        "Conv2D Conv3D": _convolution,
        "DepthwiseConv2dNative": _depthwise,
        "MaxPool AvgPool MaxPool3D AvgPool3D": _pool,
        "MatMul BatchMatMul BatchMatMulV2": _matmul,
        "Shape": lambda x, a: shapes.shape_of(x[0].shape),
        "Size Rank": lambda x, a: shaped(()),
        "Reshape": lambda x, a: shapes.reshaped(x[0], shapes.as_shape(x[1])),
        "Squeeze": lambda x, a: shapes.squeezed(x[0], a.get("squeeze_dims")),
        "ExpandDims": lambda x, a: shapes.expanded(x[0], integers(x[1])),
        "Transpose": lambda x, a: shaped([known(x[0].shape)[n] for n in integers(x[1])]),
        "ConcatV2": lambda x, a: shapes.concatenated(x[:-1], integers(x[-1])[0]),
        "Concat": lambda x, a: shapes.concatenated(x[1:], integers(x[0])[0]),
        "Pack": _pack,
        "Unpack": lambda x, a: (
            [shapes.reduced(x[0].shape, [a.get("axis", 0)], False)] * _count(a, "num")
        ),
        "Split": _split,
        "SplitV": _split_sizes,
        "StridedSlice": _strided_slice,
        "Slice": _slice,
        "Pad PadV2 MirrorPad": _pad,
        "Tile": lambda x, a: shapes.tiled(x[0].shape, shapes.as_shape(x[1])),
        "Gather GatherV2": _gather,
        "Sum Mean Max Min Prod All Any ArgMax ArgMin": _reduce,
        _RESIZES + " ResizeNearestNeighbor": _resize,
        "DepthToSpace": _depth_to_space,
        "TopKV2": lambda x, a: [shapes.resized(x[0].shape, -1, known(x[1].values)[0])] * 2,
        "Switch": lambda x, a: [shaped(x[0].shape)] * 2,
        "Merge": lambda x, a: [shaped(shapes.common([each.shape for each in x])), shaped(())],
        "IdentityN": lambda x, a: [shaped(each.shape) for each in x],
    }
)


def _dtypes(op: str, a: Attributes) -> list[object] | None:
    """The dtype of each output, or None if not even their number is known."""
    own = a.get("T")
    match op:
        case "NoOp" | "Assert" | "ControlTrigger":
            return []
        case "If" | "StatelessIf" | "Case" | "PartitionedCall" | "StatefulPartitionedCall":
            return list(a["Tout"])
        case "While" | "StatelessWhile" | "IdentityN":
            return list(a["T"])
        case "Split" | "SplitV" | "Unpack":
            return [own] * _count(a, "num" if op == "Unpack" else "num_split")
        case "Switch":
            return [own, own]
        case "Merge" | "TopKV2":
            return [own, a.get("index_type", "int32")]
        case "Shape" | "Size" | "Rank":
            return [a.get("out_type", "int32")]
        case "ArgMax" | "ArgMin":
            return [a.get("output_type", "int64")]
        case "Enter" | "Exit" | "NextIteration":
            return [own]
    if op in _NORMS.split():
        return [own, *[a.get("U", own)] * (5 if op.endswith("3") else 4)]
    if op in f"{_COMPARISONS} {_TESTS} All Any LoopCond".split():
        return ["bool"]
    if op in _RESIZES.split():
        return ["float32"]
    if op in _SHAPES or op in ("Const", "ReadVariableOp"):
        return [a.get("DstT") or a.get("dtype") or a.get("Tparams") or own]
    return None


def infer(op: str, inputs: Inputs, a: Attributes) -> tuple[Signal, ...]:
    try:
        dtypes = _dtypes(op, a)
    except (LookupError, TypeError, ValueError, OverflowError):
        dtypes = None
    listed = a.get("_output_shapes")
    recorded = listed if isinstance(listed, list) else []
    if dtypes is None:
        dtypes = [None] * max(len(recorded), 1)
    found = shapes.apply(_SHAPES.get(op), inputs, a, dtypes)
    for index, dims in enumerate(recorded[: len(found)]):
        if isinstance(dims, tuple):
            found[index] = refined(found[index], Signal(None, dims))
    return tuple(found)
