"""The dtypes and shapes that ONNX's common operators give. Any other gives an unknown."""

from collections.abc import Sequence
from math import prod

from graftd_daemon.formats.onnx.schema import DTYPES
from graftd_daemon.graph import shapes
from graftd_daemon.graph.shapes import Attributes, integers, known, shaped
from graftd_daemon.graph.signals import UNKNOWN, Dim, Dims, Signal, exact

Inputs = Sequence[Signal]
_OUTPUTS, _OPSET = " outputs", " opset"  # passed to rules among the attributes


def _given(x: Inputs, a: Attributes, index: int, key: str) -> Sequence[int] | None:
    """Get a list that older operator sets have as an attribute, and newer ones as an input."""
    return integers(x[index]) if len(x) > index else a.get(key)


def _windowed(x: Signal, a: Attributes, window: Dims, channels: Dim) -> Signal:
    batch, _, *sizes = known(x.shape)
    rank, found = len(sizes), []
    for axis, (size, width) in enumerate(zip(sizes, window, strict=True)):
        stride, dilation = (a.get(key, [1] * rank)[axis] for key in ("strides", "dilations"))
        padding = sum(a.get("pads", [])[axis::rank])
        is_same = a.get("auto_pad", "").startswith("SAME")
        floor = shapes.windows(size, width, stride, dilation, None if is_same else padding)
        ceiling = shapes.windows(size, width, stride, dilation, padding + stride - 1)
        # Runtimes disagree on whether a last window that starts in the padding counts.
        is_disputed = padding or not isinstance(width, int) or stride > width
        rounds_up = a.get("ceil_mode") and not is_same and ceiling != floor
        found.append((None if is_disputed else ceiling) if rounds_up else floor)
    return shaped((batch, channels, *found))


def _convolution(x: Inputs, a: Attributes) -> Signal:
    kernel = known(x[1].shape)
    return _windowed(x[0], a, kernel[2:], kernel[0])


def _pool(x: Inputs, a: Attributes) -> list[Signal]:
    return [_windowed(x[0], a, a["kernel_shape"], known(x[0].shape)[1])] * 2


def _gemm(x: Inputs, a: Attributes) -> Signal:
    left = shapes.flipped(known(x[0].shape), a.get("transA"))
    right = shapes.flipped(known(x[1].shape), a.get("transB"))
    return shaped((left[0], right[1])) if len(left) == len(right) == 2 else UNKNOWN


def _reshape(x: Inputs, a: Attributes) -> Signal:
    target = list(shapes.as_shape(x[1]) if x[1:] else a["shape"])
    for axis, size in enumerate(target):
        if size == 0 and not a.get("allowzero"):
            target[axis] = None if x[0].shape is None else x[0].shape[axis]
    return shapes.reshaped(x[0], tuple(target))


def _flatten(x: Inputs, a: Attributes) -> Signal:
    dims, axis = known(x[0].shape), a.get("axis", 1)
    return shaped([shapes.quotient(part, ()) for part in (dims[:axis], dims[axis:])])


def _transpose(x: Inputs, a: Attributes) -> Signal:
    dims = known(x[0].shape)
    return shaped([dims[axis] for axis in a["perm"]] if "perm" in a else dims[::-1])


def _shape(x: Inputs, a: Attributes) -> Signal:
    return shapes.shape_of(x[0].shape and x[0].shape[a.get("start", 0) : a.get("end")])


def _slice(x: Inputs, a: Attributes) -> Signal:
    dims, values = list(known(x[0].shape)), x[0].values
    starts, ends = (
        shapes.as_shape(x[n]) if x[1:] else a[k] for n, k in ((1, "starts"), (2, "ends"))
    )
    axes, steps = _given(x, a, 3, "axes") or range(len(starts)), _given(x, a, 4, "steps")
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        if exact((start, end)) is None:
            dims[axis], values = None, None
        else:
            part: slice = slice(start, end, step)
            dims[axis], values = shapes.sliced(dims[axis], part), values and values[part]
    return shaped(dims, values if len(dims) == 1 else None)


