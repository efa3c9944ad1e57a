"""Whether an adapter's values are numbers, and whether they would change anything."""

from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import stream_tensor
from graftd_daemon.models.adapters.adapter_keys import Located
from graftd_daemon.models.adapters.placement import Placement
from graftd_protocol import paths
from graftd_protocol.errors import FormatError, UsageError
from graftd_protocol.units import listed


def _is_zero(located: Located, context: ReadContext) -> bool:
    """Whether all of a tensor is zero. Refuses one that would spoil the weights."""
    import numpy as np

    label, tensor, is_zero = paths.spell(located[0]), located[1], True
    if tensor.dtype not in dtypes.FLOATS:
        raise FormatError(f"the adapter's {label} is {tensor.dtype}, and not floating-point")
    for chunk in stream_tensor(tensor, label, context):
        values = np.frombuffer(chunk, dtypes.to_numpy(tensor.dtype))
        if not np.isfinite(values).all():
            raise FormatError(f"the adapter's {label} has NaN or infinite values")
        is_zero = is_zero and not values.any()
    return is_zero


def review(placement: Placement, context: ReadContext) -> None:
    """Read an adapter's factors. Refuse it if it does nothing, and name the layers that do not."""
    idle = []
    progress.current().begin("reading the adapter")
    for update in placement.updates:
        layer = update.layer
        factors = [_is_zero(factor, context) for factor in (layer.a, layer.b)]
        extras = [_is_zero(part, context) for part in (layer.magnitude, layer.bias) if part]
        if (any(factors) or not update.scale) and all(extras) and not layer.magnitude:
            idle.append(update.name)
        if layer.magnitude and extras[0]:
            raise FormatError(f"the magnitudes of {update.name} are zero, and would erase it")
    for _, rows in placement.tokens.values():
        _is_zero(rows, context)
    if len(idle) == len(placement.updates) and not placement.whole and not placement.tokens:
        raise UsageError(
            "the adapter would change nothing: every update is zero, as it is before training"
        )
    if idle:
        progress.warn(
            f"{len(idle)} of the adapter's {len(placement.updates)} updates are zero, as they are "
            f"before training: {listed(idle)}"
        )
