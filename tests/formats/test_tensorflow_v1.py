"""A V1 slice's values, as the protobuf library encodes them."""

import numpy as np
import pytest
from tensorboard.compat.proto.tensor_pb2 import TensorProto

from graftd_daemon.core.tensor.data import inline
from graftd_daemon.formats.protobuf import wire
from graftd_daemon.formats.tensorflow import v1
from graftd_protocol.errors import FormatError

LISTS = {
    "float32": ("float_val", "f4"),
    "float64": ("double_val", "f8"),
    "complex64": ("scomplex_val", "f4"),
    "float16": ("half_val", "u2"),
    "int8": ("int_val", "i1"),
    "uint8": ("int_val", "u1"),
    "int32": ("int_val", "i4"),
    "int64": ("int64_val", "i8"),
    "bool": ("bool_val", "?"),
}


def _read(proto, dtype, shape):
    saved = wire.encode([(wire.block(2), ((wire.block(3), proto.SerializeToString()),))])
    return v1._values("v", inline(wire.joined(saved)), None, dtype, shape).read()


@pytest.mark.parametrize("count", [1, 30_000])
@pytest.mark.parametrize("dtype", LISTS)
def test_listed_values_are_read_exactly(dtype, count):
    array = np.random.default_rng(0).integers(-(2**15), 2**15, count).astype(dtype)
    field, listed_as = LISTS[dtype]
    proto = TensorProto(**{field: array.view(listed_as).tolist()})
    assert _read(proto, dtype, array.shape) == array.tobytes()
    with pytest.raises(FormatError, match="wrong number of values"):
        _read(proto, dtype, (count + 1,))
