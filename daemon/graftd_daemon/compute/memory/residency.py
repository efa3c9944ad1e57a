"""Copies of storages in shared memory or on a device, under a budget.

They are kept outside the tree, so undo never moves memory.
"""

import contextlib
import os
import threading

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
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.data import Data
from graftd_protocol.errors import DeviceError
from graftd_protocol.units import format_size, parse_size

_GPU_SHARE = 0.9


def host_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(limit, "rb") as file:
            total = min(total, int(file.read()))
    return total


class Budget:
    """How much all sessions together may keep on each device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: set[Block] = set()
        self.limits: dict[str, int] = {}
        stated = os.environ.get("GRAFTD_MEMORY_BUDGET")
        self.limits[HOST] = parse_size(stated) if stated else host_memory() // 2

    @staticmethod
    def _pool(device: str) -> str:
        return HOST if device.startswith(HOST) else device

    def used(self, pool: str) -> int:
        blocks = [block for block in list(self._blocks) if block.is_alive]
        return sum(block.nbytes for block in blocks if self._pool(block.device) == pool)

    def resolve(self, device: str) -> str:
        if device == HOST:
            return device
        with WORKER.channel() as channel:
            name, total = channel.call("devices.describe", name=device)
        if total is not None:
            stated = os.environ.get("GRAFTD_GPU_BUDGET")
            self.limits[name] = parse_size(stated) if stated else int(total * _GPU_SHARE)
        return str(name)

    def allocate(self, device: str, nbytes: int) -> Block:
        pool = self._pool(device)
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
        self._blocks.discard(block)
        if isinstance(block, WorkerBlock):
            block.release()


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

    def unload(self, unwanted: set[Data] | None = None) -> None:
        """Drop some data, or all. What shared a block with it moves to a smaller one."""
        with self._lock:
            kept = {
                d: c for d, c in self._copies.items() if unwanted is not None and d not in unwanted
            }
            shrunk = {copy.block for data, copy in self._copies.items() if data not in kept}
            self._replace(kept)
            for block in shrunk & self.blocks():
                staying = {
                    data: "a resident tensor" for data, c in kept.items() if c.block is block
                }
                with contextlib.suppress(DeviceError):  # without room to move, the block stays
                    self._replace(self._copies | self._new_block(staying, block.device))

    def carry_over(self, twins: dict[Data, Data]) -> None:
        """Keep copies resident across a save, under the data of the new file."""
        with self._lock:
            self._copies = self._copies | {
                twins[data]: copy for data, copy in self._copies.items() if data in twins
            }
