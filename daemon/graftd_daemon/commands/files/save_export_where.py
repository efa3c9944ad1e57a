"""Commands that write files."""

import dataclasses
from typing import Annotated, Any

from msgspec.structs import replace

from graftd_daemon.commands.files.export_like import likeness
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Result, control, query
from graftd_daemon.commands.framework.reference_model import Accept, Pairs
from graftd_daemon.core import dtypes, tree
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, new_dict
from graftd_daemon.formats import write
from graftd_daemon.formats.api import Options
from graftd_daemon.models.quantized import guard
from graftd_daemon.models.torch import module_metadata
from graftd_daemon.sessions import save as sessions_save
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import parse_size

_DESTINATION = Arg("DEST", "file", "a file; one that ends in / is a Hugging Face folder")
Overwrite = Annotated[bool, Flag("-f --force", "overwrite without asking")]
Shard = Annotated[
    str | int | None,
    Flag("--shard", "split a folder's weights into files of at most this size", "SIZE"),
]
Format = Annotated[
    str | None,
    Flag("--format", "instead of the one that the extension implies", "FORMAT", "format"),
]
Lossy = Annotated[bool, Flag("--lossy", "leave out values that the format cannot hold")]
Unchecked = Annotated[
    bool, Flag("--ignore-checksums", "copy tensors whose stored checksum is wrong")
]
Preview = Annotated[
    bool, Flag("-n --dry-run", "list the files and the space needed, and change nothing")
]


class Written(Result, kw_only=True):
    """`bytes` counts what was written, which leaves out shards that no edit touched.

    The lists hold absolute paths; one that ends in / is a whole folder. `leftBehind` is what the
    source's folder holds and the destination does not get. A dry run writes 0 bytes.
    """

    file: str
    format: str
    bytes: int
    dry_run: bool
    written: list[str]
    kept: list[str]
    removed: list[str]
    left_behind: list[str]
    space_needed: int


class Exported(Written, kw_only=True):
    """`unused` lists the weights that `--like` with `--lossy` has left out."""

    unused: list[str]


class Saved(Written, kw_only=True):
    """`session` is the one that the caller is in now."""

    session: str
    revision: int
    unsaved: int


def _fields(written: write.Written, dry_run: bool) -> dict[str, Any]:
    summary = {"format": written.format, "bytes": written.nbytes, "dry_run": dry_run}
    return summary | written.files._asdict()


@control("save", "Files", "save", "save -n", "save pruned.safetensors", "save model/ --shard 2GB")
def save(
    call: Call,
    destination: Annotated[str | None, _DESTINATION] = None,
    force: Overwrite = False,
    shard: Shard = None,
    format: Format = None,
    lossy: Lossy = False,
    ignore_checksums: Unchecked = False,
    dry_run: Preview = False,
) -> Saved:
    """Write the checkpoint, atomically: the old file stays whole whatever goes wrong.

    With DEST you move to that file's session. If all the unsaved edits were yours, the session
    that you leave goes back to its own file, as a step that can be undone.
    """
    call.context.verify_checksums = not ignore_checksums
    limit = None if shard is None else parse_size(shard)
    options = Options(
        format=format,
        shard_bytes=limit,
        force=force,
        lossy=lossy,
        dry_run=dry_run,
        context=call.context,
    )
    written, session = sessions_save.save(
        call.registry, call.client, call.session, destination, options, call.text
    )
    history = session.view(call.client)
    return Saved(
        file=written.checkpoint.path if written.checkpoint else written.file,
        session=session.id,
        revision=history.revision,
        unsaved=history.state.unsaved_count,
        **_fields(written, dry_run),
    )


def subtree(root: Node, path: Path, node: Node) -> Node:
    """Make a node the root of a tree. A virtual directory becomes a dict of its holder's kind."""
    if node.value is not None and (isinstance(node.value, Container) or not node.children):
        return Node(node.value, node.children)
    home, holder = tree.owner(root, path)
    children = dict(node.children) if node.value is None else {path[-1]: node}
    if table := module_metadata.rebased(holder, path[len(home) :]):
        children.setdefault(module_metadata.NAME, table)
    kind = holder.value
    assert isinstance(kind, Container)
    is_plain = kind.type_name in ("", "collections.OrderedDict")
    return Node(replace(kind, identity=fresh()) if is_plain else new_dict(), children)


@query(
    "export",
    "Files",
    "export state_dict weights.safetensors",
    "export / small/ --dtype bfloat16 --shard 2GB",
    "export model tuned/ --like base/",
    ordered=True,
)
def export(
    call: Call,
    path: Annotated[str, Arg("PATH", "path", "what to write; keys are relative to it")],
    destination: Annotated[str, _DESTINATION],
    dtype: Annotated[
        str | None,
        Flag("--dtype", "convert floating-point tensors, as `cast` does", "DTYPE", "dtype"),
    ] = None,
    shard: Shard = None,
    force: Overwrite = False,
    format: Format = None,
    lossy: Lossy = False,
    weights_only: Annotated[
        bool,
        Flag(
            "--weights-only",
            "leave out a folder's training state, and make values plain for torch's safe loader",
        ),
    ] = False,
    ignore_checksums: Unchecked = False,
    flat: Annotated[
        bool, Flag("--flat", "join the keys of nested dicts with dots, as load_state_dict needs")
    ] = False,
    dry_run: Preview = False,
    like: Annotated[
        str | None,
        Flag("--like", "convert to this model's names, layout and dtypes", "BASE", "checkpoint"),
    ] = None,
    pairs: Pairs = None,
    accept: Accept = False,
) -> Exported:
    """Write a subtree to another file. The session stays as it is.

    A pickled module is written as its state dict. With `--like`, a folder also gets BASE's config
    and tokenizer, and nothing is written if a tensor would be missing or left over.
    """
    call.context.verify_checksums = not ignore_checksums
    origin, node = select.only(select.select_parts(call.root, path), path)
    options = Options(
        format=format,
        shard_bytes=None if shard is None else parse_size(shard),
        force=force,
        lossy=lossy,
        dry_run=dry_run,
        exporting=True,
        origin=origin,
        as_state_dict=True,
        weights_only=weights_only,
        flat=flat,
        dtype=None if dtype is None else dtypes.parse(dtype),
        context=call.context,
    )
    base, unused = None, list[str]()
    if like is not None:
        root, base, unused = likeness(call, (origin, node), like, pairs, accept, lossy, not dtype)
        options = dataclasses.replace(options, origin=(), weights_only=True, lossy=False)
    elif pairs or accept:
        raise UsageError("--pairs and --accept go with --like BASE")
    else:
        guard.warn_of_parts(call.root, [origin])
        root = subtree(call.root, origin, node)
    written = sessions_save.write_from(
        call.registry, call.session, root, destination, options, base
    )
    return Exported(file=written.file, unused=unused, **_fields(written, dry_run))


class Location(Result, kw_only=True):
    file: str
    format: str


@query("where", "Files")
def where(call: Call) -> Location:
    """Print the file that `save` writes."""
    return Location(file=call.session.path, format=call.session.checkpoint.format)
