"""The tree of a checkpoint. `node` is used everywhere, so its names are here too."""

from graftd_daemon.core.tree.node import (
    NO_CHILDREN,
    Located,
    Node,
    entries,
    find,
    forget_listings,
    get,
    listing,
    natural,
    owner,
    tensors,
    walk,
)

__all__ = [
    "NO_CHILDREN",
    "Located",
    "Node",
    "entries",
    "find",
    "forget_listings",
    "get",
    "listing",
    "natural",
    "owner",
    "tensors",
    "walk",
]
