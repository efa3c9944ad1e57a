"""GGUF: typed metadata, a table of tensors, then their bytes, each padded to an alignment."""

from graftd_daemon.formats.gguf.tensors import plan, read

__all__ = ["plan", "read"]
