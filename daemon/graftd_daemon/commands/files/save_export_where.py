"""Commands that write files."""

from typing import Annotated, Any

from msgspec.structs import replace

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Result, control, query
from graftd_daemon.commands.tensors.cast import spared_from_cast
from graftd_daemon.compute.cast import cast
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.edits.change import rewrite_tied
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.tensor import AnyTensor, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Container, new_dict
from graftd_daemon.encodings import ggml
from graftd_daemon.formats.api import Job
from graftd_daemon.formats.pickle import simplify
from graftd_daemon.models.torch import module_metadata, wrappers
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


class Saved(Written, kw_only=True):
    """`session` is the one that the caller is in now."""

    session: str
    revision: int
    unsaved: int


def _fields(written: sessions_save.Written, dry_run: bool) -> dict[str, Any]:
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
    request = sessions_save.Request(destination, call.context, format, limit, force, lossy, dry_run)
    written, session = sessions_save.save(
        call.registry, call.client, call.session, request, call.text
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
    """A node as a checkpoint of its own. A virtual directory becomes a dict like its own."""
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


def _cast_floats(job: Job, dtype: str) -> None:
    if dtype not in dtypes.FLOATS:
        raise UsageError(f"--dtype converts floating-point tensors, and {dtype} is not such a type")

    def convert(tensor: AnyTensor, path: Path) -> AnyTensor:
        assert isinstance(tensor, Tensor)
        return cast(tensor, dtype, job.spell(path))

    job.root = ggml.decode_all(job.root)
    floats = [(at, t) for at, t in tree.tensors(job.root) if t.dtype in dtypes.FLOATS - {dtype}]
    spared = spared_from_cast(job.root, [()], [at for at, _ in floats], dtype)
    floats = [(at, tensor) for at, tensor in floats if at not in spared]
    for at, tensor in floats:
        if not isinstance(tensor, Tensor):
            progress.notice(f"{job.spell(at)} is {tensor.encoding}, and keeps its dtype")
    targets = tuple(at for at, tensor in floats if isinstance(tensor, Tensor))
    job.root = wrappers.restated(job.root, rewrite_tied(job.root, targets, convert))
    job.dtype = dtype


@query(
    "export",
    "Files",
    "export state_dict weights.safetensors",
    "export / small/ --dtype bfloat16 --shard 2GB",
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
            "turn objects into dicts and NumPy values into tensors, for torch's safe loader",
        ),
    ] = False,
    ignore_checksums: Unchecked = False,
    flat: Annotated[
        bool, Flag("--flat", "join the keys of nested dicts with dots, as load_state_dict needs")
    ] = False,
    dry_run: Preview = False,
) -> Written:
    """Write a subtree to another file. The session stays as it is.

    A pickled module is written as its state dict.
    """
    call.context.verify_checksums = not ignore_checksums
    origin, node = select.only(select.select_parts(call.root, path), path)

    def prepare(job: Job) -> None:
        if isinstance(node.value, Container) and node.value.kind == "module":
            job.root = simplify.state_dict(job)
        elif weights_only:
            job.root = simplify.weights_only(job)
        if flat:
            job.root = simplify.flat(job)
        if dtype is not None:
            _cast_floats(job, dtypes.parse(dtype))

    limit = None if shard is None else parse_size(shard)
    request = sessions_save.Request(destination, call.context, format, limit, force, lossy, dry_run)
    root = subtree(call.root, origin, node)
    written = sessions_save.export(call.registry, call.session, request, origin, root, prepare)
    return Written(file=written.file, **_fields(written, dry_run))


class Location(Result, kw_only=True):
    file: str
    format: str


@query("where", "Files")
def where(call: Call) -> Location:
    """Print the file that `save` writes."""
    return Location(file=call.session.path, format=call.session.checkpoint.format)
