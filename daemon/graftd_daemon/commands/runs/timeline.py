"""`timeline`: how each layer moved through a run, and where the run went wrong."""

from typing import TYPE_CHECKING, Annotated, Literal

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Param, Record, Result, service
from graftd_daemon.commands.framework.run_files import Run, RunCheckpoint, described
from graftd_daemon.commands.inspect import picture_file
from graftd_daemon.commands.inspect.hist_heatmap import Picture, Replace
from graftd_daemon.core import progress, tree
from graftd_daemon.runs import disk_cache, members
from graftd_daemon.runs.members import Member
from graftd_protocol import urls
from graftd_protocol.errors import FormatError, NotFoundError, UsageError

if TYPE_CHECKING:
    from graftd_daemon.runs.divergence import Event


class TimelineRow(Record, kw_only=True):
    """One layer, with an item for each checkpoint, which is null where there is no figure.

    `norms` are L2 norms, and `changes` the L2 distances from the whole checkpoint before. Both
    leave out the NaN and Inf that `notFinite` counts.
    """

    path: str
    norms: list[float | None]
    changes: list[float | None]
    not_finite: list[int]


class Suspect(Record, kw_only=True):
    file: str
    step: int | None
    path: str
    kind: Literal["nan", "inf", "jump"]
    message: str


class Timeline(Result, kw_only=True):
    """`suspect` is the first NaN, Inf or jump, and `ok` means that there is none.

    `firstNotFinite` is the first NaN or Inf, which may come after a jump. `version` changes when
    the run's files do. If it is the call's `unless`, the result holds nothing else.
    """

    version: str
    checkpoints: list[RunCheckpoint]
    rows: list[TimelineRow]
    ok: bool = True
    suspect: Suspect | None = None
    first_not_finite: Suspect | None = None
    picture: str | None = None


def _suspect(member: Member, event: "Event | None") -> Suspect | None:
    return Suspect(file=member.file, step=member.step, **event._asdict()) if event else None


def _measure(call: Call, run: list[Member], path: str | None, by_tensor: bool) -> Timeline:
    from graftd_daemon.runs import divergence, figures, layers

    result = Timeline(version="", checkpoints=[], rows=[])
    rows, jumps = layers.Layers(len(run), by_tensor), divergence.Jumps()
    columns = {member.file: column for column, member in enumerate(run)}
    before: Member | None = None
    for member, found in figures.measured(run, path, call.context):
        rows.add(columns[member.file], found)
        if before and all(figure.drift.distance is None for figure in found):
            progress.warn(
                f"{member.name} could not be held against {before.name}, so has no change"
            )
        spoilt = _suspect(member, divergence.not_finite(found))
        result.first_not_finite = result.first_not_finite or spoilt
        result.suspect = result.suspect or spoilt
        if result.suspect is None:
            steps = None
            if before and before.step is not None and member.step is not None:
                steps = member.step - before.step
            result.suspect = _suspect(member, jumps.look(found, steps))
        before = member
    result.ok, result.checkpoints = result.suspect is None, list(map(described, run))
    result.rows = [TimelineRow(**vars(layer)) for layer in rows.rows.values()]
    result.rows.sort(key=lambda row: tree.natural(row.path))
    return result


def _without_unfinished(result: Timeline) -> None:
    """Leave out the checkpoints at the end that do not read yet."""
    while result.checkpoints and result.checkpoints[-1].problem:
        result.checkpoints.pop()
        for row in result.rows:
            del row.norms[-1], row.changes[-1], row.not_finite[-1]


def _draw(result: Timeline) -> bytes:
    from graftd_daemon.compute.pictures import timeline as chart

    labels = [each.name if each.step is None else str(each.step) for each in result.checkpoints]
    title, mark = "no NaN, Inf or jump", None
    if suspect := result.suspect:
        mark = [each.file for each in result.checkpoints].index(suspect.file)
        kind = {"nan": "NaN", "inf": "Inf", "jump": "jump"}[suspect.kind]
        title = f"first {kind}: {result.checkpoints[mark].name}, {suspect.path}"
    lanes = [chart.Lane(row.path, row.norms, row.changes, row.not_finite) for row in result.rows]
    return chart.draw(title, labels, lanes, mark)


@service(
    "timeline",
    "Runs",
    "timeline",
    "timeline model/layers/3 -o layer3.png",
    "timeline --follow",
    ordered=True,
    since="0.2.0",
)
def timeline(
    call: Call,
    run: Run,
    path: Annotated[
        str | None, Arg("PATH", "path", "the tensors; by default all but the optimizer's")
    ] = None,
    follow: Annotated[
        bool, Flag("--follow", "wait for whole checkpoints, and go on as they appear")
    ] = False,
    tensors: Annotated[bool, Flag("--tensors", "a row for each tensor, not each layer")] = False,
    output: Picture = None,
    force: Replace = False,
    unless: Annotated[str | None, Param("do nothing if the run is still at this `version`")] = None,
) -> Timeline:
    """Show each layer's norm and change through a run, and name the first NaN or jump.

    FILE is a folder of checkpoints, a quoted glob, or several files. Figures are kept on disk, so
    a new checkpoint costs only its own scan. It exits with 1 if it finds a NaN, an Inf or a jump.
    With `--follow` one call leaves out what is still being written, and the client calls again.
    """
    if output:
        picture_file.vet(output, force)
    if follow and any(map(urls.is_url, run)):
        raise UsageError("--follow needs a run on disk")
    found = members.listed(run, may_be_empty=follow)
    if follow and not found and unless is None:
        progress.notice("the run has no checkpoint yet")
    if follow:
        found = [member for member in found if member.is_settled]
    version = disk_cache.digest([member.version for member in found])
    if version == unless:
        return Timeline(version=version, checkpoints=[], rows=[])
    result = _measure(call, members.in_step_order(found, call.context), path, tensors)
    result.version = version
    if follow:
        _without_unfinished(result)
    if not result.rows and any(each.problem is None for each in result.checkpoints):
        raise NotFoundError(
            f"no checkpoint of the run has a floating-point tensor at {path or '/'}"
        )
    if not result.rows and not follow:
        first = result.checkpoints[0]
        raise FormatError(f"no checkpoint of the run can be read. {first.name}: {first.problem}")
    if output and result.rows:
        picture_file.save(output, _draw(result), force)
        result.picture = output
    return result
