"""The daemon's connection to a scheduler, which lives on an event loop of its own."""

import asyncio
import contextlib
import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import dask.config
from distributed import Client, KilledWorker, Security

from graftd_daemon.compute.cluster import batch, settings
from graftd_protocol.errors import ClusterError

Outcome = TypeVar("Outcome")

_CENSUS_SECONDS = 0.5


class Member(NamedTuple):
    """A worker, as the scheduler knows it."""

    address: str
    host: str
    pid: int
    threads: int


def _census(dask_scheduler: Any) -> list[list[Any]]:
    """Run on the scheduler. graftd's own workers are named HOST/PID."""
    return [
        [w.address, host if pid == str(w.pid) else w.host, w.pid, w.nthreads]
        for w in dask_scheduler.workers.values()
        for host, _, pid in [str(w.name).partition("/")]
    ]


class Link:
    """`lost` says why the scheduler is out of reach, once it is. A link never comes back."""

    def __init__(self, address: str, security: Security) -> None:
        self.address, self.patience = address, settings.patience()
        self.workers: list[Member] = []
        self.tasks: Counter[str] = Counter()  # those done, by the worker's address
        self.lost: str | None = None
        self._topic = f"graftd-{uuid.uuid4().hex}"
        self._listeners: dict[object, Callable[[int], None]] = {}
        self._loop = asyncio.new_event_loop()
        # Each failure becomes an error for the user, and Dask would log its traceback too.
        for name in ("distributed", "tornado"):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [logging.NullHandler()], False
        self._loop.set_exception_handler(lambda *_: None)
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
        threading.Thread(target=self._serve, name="cluster", daemon=True).start()
        try:
            self._start(self._connect(security)).result()
        except Exception as error:
            self.close()
            reason = str(error.__cause__ or error) or "it does not answer"
            raise ClusterError(f"cannot use the scheduler at {address}: {reason}") from None

    def _serve(self) -> None:
        self._loop.run_forever()
        for task in (left := asyncio.all_tasks(self._loop)):
            task.cancel()
        if left:
            self._loop.run_until_complete(asyncio.wait(left, timeout=1))
        self._loop.close()

    def _start(self, job: Coroutine[Any, Any, Outcome]) -> futures.Future[Outcome]:
        try:
            return asyncio.run_coroutine_threadsafe(job, self._loop)
        except RuntimeError:  # the loop has closed
            job.close()
            raise self.loss() from None

    async def _connect(self, security: Security) -> None:
        self._client = Client(
            self.address,
            security=security,
            timeout=min(self.patience, 5),
            asynchronous=True,
            set_as_default=False,
            direct_to_workers=False,
        )
        await asyncio.wait_for(self._client, self.patience)
        self._client.subscribe_topic(self._topic, self._hear)
        await self._count()
        self._watcher = asyncio.create_task(self._watch())

    async def _count(self) -> None:
        found = await asyncio.wait_for(self._client.run_on_scheduler(_census), self.patience)
        self.workers = [Member(*worker) for worker in found]

    async def _watch(self) -> None:
        with contextlib.suppress(Exception):
            while self._client.status == "running":
                await self._count()
                await asyncio.sleep(_CENSUS_SECONDS)
        self.lost = self.lost or f"the scheduler at {self.address} was lost"

    def recount(self) -> None:
        """Bring `workers` up to date, if the scheduler answers soon."""
        with contextlib.suppress(Exception):
            self._start(self._count()).result(2)

    def loss(self) -> ClusterError:
        return ClusterError(
            f"{self.lost or f'the scheduler at {self.address} was lost'}, and nothing was changed. "
            "Run the command again to use this machine alone, or start another cluster first"
        )

    def _hear(self, event: tuple[float, tuple[str, int]]) -> None:
        _, (key, done) = event
        if listener := self._listeners.get(key):
            listener(done)

    def submit(
        self, packed: bytes, listener: Callable[[int], None]
    ) -> futures.Future[batch.Report]:
        """Run a batch. `listener` hears how many bytes are done, and cancelling stops it."""
        return self._start(self._run(packed, listener))

    async def _run(self, packed: bytes, listener: Callable[[int], None]) -> batch.Report:
        arguments = batch.VERSION, self._topic, packed
        future = None
        try:
            future = self._client.submit(batch.run, *arguments, pure=False)
            self._listeners[future.key] = listener
            while True:
                # A worker may freeze while it holds the result. Dask then drops it and runs the
                # task again, but a fetch that had begun would wait for ever.
                with contextlib.suppress(TimeoutError):
                    address, name, version, report = await asyncio.wait_for(future, self.patience)
                    break
        except KilledWorker as error:
            last = error.last_worker
            raise ClusterError(
                f"one task ended {error.allowed_failures + 1} workers, last "
                f"{batch.worker_name(last.host, last.pid)}; they may be out of memory"
            ) from None
        except (ImportError, AttributeError) as error:
            raise ClusterError(f"a worker lacks {batch.VERSION}: {error}") from None
        except Exception as error:
            with contextlib.suppress(Exception):
                await self._count()
                if self._client.status == "running":
                    return batch.Report([], ClusterError(f"a task failed: {error!r}"), 0, [], [])
            self.lost = self.lost or f"the scheduler at {self.address} was lost"
            raise self.loss() from None
        finally:
            if future is not None:
                del self._listeners[future.key]
                future.release()
        self.tasks[address] += 1
        return batch.unpack(name, version, report)

    def close(self) -> None:
        self.lost = self.lost or "the cluster was stopped"
        with contextlib.suppress(Exception):
            self._start(self._disconnect()).result(3)
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _disconnect(self) -> None:
        await self._client.close(timeout=2)
