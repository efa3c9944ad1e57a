"""`lr`: the learning rate, with the schedule that it is part of."""

from math import isfinite
from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Edited, Flag, Record, edit
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.edits.change import Put
from graftd_daemon.core.edits.literals import Fill
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.build import from_python
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import NumpyScalar, Scalar
from graftd_daemon.models import hyperparameters, typed_values
from graftd_daemon.models.torch import learning_rates
from graftd_daemon.models.torch.learning_rates import Rates
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.units import listed


class GroupRate(Record, kw_only=True):
    """`initial` is the rate that its schedule starts from. A rate that is no number is null."""

    path: str
    lr: float | None
    initial: float | None


class LearningRates(Edited, kw_only=True):
    """The rates after the edit, and the paths of the schedulers."""

    groups: list[GroupRate]
    schedulers: list[str]


def _number(node: Node | None, context: ReadContext) -> float | None:
    value = node and node.value
    number: object = None
    if isinstance(value, Tensor) and value.count == 1 and value.dtype in dtypes.FLOATS:
        import numpy as np

        raw = readable(value, context).read(0, value.nbytes, context)
        number = float(np.frombuffer(raw, dtypes.to_numpy(value.dtype))[0])
    elif node and isinstance(value, Scalar | NumpyScalar):
        number = keys.to_python(node)
    is_number = isinstance(number, int | float) and not isinstance(number, bool)
    return float(number) if is_number and isfinite(number) else None  # type: ignore[arg-type]


def _rescale(call: Call, rates: Rates, value: float | None, scale: float | None) -> None:
    for at, group in rates.groups:
        if _number(rate := group.children["lr"], call.context) is None:
            raise UsageError(
                f"{paths.spell((*at, 'lr'))} is {paths.printable(brief(rate, 40))}, "
                "so there is no rate to scale"
            )
    first = _number(rates.groups[0][1].children["lr"], call.context)
    top, bottom = (scale, 1.0) if value is None else (value, first)
    if not top or not bottom:
        raise UsageError(
            "the first group's rate is 0 now, as at either end of a schedule, and no factor "
            f"makes that {value:g}; use --scale"
        )
    for at, node in rates.places:
        if not (old := _number(node, call.context)):
            continue
        new = top * (old / bottom)
        if not new or not isfinite(new):
            raise UsageError(f"{paths.spell(at)} would become {new:g}")
        if isinstance(node.value, Tensor):
            call.edit.apply(Fill((at,), from_python(new), f"{new:g}"))
        else:
            call.edit.apply(Put(((at, typed_values.like(node, new)),), f"{new:g}", (at,)))
    if known := [paths.spell(each.path) for each in rates.schedules if not each.doubt]:
        progress.notice(f"{listed(known)} follows: the schedule is scaled by {top / bottom:.4g}")
    for doubt in learning_rates.doubts(rates):
        progress.warn(f"the rate may not last: {paths.printable(doubt)}")
    hyperparameters.notice_rates(call.root)


@edit("lr", "Edit", "lr", "lr 1e-5", "lr --scale 0.5", since="0.2.0")
def learning_rate(
    call: Call,
    value: Annotated[float | None, Arg("VALUE", "text", "the first group's new rate")] = None,
    scale: Annotated[float | None, Flag("--scale", "multiply every rate by this", "X")] = None,
) -> LearningRates:
    """Show each optimizer group's learning rate, or change the rates so that they last.

    VALUE becomes the first group's current rate. The other groups, of every optimizer, and the
    whole schedule are scaled by the same factor. It warns of a scheduler that it does not know.
    """
    given = [number for number in (value, scale) if number is not None]
    if given[1:]:
        raise UsageError("lr takes VALUE or --scale, and only one of them")
    if given and not (given[0] > 0 and isfinite(given[0])):
        raise UsageError(f"a rate or a scale must be a finite number above 0, not {given[0]:g}")
    rates = learning_rates.rates_in(call.root)
    if not rates.groups:
        raise NotFoundError(
            "there is no torch optimizer here: nothing has `param_groups` with an `lr`. For a "
            "Trainer's checkpoint, open the folder, on local disk"
        )
    if given:
        _rescale(call, rates, value, scale)
        rates = learning_rates.rates_in(call.edit.root)
    return LearningRates(
        groups=[
            GroupRate(
                path=paths.spell(at),
                lr=_number(group.children["lr"], call.context),
                initial=_number(group.children.get("initial_lr"), call.context),
            )
            for at, group in rates.groups
        ],
        schedulers=[paths.spell(schedule.path) for schedule in rates.schedules],
    )
