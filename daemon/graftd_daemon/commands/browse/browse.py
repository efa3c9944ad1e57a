"""`browse`, which a terminal runs. The daemon only finds where it starts."""

from graftd_daemon.commands.framework import entries
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Here, Result, query
from graftd_daemon.commands.framework.entries import Entry
from graftd_daemon.commands.framework.weights import stored
from graftd_daemon.core.tree import select


class Start(Result, kw_only=True):
    entry: Entry


@query("browse", "Browse", "browse", "browse model/layers", since="0.2.0")
def browse(call: Call, path: Here = "/") -> Start:
    """Open the full-screen browser: a tree with sizes, and the selection's values beside it.

    It is a live client of the same session, and can search, check, compare and edit. `?` lists its
    keys, and `q` leaves it.
    """
    return Start(entry=entries.describe(call, *select.only(stored(call.root, path), path)))
