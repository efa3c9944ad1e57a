"""Make the weights of a run resident, and describe where the helper finds them."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

from graftd_daemon.compute.memory.blocks import HOST, Block, HostBlock, Loan, Resident, WorkerBlock
from graftd_daemon.compute.memory.residency import Budget, Residency
from graftd_daemon.compute.runners.models.requests import Memory, Weight
from graftd_daemon.core import dtypes, progress
from graftd_daemon.core.tensor.data import Data
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_protocol.errors import DeviceError
from graftd_protocol.units import format_size

_EXPERT = re.compile(r"\.experts\.\d+\.")

# What runs have made resident in each session. A later run may drop it, unlike what `load` keeps.
_brought_in: WeakKeyDictionary[Residency, set[Data]] = WeakKeyDictionary()


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    dtype: str | None  # what the config asks for
    is_own: bool  # the session's, saved or edited, and not another checkpoint's

    def storages(self) -> dict[Data, str]:
        return {tensor.storage.data: key for key, tensor in self.tensors.items()}

    def converted_bytes(self) -> int:
        """Estimate what the loader copies: weights of another dtype, and experts that it fuses."""
        floats = {key: t for key, t in self.tensors.items() if t.dtype in dtypes.FLOATS}
        dtype = self.dtype or next((tensor.dtype for tensor in floats.values()), "float32")
        count = sum(t.count for key, t in floats.items() if t.dtype != dtype or _EXPERT.search(key))
        return count * dtypes.ITEM_SIZES.get(dtype, 4)


class Handover:
    """The blocks of one request. It keeps their descriptors open, and a device's memory there."""

    def __init__(self, device: str, *holders: Residency) -> None:
        self.device = device
        self.blocks: list[Memory] = []
        self.descriptors: list[int] = []
        self.loans: list[Loan] = []
        self._holders = holders
        self._numbers: dict[Block, int] = {}

    def describe(self, weights: Weights) -> dict[str, Weight]:
        described = {}
        for key, tensor in weights.tensors.items():
            copy = self._copy_of(tensor.storage.data, key)
            place = self._number(copy.block), copy.start, copy.nbytes
            described[key] = Weight(
                *place, tensor.dtype, tensor.shape, tensor.strides, tensor.offset
            )
        return described

    def _copy_of(self, data: Data, key: str) -> Resident:
        for holder in self._holders:
            if copy := holder.copy_of(data):
                return copy
        raise DeviceError(f"{key} was unloaded as the run began; try again")

    def _number(self, block: Block) -> int:
        if block not in self._numbers:
            self._numbers[block] = len(self.blocks)
            if isinstance(block, HostBlock):
                self.blocks.append(Memory(block.nbytes, descriptor=len(self.descriptors)))
                self.descriptors.append(block.descriptor)
            elif isinstance(block, WorkerBlock):
                self.loans.append(_loan(block))
                self.blocks.append(Memory(block.nbytes, handle=self.loans[-1].handle))
        return self._numbers[block]


def _loan(block: WorkerBlock) -> Loan:
    try:
        return block.lend()
    except DeviceError as error:
        raise DeviceError(
            f"the weights on {block.device} cannot be shared: {error}; "
            "`load --to cpu`, and run there"
        ) from None


def _device_of(residency: Residency, storages: dict[Data, str]) -> str:
    """The device that holds most of these storages, or the host if none holds any."""
    held: Counter[str] = Counter()
    for data in storages:
        if (copy := residency.copy_of(data)) and isinstance(copy.block, WorkerBlock):
            held[copy.block.device] += data.nbytes
    return held.most_common(1)[0][0] if held else HOST


def _make_room(
    budget: Budget, residency: Residency, device: str, needed: int, spare: set[Data]
) -> None:
    """Refuse a run that would pass the budget even without the spare data, or else drop that."""
    pool = HOST if device.startswith(HOST) else device
    used, limit = budget.used(pool), budget.limits[pool]
    if used + needed <= limit or not needed:
        return
    copies = [copy for data in spare if (copy := residency.copy_of(data))]
    if used + needed - sum(c.nbytes for c in copies if c.block.device == device) > limit:
        variable = "GRAFTD_MEMORY_BUDGET" if pool == HOST else "GRAFTD_GPU_BUDGET"
        raise DeviceError(
            f"the model is too large to run: it needs {format_size(needed)} more on {pool}, where "
            f"{format_size(used)} of a budget of {format_size(limit)} is in use. `unload` "
            f"something, or start the daemon with a higher {variable}"
        )
    residency.unload(spare)


@contextmanager
def resident(
    budget: Budget, residency: Residency, saved: set[Data], models: list[Weights]
) -> Iterator[Handover]:
    """Bring in what the models lack, on the device of the first one.

    The session's weights stay for the next run, and another checkpoint's go with this one.
    """
    own = {data: key for m in models if m.is_own for data, key in m.storages().items()}
    foreign = {data: key for m in models if not m.is_own for data, key in m.storages().items()}
    device = _device_of(residency, models[0].storages())
    brought = _brought_in.setdefault(residency, set())
    brought -= {data for data in set(brought) if not residency.copy_of(data)}
    if outdated := brought - saved - own.keys():  # the results of edits that are gone
        residency.unload(outdated)
    missing = {data: key for data, key in own.items() if not residency.copy_of(data)}
    missing_bytes = sum(data.nbytes for data in missing)
    needed = missing_bytes + sum(data.nbytes for data in foreign)
    needed += sum(model.converted_bytes() for model in models)
    _make_room(budget, residency, device, needed, brought - own.keys())
    if missing and len(missing) == len(own):
        size = format_size(missing_bytes)
        progress.notice(f"{size} is now resident on {device} for the next run; `unload` frees it")
    brought.update(missing)
    # In separate blocks, so that dropping an edit's result does not move the saved weights.
    residency.load({data: key for data, key in missing.items() if data in saved}, device)
    residency.load({data: key for data, key in missing.items() if data not in saved}, device)
    guests = Residency(budget)
    held = Handover(device, residency, guests)
    try:
        guests.load(foreign, device)
        yield held
    finally:
        held.loans.clear()
        guests.unload()
