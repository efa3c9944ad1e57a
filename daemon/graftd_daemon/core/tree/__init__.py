"""The tree of a checkpoint. `node` is used everywhere, so its names are here too."""

from graftd_daemon.core.tree.node import (
    ANNOTATION,
    ITEM,
    NO_CHILDREN,
    Located,
    Node,
    Slot,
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
    "ANNOTATION",
    "ITEM",
    "NO_CHILDREN",
    "Located",
    "Node",
    "Slot",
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
