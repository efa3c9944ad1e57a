"""Hugging Face folders: safetensors or torch files, sharded or not, beside a config."""

from graftd_daemon.formats.api import Codec
from graftd_daemon.formats.hf.file_diff import compare_files
from graftd_daemon.formats.hf.reader import read
from graftd_daemon.formats.hf.shard_index import reindex
from graftd_daemon.formats.hf.writer import plan

CODEC = Codec(read, plan, compare_files=compare_files, reindex=reindex)
