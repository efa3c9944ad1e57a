"""Orbax checkpoints: `_METADATA` gives the tree, and tensorstore reads its arrays."""

from graftd_daemon.formats import flax
from graftd_daemon.formats.api import Codec, Job, Plan
from graftd_daemon.formats.orbax.reader import read
from graftd_protocol.errors import UsageError


def plan(job: Job) -> Plan:
    raise UsageError(
        "graftd reads Orbax checkpoints, and does not write them; `save` or `export` to another "
        "format, such as out.msgpack for Flax or out.safetensors"
    )


CODEC = Codec(read, plan, flax.CODEC.convert)
