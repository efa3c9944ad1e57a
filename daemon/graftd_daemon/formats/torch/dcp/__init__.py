"""PyTorch distributed checkpoints: `.metadata` says where each chunk of each tensor is.

A chunk, or a value that is not a tensor, is a whole torch zip file inside one of the `.distcp`
files. It is not looked at until its values are needed.
"""

from graftd_daemon.formats.api import Codec
from graftd_daemon.formats.torch.dcp.reader import convert, copies, read
from graftd_daemon.formats.torch.dcp.writer import plan

CODEC = Codec(read, plan, convert, copies=copies)
