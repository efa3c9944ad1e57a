"""Hugging Face folders: safetensors or torch files, sharded or not, beside a config."""

from graftd_daemon.formats.hf.reading import read
from graftd_daemon.formats.hf.writing import plan

__all__ = ["plan", "read"]
