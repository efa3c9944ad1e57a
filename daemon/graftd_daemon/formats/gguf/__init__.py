"""GGUF: typed metadata, a table of tensors, then their bytes, each padded to an alignment."""

from graftd_daemon.formats.api import Candidate, Checkpoint, Codec, Job, Plan
from graftd_daemon.formats.gguf import split, tensors
from graftd_daemon.formats.gguf.metadata import as_strings
from graftd_daemon.formats.gguf_names import parts_of


def read(candidate: Candidate) -> Checkpoint:
    if parts_of(candidate.path):
        return split.read(candidate)
    checkpoint = tensors.read(candidate)
    split.notice_part(checkpoint)
    return checkpoint


def plan(job: Job) -> Plan:
    return split.plan(job) if parts_of(job.destination) else tensors.plan(job)


CODEC = Codec(read, plan, lambda job, _: as_strings(job))