def _split(x: Inputs, a: Attributes) -> list[Signal]:
    axis, count, sizes = a.get("axis", 0), a[_OUTPUTS], _given(x, a, 1, "split")
    whole = known(x[0].shape)[axis]
    even = whole // count if isinstance(whole, int) and not whole % count else None
    parts: Sequence[int | None] = sizes or [even] * count
    return [shapes.resized(x[0].shape, axis, size) for size in parts]


def _reduce(x: Inputs, a: Attributes) -> Signal:
    everything = () if a.get("noop_with_empty_axes") else range(len(known(x[0].shape)))
    return shapes.reduced(x[0].shape, _given(x, a, 1, "axes") or everything, a.get("keepdims", 1))


def _pad(x: Inputs, a: Attributes) -> Signal:
    pads = _given(x, a, 1, "pads")
    if pads is None or x[3:]:
        return UNKNOWN
    return shapes.padded(x[0].shape, pads[: len(pads) // 2], pads[len(pads) // 2 :])


def _resize(x: Inputs, a: Attributes) -> Signal:
    is_plain = "axes" not in a and a.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    sizes = x[3].values if x[3:] and is_plain else None
    return shaped(sizes or (None,) * len(known(x[0].shape)))


def _constant(x: Inputs, a: Attributes) -> Signal:
    (value,) = (value for key, value in a.items() if key.startswith("value"))
    if isinstance(value, Signal):
        return shaped(value.shape)
    items = value if isinstance(value, list) else [value]
    numbers = tuple(items) if "value_int" in a or "value_ints" in a else None
    return shaped((len(items),) if items is value else (), numbers)


def _top_k(x: Inputs, a: Attributes) -> list[Signal]:
    k = known(x[1].values)[0] if x[1:] else a["k"]
    return [shapes.resized(x[0].shape, a.get("axis", -1), k)] * 2


def _cast(x: Inputs, a: Attributes) -> Signal:
    dtype = DTYPES.get(a["to"])
    is_exact = dtype == "int64" or (dtype == "int32" and shapes.fits_int32(x[0].values))
    return shaped(x[0].shape, x[0].values if is_exact else None)


def _arithmetic(x: Inputs, a: Attributes) -> Signal:
    """The shape of an elementwise result. Before version 7, it is the first operand's."""
    return shapes.same(x, a) if a[_OPSET] < 7 else shapes.elementwise(x, a)


def _size(x: Inputs, a: Attributes) -> Signal:
    sizes = exact(x[0].shape)
    return shaped((), None if sizes is None else (prod(sizes),))


_COMPARISONS = "Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor"
_TESTS = "IsNaN IsInf Not"

_SHAPES = shapes.table(
    {
        "Identity": shapes.passed,
        "Abs Neg Sign Sqrt Exp Log Reciprocal Floor Ceil Round Sin Cos Erf Tanh Sigmoid Relu PRelu "
        "LeakyRelu Elu Selu Celu Gelu Mish HardSigmoid HardSwish Softplus Softsign Softmax "
        "LogSoftmax Clip LRN BatchNormalization InstanceNormalization LayerNormalization "
        "GroupNormalization RMSNormalization LpNormalization CumSum Trilu CastLike ScatterND "
        f"ScatterElements QuantizeLinear DequantizeLinear {_TESTS}": shapes.same,
        f"Add Sub Mul Div Pow Mod Max Min Sum Mean Where {_COMPARISONS}": _arithmetic,
        "Dropout": lambda x, a: [shaped(x[0].shape)] * 2,
        "DynamicQuantizeLinear": lambda x, a: [shaped(x[0].shape), shaped(()), shaped(())],
        "Cast": _cast,
        "Constant": _constant,
        "ConstantOfShape": lambda x, a: shaped(shapes.as_shape(x[0])),
        "Conv ConvInteger": _convolution,
        "MaxPool AveragePool": _pool,
        "GlobalAveragePool GlobalMaxPool": lambda x, a: shapes.reduced(
            x[0].shape, range(2, len(known(x[0].shape))), True
        ),
        "Gemm": _gemm,
        "MatMul MatMulInteger": lambda x, a: shaped(shapes.matmul(x[0].shape, x[1].shape)),
        "Shape": _shape,
        "Size": _size,
        "Range": lambda x, a: shaped((None,)),
        "Reshape": _reshape,
        "Flatten": _flatten,
        "Squeeze": lambda x, a: shapes.squeezed(x[0], _given(x, a, 1, "axes")),
        "Unsqueeze": lambda x, a: shapes.expanded(x[0], _given(x, a, 1, "axes") or ()),
        "Transpose": _transpose,
        "Concat": lambda x, a: shapes.concatenated(x, a["axis"]),
        "Split": _split,
        "Slice": _slice,
        "Pad": _pad,
        "Tile": lambda x, a: shapes.tiled(x[0].shape, shapes.as_shape(x[1])),
        "Expand": lambda x, a: shaped(shapes.broadcast(x[0].shape, shapes.as_shape(x[1]))),
        "Gather": lambda x, a: shapes.gathered(x[0], x[1], a.get("axis", 0)),
        "GatherElements": lambda x, a: shaped(x[1].shape),
        "Resize Upsample": _resize,
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 "
        "ReduceLogSumExp ReduceSumSquare": _reduce,
        "ArgMax ArgMin": lambda x, a: shapes.reduced(
            x[0].shape, [a.get("axis", 0)], a.get("keepdims", 1)
        ),
        "TopK": _top_k,
    }
)
_FIXED_DTYPES: dict[str, list[object]] = {
    **{op: ["bool"] for op in f"{_COMPARISONS} {_TESTS}".split()},
    **{op: ["int64"] for op in ("Shape", "Size", "ArgMax", "ArgMin")},
    **{op: ["int32"] for op in ("MatMulInteger", "ConvInteger")},
    "DynamicQuantizeLinear": ["uint8", "float32", "uint8"],
}
_CONSTANT_DTYPES = {"int": "int64", "float": "float32", "string": "string"}


def _dtypes(op: str, x: Inputs, a: Attributes) -> list[object]:
    value = a.get("value")
    match op:
        case "Cast":
            return [DTYPES.get(a["to"])]
        case "Constant" | "ConstantOfShape" if isinstance(value, Signal):
            return [value.dtype]
        case "Constant":
            return [_CONSTANT_DTYPES.get(key[len("value_") :].removesuffix("s")) for key in a]
        case "ConstantOfShape":
            return ["float32"]
        case "Where" | "CastLike" | "DequantizeLinear":
            return [DTYPES.get(a.get("output_dtype", 0), x[1].dtype)]
        case "QuantizeLinear":
            return [x[2].dtype if x[2:] else DTYPES.get(a.get("output_dtype", 0), "uint8")]
        case "Dropout":
            return [x[0].dtype, "bool" if a[_OPSET] >= 10 else None]
        case "MaxPool" | "TopK":
            return [x[0].dtype, "int64"]
        case "Split":
            return [x[0].dtype] * a[_OUTPUTS]
    return _FIXED_DTYPES.get(op) or ([x[0].dtype] if op in _SHAPES else [])


def infer(op: str, inputs: Inputs, a: Attributes, count: int, opset: int) -> tuple[Signal, ...]:
    a = {**a, _OUTPUTS: count, _OPSET: opset}
    try:
        dtypes = _dtypes(op, inputs, a)
    except (LookupError, TypeError):
        dtypes = []
    return tuple(shapes.apply(_SHAPES.get(op), inputs, a, (dtypes + [None] * count)[:count]))
