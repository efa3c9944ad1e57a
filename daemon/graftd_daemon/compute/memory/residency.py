"""Copies of storages in shared memory or on a device, under a budget.

They are kept outside the tree, so undo never moves memory.
"""

import os
import threading
from collections.abc import Iterable

from graftd_daemon.compute.memory.blocks import (
    HOST,
    Block,
    HostBlock,
    Resident,
    WorkerBlock,
    lay_out,
    populate,
)
from graftd_daemon.compute.worker.channel import WORKER
from graftd_daemon.core import allowance, progress
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_protocol.errors import CancelledError, DeviceError, Error
from graftd_protocol.units import format_size, parse_size

_GPU_SHARE = 0.9


class Budget:
    """How much all sessions together may keep on each device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: set[Block] = set()
        self.limits: dict[str, int] = {}
        stated = os.environ.get("GRAFTD_MEMORY_BUDGET")
        self.limits[HOST] = parse_size(stated) if stated else allowance.memory_bytes() // 2

    @staticmethod
    def _pool(device: str) -> str:
        return HOST if device.startswith(HOST) else device

    def used(self, pool: str) -> int:
        blocks = [block for block in list(self._blocks) if block.is_alive]
        return sum(block.nbytes for block in blocks if self._pool(block.device) == pool)

    @property
    def is_in_use(self) -> bool:
        return any(block.is_alive for block in list(self._blocks))

    def resolve(self, device: str, uuid: str | None = None) -> str:
        """The daemon's name for a device. A GPU's `uuid` overrules the caller's number for it."""
        if device == HOST:
            return device
        with WORKER.channel() as channel:
            name, total = channel.call("devices.describe", name=device, uuid=uuid)
        if total is not None:
            stated = os.environ.get("GRAFTD_GPU_BUDGET")
            self.limits[name] = parse_size(stated) if stated else int(total * _GPU_SHARE)
        return str(name)

    def allocate(self, device: str, nbytes: int) -> Block:
        pool = self._pool(device)
        self.collect()
        with self._lock:
            used, limit = self.used(pool), self.limits[pool]
            if used + nbytes > limit:
                variable = "GRAFTD_MEMORY_BUDGET" if pool == HOST else "GRAFTD_GPU_BUDGET"
                raise DeviceError(
                    f"out of memory: {format_size(nbytes)} more would pass the budget of "
                    f"{format_size(limit)} for {pool}, of which {format_size(used)} is in use. "
                    f"`unload` something, load a part, or start the daemon with a higher {variable}"
                )
            block = HostBlock(nbytes) if device == HOST else WorkerBlock(device, nbytes)
            self._blocks.add(block)
            return block

    def free(self, block: Block) -> None:
        if isinstance(block, WorkerBlock):
            block.is_dropped = True
            self._collect(block)
        else:
            self._blocks.discard(block)

    def collect(self) -> None:
        """Free the dropped blocks that no other process uses any more."""
        for block in list(self._blocks):
            if isinstance(block, WorkerBlock):
                self._collect(block)

    def _collect(self, block: WorkerBlock) -> None:
        is_dropped = block.is_dropped  # read first: once it is set, no loan begins
        if not block.settle() and is_dropped:
            block.release()
            self._blocks.discard(block)


def _can_be_read_again(some: Iterable[Data]) -> bool:
    try:
        for data in some:
            data.read(0, 1)
    except CancelledError:
        raise
    except (Error, OSError) as error:
        progress.warn(f"nothing was freed, since what stays has no room to move, and: {error}")
        return False
    return True


class Residency:
    """One session's resident storages."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._copies: dict[Data, Resident] = {}  # replaced whole, so readers need no lock
        self._lock = threading.Lock()

    def copy_of(self, data: Data) -> Resident | None:
        copy = self._copies.get(data)
        return copy if copy and copy.block.is_alive else None

    def blocks(self) -> set[Block]:
        return {block for block in {copy.block for copy in self._copies.values()} if block.is_alive}

    def bytes_by_device(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for block in self.blocks():
            totals[block.device] = totals.get(block.device, 0) + block.nbytes
        return totals

    def load(self, wanted: dict[Data, str], device: str) -> None:
        """Make these data resident on a device. The strings name them in errors."""
        with self._lock:
            missing = {
                data: label
                for data, label in wanted.items()
                if (copy := self.copy_of(data)) is None or copy.block.device != device
            }
            if missing:
                self._replace(self._copies | self._new_block(missing, device))

    def _new_block(self, wanted: dict[Data, str], device: str) -> dict[Data, Resident]:
        placed, size = lay_out(wanted)
        block = self._budget.allocate(device, size)
        try:
            return populate(block, placed, ReadContext(resident_copy=self.copy_of))
        except BaseException:
            self._budget.free(block)
            raise

    def _replace(self, copies: dict[Data, Resident]) -> None:
        before = {copy.block for copy in self._copies.values()}
        self._copies = copies
        for block in before - {copy.block for copy in copies.values()}:
            self._budget.free(block)

    def with_twins(self, some: set[Data]) -> set[Data]:
        """These data, and their earlier selves from before a save, which share their copies."""
        copies = self._copies
        shared = {copies[data] for data in some if data in copies}
        return {data for data, copy in copies.items() if copy in shared}

    def unload(self, unwanted: set[Data] | None = None) -> None:
        """Drop some data, or all. What shared a block with it moves to a smaller one."""
        with self._lock:
            for device, latest in self._drop(unwanted):
                self._bring(latest, device)

    def _bring(self, latest: dict[Data, Data], device: str) -> None:
        """Put these values in a new block, and make each the copy of its keys."""
        made = self._new_block(dict.fromkeys(latest.values(), "a resident tensor"), device)
        self._replace(self._copies | {data: made[twin] for data, twin in latest.items()})

    def _drop(self, unwanted: set[Data] | None) -> list[tuple[str, dict[Data, Data]]]:
        """Return what had no room to move, and must be read again now that its block is gone."""
        kept = {d: c for d, c in self._copies.items() if unwanted is not None and d not in unwanted}
        shrunk = {copy.block for copy in set(self._copies.values()) - set(kept.values())}
        self._replace(kept)
        homeless = []
        for block in shrunk:
            staying = {data: copy for data, copy in kept.items() if copy.block is block}
            if isinstance(block, WorkerBlock) and block.settle():
                then = "`unload` of all of it frees it" if staying else "it is freed"
                size = format_size(block.nbytes)
                progress.notice(f"a program uses {size} on {block.device}; {then} when that ends")
            elif staying and block.is_alive:
                newest = {copy: data for data, copy in staying.items()}
                latest = {data: newest[copy] for data, copy in staying.items()}
                try:
                    self._bring(latest, block.device)
                except DeviceError:
                    if _can_be_read_again(newest.values()):
                        self._replace({d: c for d, c in self._copies.items() if d not in staying})
                        homeless.append((block.device, latest))
        return homeless

    def carry_over(self, twins: dict[Data, Data]) -> None:
        """Keep copies resident across a save, under the data of the new file."""
        with self._lock:
            self._copies = self._copies | {
                twins[data]: copy for data, copy in self._copies.items() if data in twins
            }
