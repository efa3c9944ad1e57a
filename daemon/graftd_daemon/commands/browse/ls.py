"""`ls`: a directory's entries, a page at a time."""

from typing import Annotated

from msgspec import Meta

from graftd_daemon.commands.framework import entries, ranking
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag, Here, Param, Result, query
from graftd_daemon.commands.framework.entries import Entry
from graftd_daemon.commands.framework.ranking import NodeSort, Top
from graftd_daemon.core import tree
from graftd_daemon.core.tree import select
from graftd_protocol import paths

Count = Annotated[int, Meta(ge=0)]


class Listing(Result, kw_only=True):
    """`directory` is the one whose children are listed, or null if the matches themselves are."""

    entries: list[Entry]
    total: int
    directory: str | None
    revision: int


@query("ls", "Browse", "ls -l model/layers/0", "ls '**/*.bias'", "ls model --sort size")
def list_directory(
    call: Call,
    path: Here = "/",
    long: Annotated[bool, Flag("-l --long", "with type, shape, size and device")] = False,
    all: Annotated[bool, Flag("-a --all", "with hidden entries, such as __metadata__")] = False,
    itself: Annotated[
        bool, Flag("-d --directory", "the directory itself, not its entries")
    ] = False,
    prefix: Annotated[str, Param("only names that start with this")] = "",
    offset: Annotated[Count, Param("entries to skip")] = 0,
    limit: Annotated[Count | None, Param("the most entries to return")] = None,
    sort: NodeSort = None,
    top: Top = None,
) -> Listing:
    """List a directory, or what a pattern matches, in natural order.

    --sort ranks a directory by all the tensors below it. --top alone ranks by size.
    """
    key = sort or ("size" if top else None)
    found = select.select_parts(call.root, path)
    (parent, node), page = found[0], slice(offset, None if limit is None else offset + limit)
    wanted = slice(None) if key else page
    has_entries = node.is_directory or (all and node.children)
    if itself or not has_entries or select.is_pattern(path):
        total, found, directory = len(found), found[wanted], None
    else:
        names = tree.listing(node, all)
        names = [name for name in names if name.startswith(prefix)] if prefix else names
        total, directory = len(names), paths.spell(parent)
        found = [((*parent, name), node.children[name]) for name in names[wanted]]
    rows = ranking.ranked_nodes(call, found, key)[:top][page] if key else [(m, None) for m in found]
    listed = []
    for match, figure in rows:
        listed.append(entry := entries.describe(call, *match, sizes=long or bool(key)))
        entry.figure = None if key == "size" else figure
    return Listing(entries=listed, total=total, directory=directory, revision=call.history.revision)
