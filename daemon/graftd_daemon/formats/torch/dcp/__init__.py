"""PyTorch distributed checkpoints: `.metadata` says where each chunk of each tensor is.

A chunk, or a value that is not a tensor, is a whole torch zip file inside one of the `.distcp`
files. It is not looked at until its values are needed.
"""

from graftd_daemon.formats.torch.dcp.reader import read
from graftd_daemon.formats.torch.dcp.writer import plan

__all__ = ["plan", "read"]
