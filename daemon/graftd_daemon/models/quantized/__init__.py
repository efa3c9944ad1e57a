"""Quantized weights that are stored as several keys, such as codes beside their scales.

The session's tree stays as it is stored. These functions say which keys belong together.
"""

from graftd_daemon.models.quantized.group import Group
from graftd_daemon.models.quantized.index import (
    forget,
    group_at,
    groups,
    groups_under,
    keep_only,
    logical,
    unknown_method,
)

__all__ = [
    "Group",
    "forget",
    "group_at",
    "groups",
    "groups_under",
    "keep_only",
    "logical",
    "unknown_method",
]
