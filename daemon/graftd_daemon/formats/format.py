"""One row of the table of formats.

A format's module is imported at first need. It has `read(candidate) -> Checkpoint`, and if it can
be written, `plan(job) -> Plan`.
"""

import importlib
from collections.abc import Callable
from typing import NamedTuple

from graftd_daemon.encodings import ggml
from graftd_daemon.formats.checkpoint import Candidate, Checkpoint
from graftd_daemon.formats.planning import Job, Plan
from graftd_protocol.errors import UsageError


class Format(NamedTuple):
    name: str
    title: str
    module: str
    claims: Callable[[Candidate], bool]
    extensions: tuple[str, ...] = ()  # the first format with an extension is its default
    # Maps any path that means a checkpoint of this format to the one that names its session.
    locate: Callable[[str], str | None] | None = None
    writes_folders: bool = False

    def load(self) -> object:
        return importlib.import_module(f"graftd_daemon.formats.{self.module}")

    def read(self, candidate: Candidate) -> Checkpoint:
        checkpoint: Checkpoint = vars(self.load())["read"](candidate)
        return checkpoint

    def plan(self, job: Job) -> Plan:
        planner: Callable[[Job], Plan] | None = vars(self.load()).get("plan")
        if planner is None:
            raise UsageError(f"graftd cannot write {self.title}; save as .safetensors or .pt")
        if job.source.portable and job.source.format != self.name:
            job.root = job.source.portable(job)
        root, lost = job.root, list(job.lost)
        plan = planner(job)
        # Looking for GGUF's blocks only now saves every other save a pass over the tree.
        if job.lost != lost and (decoded := ggml.decode_all(root)) is not root:
            job.root, job.lost[:] = decoded, lost
            return planner(job)
        return plan
