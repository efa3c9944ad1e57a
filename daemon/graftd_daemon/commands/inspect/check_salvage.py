"""Commands for a checkpoint that may be damaged, and so may have no session."""

import os
from functools import partial
from typing import Annotated

from graftd_daemon.commands.files.save_export_where import Format, Lossy, Overwrite
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Param, Record, Result, service
from graftd_daemon.commands.framework.other_checkpoint import on_disk
from graftd_daemon.commands.framework.weights import Raw, stored
from graftd_daemon.commands.programs.open_batch import Whole
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint, Options
from graftd_daemon.formats.open import canonical, whole_path
from graftd_daemon.formats.write import write_tree
from graftd_daemon.health.findings import Finding
from graftd_daemon.models.quantized import groups
from graftd_daemon.sessions import save
from graftd_protocol import paths
from graftd_protocol.errors import FormatError, UnreadFormatError, UsageError
from graftd_protocol.units import counted

SessionId = Annotated[str | None, Param("the id that `open` returned; or give `file`")]
File = Annotated[str | None, Param("the checkpoint's absolute path, even if it will not open")]


def path_of(call: Call, session: str | None, file: str | None) -> str:
    if session is not None:
        return call.registry.get(session).path
    if file is None:
        raise UsageError(f"{call.command.name} needs a `session` or a `file`")
    return canonical(file)


def _opened(call: Call, identifier: str | None, path: str) -> tuple[Checkpoint, Node]:
    """Return a session's tree with its unsaved edits, or else the file as it is on disk now."""
    if identifier is not None:
        session = call.registry.get(identifier)
        session.refresh(call.client)
        history = session.view(call.client)
        if history.state.unsaved:
            edits = counted(history.state.unsaved_count, "unsaved edit")
            stale = ", of a file that has changed since" if session.is_stale else ""
            progress.notice(f"this is the checkpoint with its {edits}{stale}")
        if history.state.unsaved or not session.is_stale:
            return call.hold(session.checkpoint), history.root
    checkpoint = on_disk(call, path)
    return checkpoint, checkpoint.root


def _can_be_rescued(path: str, context: ReadContext) -> bool:
    """Whether `salvage` would get a tensor out of a file that does not open."""
    from graftd_daemon.health import rescue
    from graftd_daemon.health.salvage import has_whole_tensor

    try:
        return rescue.takes(path) and has_whole_tensor(rescue.read(path).root, context)
    except FormatError:
        return False


def _stored(root: Node, text: str) -> list[tree.Located]:
    """Select nodes. The path of a quantized weight means all that it stores."""
    owners = {(*at[:-1], group.names[0]): group for at, group in groups(root).items()}
    if not owners or text.endswith("]"):
        return select.select_parts(root, text)
    found = (owners[at].stored if at in owners else [at] for at, _ in stored(root, text))
    return [(path, tree.get(root, path)) for own in found for path in own]


class Health(Result, kw_only=True):
    """`ok` means no damage, and with `strict` no warning either. `format` is null if it won't open.

    `checksums` counts those that held. `imports` are all the names that an unsafe load of its
    pickles would import or call, and `unusualImports` those that plain tensors do not need.

    `architecture` is the model class that its keys and shapes were held against, if any.
    """

    ok: bool
    file: str
    format: str | None
    tensors: int
    bytes: int
    checksums: int
    findings: list[Finding]
    imports: list[str]
    unusual_imports: list[str]
    salvageable: bool
    architecture: str | None


