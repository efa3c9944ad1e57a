"""The base of everything that a tree is made of, and that a journal may therefore hold."""

import itertools
import time

from msgspec import Struct


class Stored(Struct, frozen=True, eq=False, gc=False, tag_field="@"):
    """An immutable record, equal only to itself.

    The journal stores a record under its `tag` and its field names. A class may be renamed or
    moved, but a changed tag or field needs an entry in `sessions/journal/migrations.py`, and a new
    field needs a default. A field that is a list is a cache, and is not stored. Records never form
    cycles, which keeps a tree of 100,000 tensors out of the garbage collector's way.
    """


# Starting from the clock keeps these numbers apart from those in an earlier daemon's journal.
_serials = itertools.count(time.time_ns())


def fresh() -> int:
    """A number above all earlier ones: a new identity, or the rank of a new last entry."""
    return next(_serials)
