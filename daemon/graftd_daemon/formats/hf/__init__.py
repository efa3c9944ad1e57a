"""Hugging Face folders: safetensors or torch files, sharded or not, beside a config."""

from graftd_daemon.formats.api import Codec
from graftd_daemon.formats.hf.reader import read
from graftd_daemon.formats.hf.writer import plan

CODEC = Codec(read, plan)
