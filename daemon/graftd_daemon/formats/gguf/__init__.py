"""GGUF: typed metadata, a table of tensors, then their bytes, each padded to an alignment."""

from graftd_daemon.formats.api import Codec
from graftd_daemon.formats.gguf.metadata import as_strings
from graftd_daemon.formats.gguf.tensors import plan, read

CODEC = Codec(read, plan, lambda job, _: as_strings(job))