@service("check", "Inspect", "check", "check model --strict", takes_file=True, ordered=True)
def check(
    call: Call,
    path: Annotated[
        str | None, Arg("PATH", "path", "read only these tensors; all of them by default")
    ] = None,
    strict: Annotated[bool, Flag("--strict", "fail on warnings too")] = False,
    session: SessionId = None,
    file: File = None,
    raw: Raw = False,
    whole: Whole = False,
) -> Health:
    """Look for damage: NaN and Inf, bad checksums, truncation, missing shards or layers.

    It holds a model's keys and shapes against its architecture, reads the other files of its
    folder, warns of weights that are all zero, and lists what an unsafe load of a pickle would
    import. It works on a file that will not open. It exits with 1 only for damage, and with 2 for
    a format that graftd does not read.
    """
    from graftd_daemon.health import (
        architecture,
        folder_files,
        imports,
        members,
        quantized,
        rank_copies,
        structure,
        values,
    )
    from graftd_daemon.health.salvage import has_whole_tensor

    file = path_of(call, session, whole_path(file) if file and whole else file)
    nodes, checksums, format_name, model_class = [], 0, None, None
    try:
        checkpoint, root = _opened(call, session, file)
    except UnreadFormatError:
        raise
    except FormatError as error:
        findings = [Finding("damage", "file", str(error).removeprefix(f"{file}: "))]
        names = set(progress.current().imports)
        salvageable = _can_be_rescued(file, call.context)
    else:
        starts = select.outermost(_stored(root, path or "/"))
        nodes = [found for at, node in starts for found in tree.walk(node, at, hidden=True)]
        findings, checksums = (values if raw else quantized).examine(root, nodes, call.context)
        salvageable = any(
            finding.kind in ("checksum", "file") and finding.path for finding in findings
        ) and has_whole_tensor(root, call.context)
        config = architecture.config_of(root, checkpoint)
        verdict = architecture.examine(root, checkpoint)
        if verdict.unchecked:
            progress.notice(paths.printable(verdict.unchecked))
        if checkpoint.members:
            findings += members.examine(root, checkpoint, path is None, call.context)
        else:
            findings += structure.examine(root, checkpoint, config, verdict)
        findings += rank_copies.examine(checkpoint, [at for at, _ in starts], call.context)
        if path is None:
            findings += folder_files.examine(root, checkpoint, config, call.context)
        model_class = verdict.name
        names, format_name = set(checkpoint.imports), checkpoint.format
    findings += imports.examine(names)
    findings.sort(key=lambda finding: (finding.severity, tree.natural(finding.path or "")))
    for finding in findings:
        finding.message = paths.printable(finding.message)
    tensors = [node.value for _, node in nodes if isinstance(node.value, Tensor | Encoded)]
    return Health(
        ok=not any(strict or finding.severity == "damage" for finding in findings),
        file=file,
        format=format_name,
        tensors=len(tensors),
        bytes=sum({tensor.tie: tensor.nbytes for tensor in tensors}.values()),
        checksums=checksums,
        findings=findings,
        imports=sorted(map(paths.printable, names)),
        unusual_imports=list(map(paths.printable, imports.unusual(names))),
        salvageable=salvageable,
        architecture=model_class,
    )


class Loss(Record, kw_only=True):
    path: str
    reason: str


class Salvaged(Result, kw_only=True):
    """`unverified` of the `rescued` tensors had no checksum to vouch for their bytes."""

    file: str
    format: str
    bytes: int
    rescued: int
    unverified: int
    lost: list[Loss]


@service("salvage", "Inspect", "salvage rescued.pt", takes_file=True, ordered=True)
def salvage(
    call: Call,
    destination: Annotated[str, Arg("DEST", "file", "the new file")],
    force: Overwrite = False,
    format: Format = None,
    lossy: Lossy = False,
    session: SessionId = None,
    file: File = None,
) -> Salvaged:
    """Write the whole tensors of a truncated or damaged file to a new one, and list the lost.

    It works on a torch or safetensors file that will not open, and on any checkpoint that
    does. The damaged file is never changed.
    """
    from graftd_daemon.health import rescue
    from graftd_daemon.health.salvage import triage, without

    file = path_of(call, session, file)
    if canonical(destination) == file:
        raise UsageError(f"{file} is the damaged checkpoint itself; salvage to another name")
    try:
        checkpoint, root = _opened(call, session, file)
    except FormatError as error:
        if not rescue.takes(file):
            advice = "Of files that will not open, only torch and safetensors can be salvaged"
            shards = ", so try its shards one by one" if os.path.isdir(file) else ""
            raise FormatError(f"{error}. {advice}{shards}") from None
        checkpoint = rescue.read(file)
        root = checkpoint.root
    for problem in checkpoint.problems:
        progress.warn(problem)
    lost, kept, unverified = triage(root, call.context)
    if lost and not kept:
        raise FormatError(f"{file}: none of its {counted(len(lost), 'tensor')} is whole")
    options = Options(format=format, force=force, lossy=lossy, exporting=True, context=call.context)
    guard = partial(save.spare_edits, call.registry, canonical(destination))
    written = write_tree(without(root, list(lost)), destination, options, checkpoint, guard=guard)
    return Salvaged(
        file=written.file,
        format=written.format,
        bytes=written.nbytes,
        rescued=kept,
        unverified=unverified,
        lost=[Loss(path=paths.spell(at), reason=paths.printable(why)) for at, why in lost.items()],
    )
