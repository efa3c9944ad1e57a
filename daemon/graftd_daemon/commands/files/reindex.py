"""The command that rebuilds the index of a folder's shards."""

import os
from typing import Annotated

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag, Result, service
from graftd_daemon.commands.inspect.check_salvage import File, SessionId, path_of
from graftd_daemon.core import progress
from graftd_daemon.formats import registry as formats
from graftd_daemon.formats import write
from graftd_protocol import urls
from graftd_protocol.errors import (
    ExistsError,
    FormatError,
    NotFoundError,
    SourceChangedError,
    UsageError,
)
from graftd_protocol.units import counted, listed


class Reindexed(Result, kw_only=True):
    """`file` is the index. `changed` is false if it was right already, and so is not written.

    `added` and `removed` are the keys that only the new index lists, and only the old one.
    `moved` counts those that the old index put in another file.
    """

    file: str
    changed: bool
    dry_run: bool
    shards: list[str]
    tensors: int
    added: list[str]
    removed: list[str]
    moved: int


@service("reindex", "Files", "reindex", "reindex -n", takes_file=True, ordered=True, since="0.2.0")
def reindex(
    call: Call,
    dry_run: Annotated[bool, Flag("-n --dry-run", "show the effect without making it")] = False,
    force: Annotated[bool, Flag("-f --force", "write even in the Hugging Face cache")] = False,
    session: SessionId = None,
    file: File = None,
) -> Reindexed:
    """Rebuild a folder's shard index from the shards that are there.

    It works on a folder that will not open, and writes only the index. It refuses a key that is in
    two shards, shards of two sets, and a gap in their numbers.
    """
    path = path_of(call, session, file)
    if urls.is_url(path):
        raise UsageError(f"{path} is remote, and `reindex` writes only to local disk")
    if not os.path.exists(path):
        raise NotFoundError(f"{path}: no such file or folder")
    if not os.path.isdir(path) and not path.endswith(".index.json"):
        raise UsageError(f"{path} is one file; `reindex` takes a folder of shards, or its index")
    plan_index = formats.named("hf").codec.reindex
    assert plan_index
    try:
        new = plan_index(path)
    except FormatError as error:
        raise type(error)(f"cannot reindex {path}: {error}") from None
    if new.plan.files and new.in_hub_cache and not force:
        raise ExistsError(
            f"{path} is in the Hugging Face cache, so a new index changes what every program "
            "loads for that revision. Add -f to write anyway"
        )

    def guard(_: object) -> None:
        if changed := [shard.name for shard in new.shards if not shard.is_current]:
            raise SourceChangedError(f"{listed(changed)} changed meanwhile; nothing was written")

    if new.plan.files and dry_run:
        write.rehearse(new.plan, path)
    elif new.plan.files:
        write.execute(new.plan, path, guard, read_back=True, context=call.context)
        if (shared := call.registry.at(path)) and shared.unsaved_count:
            progress.notice("`reload` moves the session's unsaved edits to the new index")
    if removed := [key for key in new.before if key not in new.after]:
        what = counted(len(removed), "tensor")
        progress.warn(f"the old index lists {what} that no shard holds: {listed(removed)}")
    return Reindexed(
        file=new.file,
        changed=bool(new.plan.files),
        dry_run=dry_run,
        shards=[shard.path for shard in new.shards],
        tensors=len(new.after),
        added=[key for key in new.after if key not in new.before],
        removed=removed,
        moved=sum(new.before.get(key, name) != name for key, name in new.after.items()),
    )
