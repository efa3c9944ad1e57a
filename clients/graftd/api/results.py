"""The results of commands. Generated from the command table by `make generate`. Do not edit."""

from __future__ import annotations

import builtins
from typing import Any, Literal, NotRequired, TypedDict


class AddedToken(TypedDict):
    """`pieces` are the ids that the tokenizer made of it before."""

    content: str
    id: int
    pieces: list[int]


class AddedTokens(TypedDict):
    """`rows` is the token table's size now. `known` has the ids of tokens that were not new."""

    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    added: list[AddedToken]
    known: dict[str, int]
    rows: int


class Attached(TypedDict):
    id: int
    author: str
    program: str
    pid: int | None
    you: bool
    editing: bool


class AttachedCluster(TypedDict):
    notices: list[str]
    warnings: list[str]
    cluster: ClusterState | None


class Best(TypedDict):
    """The checkpoint without damage that has the lowest loss or the highest score at `path`."""

    file: str
    path: str


class Change(TypedDict):
    """`graftd/didChange`. `client` is the id of the connection that made it, if one did."""

    session: str
    revision: int
    author: str
    paths: list[str]
    action: str
    command: str
    moves: list[list[list[str]]]
    unsaved: int
    client: int | None


class ChangeMap(TypedDict):
    """The stacks in which something changed. `others` are changed tensors outside any stack."""

    grids: list[MapGrid]
    others: list[MapCell]
    largest: float


class Chunk(TypedDict):
    """`data` is base64 in JSON. `bytes` is the size of the whole tensor."""

    notices: list[str]
    warnings: list[str]
    dtype: str
    shape: list[int]
    bytes: int
    data: builtins.bytes
    revision: int


class ClusterState(TypedDict):
    """`lost` says why the cluster cannot be used, if it cannot."""

    address: str
    schedulerFile: str | None
    workers: list[ClusterWorker]
    lost: str | None


class ClusterWorker(TypedDict):
    """`tasks` counts those that it has done for this daemon."""

    pid: int
    host: str
    tasks: int


class Company(TypedDict):
    notices: list[str]
    warnings: list[str]
    clients: list[Attached]


class ComparedOutput(TypedDict):
    """How an output differs. `equal` means within the tolerances.

    The figures cover the places that are finite on both sides, and are null if there are none.
    `nonFinite` counts the other places that differ."""

    name: str
    edited: Produced | None
    other: Produced | None
    equal: bool
    identical: bool
    maxDifference: float | None
    relativeNorm: float | None
    cosine: float | None
    nonFinite: int


class Conversion(TypedDict):
    """A tensor that is cut from another, joined from several, or has its axes in another order."""

    old: list[str]
    new: str
    sure: bool
    applied: bool
    reason: str


class DaemonState(TypedDict):
    """`worker` is the pid of the torch worker, if it is running.

    `recoverable` are files with edits from an earlier daemon, which opening brings back.
    `waiting` has the details of those, and of edits that other machines have open."""

    notices: list[str]
    warnings: list[str]
    pid: int
    version: str
    socket: str
    started: float
    worker: int | None
    sessions: list[SessionState]
    budgets: list[DeviceBudget]
    recoverable: list[str]
    waiting: list[WaitingEdits]
    held: list[HeldFile]
    cluster: ClusterState | None


class Dependency(TypedDict):
    """Another checkpoint that unsaved edits still read from. `reason` is why it has no copy."""

    file: str
    bytes: int
    state: Literal["copied", "copying", "held", "lost"]
    reason: str


class DeviceBudget(TypedDict):
    device: str
    used: int
    limit: int


class Devices(TypedDict):
    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    tensors: list[Tagged]


class Difference(TypedDict):
    """`before` and `after` describe the two sides. `old` is a renamed tensor's earlier path.

    A changed tensor of one shape has `changed` of its `count` elements outside the tolerance.
    `maxAbs`, `relativeNorm` (|after - before| / |before|) and `cosine` are over the positions that
    are finite on both sides, and are left out where they are undefined. A tensor of one element
    also has `oldValue` and `newValue`."""

    path: str
    kind: Literal["added", "changed", "removed", "renamed"]
    tensor: bool
    old: NotRequired[str]
    before: NotRequired[str]
    after: NotRequired[str]
    aspects: NotRequired[list[Literal["attributes", "device", "dtype", "shape", "value", "values"]]]
    count: NotRequired[int]
    changed: NotRequired[int]
    newNan: NotRequired[int]
    newInf: NotRequired[int]
    maxAbs: NotRequired[float]
    relativeNorm: NotRequired[float]
    cosine: NotRequired[float]
    oldValue: NotRequired[str]
    newValue: NotRequired[str]
    bytes: NotRequired[int]


class Differences(TypedDict):
    """From `before` to `after`, which is this session. `ok` means that nothing differs.

    `omitted` differences were cut by `top`. The `map` shows them all."""

    notices: list[str]
    warnings: list[str]
    ok: bool
    before: str
    after: str
    differences: list[Difference]
    unchanged: int
    files: list[FileDifference]
    omitted: int
    map: ChangeMap | None


class Digest(TypedDict):
    """`key` is the container keys from the root. A sparse or quantized tensor has `denseSha256`."""

    path: str
    key: list[Any]
    dtype: str
    shape: list[int] | None
    sha256: str | None
    denseSha256: str | None


class Digests(TypedDict):
    notices: list[str]
    warnings: list[str]
    tensors: list[Digest]


class Directory(TypedDict):
    notices: list[str]
    warnings: list[str]
    path: str


class DiskUsage(TypedDict):
    """`omitted` entries were cut by `top`, and count in `total`."""

    notices: list[str]
    warnings: list[str]
    entries: list[Usage]
    total: Usage
    omitted: int


class Downloaded(TypedDict):
    """Each copy is an offset in the window, an offset in the block, and a count of bytes."""

    notices: list[str]
    warnings: list[str]
    copies: list[list[int]]
    done: bool


class Drawing(TypedDict):
    """`nodes` has producers before their consumers. `omitted` counts those past the limit."""

    notices: list[str]
    warnings: list[str]
    nodes: list[Drawn]
    omitted: int
    focus: str | None


class Drawn(TypedDict):
    """`index` is the node's place in the file, and `inputs` and `controls` are such places.

    A `static` node is computed from constants alone. One that is not `inside` lies beyond the
    scope that was asked for, and touches it."""

    index: int
    path: str
    name: str
    op: str
    type: str
    inputs: list[int]
    controls: list[int]
    static: bool
    inside: bool


class EachReport(TypedDict):
    """`ok` means that no checkpoint failed, had a finding, or was left with unsaved edits."""

    notices: list[str]
    warnings: list[str]
    ok: bool
    dryRun: bool
    rows: list[EachRow]


class EachRow(TypedDict):
    """`unsaved` means that the script ended on an edit, which was dropped.

    `results` are those of its commands, and `output` is what a script printed.
    `bytesAfter` is its size after a save in place."""

    file: str
    name: str
    step: int | None
    bytes: int
    problem: str | None
    outcome: Literal["done", "failed", "saved", "unsaved", "would save"]
    results: list[Any]
    output: str
    bytesAfter: int | None


class Edited(TypedDict):
    """`effects` is filled by a dry run. `moves` are groups of simultaneous moves, in order."""

    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]


class Entry(TypedDict):
    """A tensor may also be a directory, of the longer keys that start with its own.

    `op` is set on the nodes of a graph, which `node` describes. `value` is the name of the
    node's output by which `find` matched it. `figure` is what `--sort` ranked it by."""

    name: str
    path: str
    kind: Literal["directory", "tensor", "value"]
    directory: bool
    type: NotRequired[str]
    op: NotRequired[str]
    children: NotRequired[int]
    dtype: NotRequired[str]
    shape: NotRequired[list[int]]
    parameters: NotRequired[int]
    bytes: NotRequired[int]
    device: NotRequired[str]
    requiresGrad: NotRequired[bool]
    resident: NotRequired[str]
    quantized: NotRequired[Quantized]
    preview: NotRequired[str]
    note: NotRequired[str]
    value: NotRequired[str]
    figure: NotRequired[int | float]
    hidden: NotRequired[bool]
    changed: NotRequired[bool]


class Evaluated(TypedDict):
    """`loss` is the mean over all `tokens` but the first, in nats. `perplexity` is its exponential.

    `copiedBytes` counts the weights that transformers converted, and so did not use in place."""

    notices: list[str]
    warnings: list[str]
    perplexity: float
    loss: float
    tokens: int
    windows: int
    generated: str | None
    device: str
    dtype: str
    copiedBytes: int


class EventFile(TypedDict):
    notices: list[str]
    warnings: list[str]
    file: str
    nodes: int
    histograms: int


class Exported(TypedDict):
    """`unused` lists the weights that `--like` with `--lossy` has left out."""

    notices: list[str]
    warnings: list[str]
    file: str
    format: str
    bytes: int
    dryRun: bool
    written: list[str]
    kept: list[str]
    removed: list[str]
    leftBehind: list[str]
    spaceNeeded: int
    unused: list[str]


class ExtractedAdapter(TypedDict):
    """Shares are of the sum of the squared differences, and `captured` is of the whole model's."""

    notices: list[str]
    warnings: list[str]
    file: str
    bytes: int
    rank: int
    captured: float
    layers: list[ExtractedLayer]
    leftOut: list[LeftOut]


class ExtractedLayer(TypedDict):
    """`name` is the loaded weight's, and `captured` the share of its own difference."""

    name: str
    captured: float


class Fed(TypedDict):
    name: str
    dtype: str
    shape: list[int]
    source: str


class Fetched(TypedDict):
    """`value` is a wire value with three more tags.

    `tensor` gives an index into `views`, `encoded` a sparse or quantized tensor as
    [encoding, dtype, shape, settings, parts], and `opaque` an object's description, beside a
    `handle` by which `put` takes the object back."""

    notices: list[str]
    warnings: list[str]
    path: str
    revision: int
    value: Any
    metadata: Any
    views: list[View]
    regions: list[Region]
    blocks: list[Memory]
    ticket: str | None


class FileDifference(TypedDict):
    """A file of a model folder that is not in its tree. `name` is relative to the folder."""

    name: str
    kind: Literal["added", "changed", "removed"]
    summary: str


class Finding(TypedDict):
    """For NaN and Inf, `count` is how many there are and `index` is where the first one is."""

    severity: Literal["damage", "warning"]
    kind: Literal[
        "checksum",
        "config",
        "extra",
        "file",
        "index",
        "inf",
        "layers",
        "missing",
        "nan",
        "pickle",
        "ranks",
        "scale",
        "shape",
        "tokenizer",
        "variance",
        "zeros",
    ]
    message: str
    path: str | None
    count: int | None
    index: list[int] | None


class Fit(TypedDict):
    """`ok` means that a strict load would succeed, after any changes that were applied."""

    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    ok: bool
    matched: int
    missing: list[Misfit]
    unexpected: list[Misfit]
    misshapen: list[Misfit]
    renames: list[Proposal]
    conversions: list[Conversion]


class Flow(TypedDict):
    """A null `dtype`, `shape` or size is unknown, and a size may be a name. `type` spells both."""

    name: str
    dtype: str | None
    shape: list[int | str | None] | None
    type: str


class GraphAttribute(TypedDict):
    """`value` is a wire value."""

    name: str
    value: Any
    text: str


class GraphEdge(TypedDict):
    """`path` is the node at the other end, or null if there is none.

    The edge goes from the producer's `output` to the consumer's input `index`, which is what
    `rewire` takes. A value that is read inside a subgraph has no index."""

    name: str
    dtype: str | None
    shape: list[int | str | None] | None
    type: str
    path: str | None
    op: str | None
    kind: Literal["control", "data", "subgraph"]
    index: int | None
    output: int


class GraphEnd(TypedDict):
    """An input or an output of the graph. `path` is the node that gives it."""

    name: str
    dtype: str | None
    shape: list[int | str | None] | None
    type: str
    path: str


class GraphNode(TypedDict):
    """`name` is as the file has it. `dtype` and `shape` are those of the first output."""

    notices: list[str]
    warnings: list[str]
    path: str
    name: str
    op: str
    dtype: str | None
    shape: list[int | str | None] | None
    inputs: list[GraphEdge]
    outputs: list[Flow]
    consumers: list[GraphEdge]
    attributes: list[GraphAttribute]
    isGraphOutput: bool
    text: str


class GraphSummary(TypedDict):
    """A GraphDef declares no outputs, so there they are the computed values that nothing uses."""

    nodes: int
    inputs: list[GraphEnd]
    outputs: list[GraphEnd]
    irVersion: int | None
    opsets: list[Opset]


class Grid(TypedDict):
    """A page of the last two axes, as rows of wire values. A vector is one row.

    `row` and `column` are where the page starts, and `indices` select along the other axes."""

    notices: list[str]
    warnings: list[str]
    path: str
    dtype: str
    shape: list[int]
    indices: list[int]
    row: int
    column: int
    totalRows: int
    totalColumns: int
    values: list[list[Any]]
    revision: int


class GroupRate(TypedDict):
    """`initial` is the rate that its schedule starts from. A rate that is no number is null."""

    path: str
    lr: float | None
    initial: float | None


class Hdf5Names(TypedDict):
    """Wire values, in the order of h5py's `visit`."""

    notices: list[str]
    warnings: list[str]
    names: list[Any]


class Health(TypedDict):
    """`ok` means no damage, and with `strict` no warning either. `format` is null if it won't open.

    `checksums` counts those that held. `imports` are all the names that an unsafe load of its
    pickles would import or call, and `unusualImports` those that plain tensors do not need.

    `architecture` is the model class that its keys and shapes were held against, if any."""

    notices: list[str]
    warnings: list[str]
    ok: bool
    file: str
    format: str | None
    tensors: int
    bytes: int
    checksums: int
    findings: list[Finding]
    imports: list[str]
    unusualImports: list[str]
    salvageable: bool
    architecture: str | None


class Heatmap(TypedDict):
    """The tensor as a matrix, whose rows are its first `rowAxes` axes, shrunk to cells.

    Cell (i, j) covers rows `rowEdges[i]` up to `rowEdges[i + 1]`, and columns likewise. Its value
    is the `pool` of its finite elements, or null if it has none. `flagged` lists the cells that
    hold NaN or Inf, as [i, j, NaN count, Inf count], and `flaggedAt` has for each the flat index
    of its first NaN, or else of its first Inf. `low` and `high` are the ends of the colour scale.
    If the picture was saved to `file`, `values`, `flagged` and `flaggedAt` are empty."""

    notices: list[str]
    warnings: list[str]
    path: str
    dtype: str
    shape: list[int]
    rowAxes: int
    rowEdges: list[int]
    columnEdges: list[int]
    pool: str
    values: list[list[float | None]]
    flagged: list[list[int]]
    flaggedAt: list[int]
    low: float
    high: float
    nan: int
    inf: int
    file: str | None


class Held(TypedDict):
    device: str
    bytes: int


class HeldFile(TypedDict):
    """A deleted or replaced file whose disk space the daemon still holds.

    `why` is `edits` (unsaved ones), `undo`, `borrowed` (an edit or its undo takes tensors from it)
    or `command` (one is running, or just was). `heldBy` is the file to `close`, where it is known.
    A file that several sessions need is listed for each."""

    file: str
    bytes: int
    why: str
    heldBy: str | None


class Help(TypedDict):
    notices: list[str]
    warnings: list[str]
    text: str


class Histogram(TypedDict):
    """Bin i holds `edges[i] <= x < edges[i + 1]`, and the last also its upper edge.

    `below` and `above` count finite values outside the edges. With no finite value there are no
    bins. `discrete` says that each bin holds one integer."""

    notices: list[str]
    warnings: list[str]
    path: str
    tensors: int
    edges: list[float]
    counts: list[int]
    discrete: bool
    below: int
    above: int
    nan: int
    inf: int
    statistics: Statistics
    file: str | None


class LearningRates(TypedDict):
    """The rates after the edit, and the paths of the schedulers."""

    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    groups: list[GroupRate]
    schedulers: list[str]


class LeftOut(TypedDict):
    """A tensor that differs and that a LoRA cannot hold. `share` is of the whole difference."""

    path: str
    reason: str
    share: float


class Linked(TypedDict):
    """The parameters of each group that has any, in the order of its slots."""

    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    groups: list[LinkedGroup]


class LinkedGroup(TypedDict):
    group: int
    parameters: list[str]


class Listing(TypedDict):
    """`directory` is the one whose children are listed, or null if the matches themselves are."""

    notices: list[str]
    warnings: list[str]
    entries: list[Entry]
    total: int
    directory: str | None
    revision: int


class Location(TypedDict):
    notices: list[str]
    warnings: list[str]
    file: str
    format: str


class Log(TypedDict):
    """`script` is filled on request."""

    notices: list[str]
    warnings: list[str]
    entries: list[Logged]
    script: list[str]


class Logged(TypedDict):
    """`action` is edit, undo, redo, revert, save or reload. `time` is in Unix seconds."""

    revision: int
    action: str
    author: str
    command: str
    time: float
    effects: list[str]


class Loss(TypedDict):
    path: str
    reason: str


class MapCell(TypedDict):
    """One tensor. `nan` means a new NaN or Inf, and `unmeasured` a change with no relative size.

    `shade` is `relativeNorm` as a share of the map's largest."""

    path: str
    state: Literal["added", "changed", "nan", "removed", "renamed", "same", "unmeasured"]
    relativeNorm: float | None
    shade: float | None


class MapGrid(TypedDict):
    """The layers below `path`. `cells[layer][kind]` is null where a layer has no such tensor.

    A layer's experts are one kind, and their cell is that of the most changed."""

    path: str
    layers: list[str]
    kinds: list[str]
    cells: list[list[MapCell | None]]


class Matches(TypedDict):
    notices: list[str]
    warnings: list[str]
    entries: list[Entry]
    total: int


class Mean(TypedDict):
    """`weights` sum to 1, and the first is this checkpoint's. `kept` tensors are not floats."""

    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    averaged: int
    kept: int
    weights: list[float]


class Measured(TypedDict):
    """`total` takes all the values together, those of tied tensors once.

    `omitted` tensors were cut by `top`, and count in `total`."""

    notices: list[str]
    warnings: list[str]
    tensors: list[Statistics]
    total: Statistics
    omitted: int


class Memory(TypedDict):
    """A block. The ticket collects a descriptor for each, which as a rule maps it.

    With `cuda`, a device's handle, the memory stays for as long as the descriptor is open. With
    `download`, the descriptor maps a window, through which that method passes the block."""

    bytes: int
    cuda: dict[str, Any] | None
    download: int | None


class Merged(TypedDict):
    """`replaced` are the tensors that the adapter holds whole, and `tokens` its trained rows."""

    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    layers: list[MergedLayer]
    replaced: list[str]
    rankStabilised: bool
    strength: float
    tokens: dict[str, list[int]]


class MergedLayer(TypedDict):
    """`transposed` means that the weight is stored as inputs by outputs."""

    path: str
    rank: int
    scale: float
    transposed: bool
    dora: bool


class MergedModels(TypedDict):
    """`files` are the other models, in order. `kept` tensors are not floats.

    Each setting that the method has is a list of its values from the first layer to the last."""

    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    method: str
    merged: int
    kept: int
    files: list[str]
    weights: list[list[float]] | None
    density: list[float] | None
    t: list[float] | None
    seed: int | None


class MethodCall(TypedDict):
    """A method's name, such as `rm`, and its parameters but for `session`."""

    method: str
    params: dict[str, Any]


class Misfit(TypedDict):
    """`shape` is this checkpoint's and `expected` the reference's; each null where it has none."""

    key: str
    shape: list[int] | None
    expected: list[int] | None


class Opened(TypedDict):
    notices: list[str]
    warnings: list[str]
    session: str
    revision: int
    file: str
    format: str
    unsaved: int


class Opset(TypedDict):
    domain: str
    version: int


class Outcomes(TypedDict):
    """`equal` says that both sides have every output, and agree within the tolerances.

    Causal language models give the last four fields in place of `inputs` and `outputs`. `kl` is
    the mean over tokens of KL(before, after), and `agreement` the share of equal top tokens."""

    notices: list[str]
    warnings: list[str]
    inputs: list[Fed]
    outputs: list[ComparedOutput]
    equal: bool
    kl: float | None
    agreement: float | None
    perplexity: Perplexities | None
    tokens: int | None


class Outline(TypedDict):
    notices: list[str]
    warnings: list[str]
    rows: list[Row]


class Parameters(TypedDict):
    notices: list[str]
    warnings: list[str]
    parameters: int
    tensors: int


class Perplexities(TypedDict):
    before: float
    after: float


class Printed(TypedDict):
    notices: list[str]
    warnings: list[str]
    nodes: list[Shown]


class Produced(TypedDict):
    """One side's output. `top` ranks its first row, if it has one score for each class."""

    name: str
    dtype: str
    shape: list[int]
    top: list[RankedClass]
    nans: int


class Proposal(TypedDict):
    old: str
    new: str
    sure: bool
    applied: bool
    reason: str


class Quantized(TypedDict):
    """The weight that an entry is, or holds the codes of. `bits` counts its scales too."""

    path: str
    scheme: str
    shape: list[int] | None
    bits: float | None


class RankedClass(TypedDict):
    index: int
    label: str | None
    score: float


Region = list[Any]


class Reindexed(TypedDict):
    """`file` is the index. `changed` is false if it was right already, and so is not written.

    `added` and `removed` are the keys that only the new index lists, and only the old one.
    `moved` counts those that the old index put in another file."""

    notices: list[str]
    warnings: list[str]
    file: str
    changed: bool
    dryRun: bool
    shards: list[str]
    tensors: int
    added: list[str]
    removed: list[str]
    moved: int


class Renamed(TypedDict):
    notices: list[str]
    warnings: list[str]
    revision: int
    unsaved: int
    dryRun: bool
    effects: list[str]
    moves: list[list[list[str]]]
    renamed: int


class Residence(TypedDict):
    """`tensors` and `bytes` are what was named; `resident` is all that the session now holds."""

    notices: list[str]
    warnings: list[str]
    tensors: int
    bytes: int
    resident: list[Held]


class Result(TypedDict):
    notices: list[str]
    warnings: list[str]


class Row(TypedDict):
    """`repeat` numbered siblings of one structure are shown once, under a label like {0..11}."""

    depth: int
    label: str
    repeat: int
    last: bool
    entry: Entry


class RunCheckpoint(TypedDict):
    """`name` is `file` without the folders that the run shares. `problem` says what is wrong."""

    file: str
    name: str
    step: int | None
    bytes: int
    problem: str | None


class RunListing(TypedDict):
    notices: list[str]
    warnings: list[str]
    checkpoints: list[RunCheckpoint]


class RunTable(TypedDict):
    notices: list[str]
    warnings: list[str]
    columns: list[str]
    rows: list[TableRow]
    best: Best | None
    csv: str | None


class Salvaged(TypedDict):
    """`unverified` of the `rescued` tensors had no checksum to vouch for their bytes."""

    notices: list[str]
    warnings: list[str]
    file: str
    format: str
    bytes: int
    rescued: int
    unverified: int
    lost: list[Loss]


class Saved(TypedDict):
    """`session` is the one that the caller is in now."""

    notices: list[str]
    warnings: list[str]
    file: str
    format: str
    bytes: int
    dryRun: bool
    written: list[str]
    kept: list[str]
    removed: list[str]
    leftBehind: list[str]
    spaceNeeded: int
    session: str
    revision: int
    unsaved: int


class Scheme(TypedDict):
    """`bits` is for each value, with its share of the scales, and null if it cannot be decoded."""

    name: str
    tensors: int
    parameters: int
    bytes: int
    bits: float | None


class SessionState(TypedDict):
    session: str
    file: str
    format: str
    revision: int
    unsaved: int
    private: bool
    clients: list[Attached]
    resident: list[Held]


class Shaped(TypedDict):
    path: str
    shape: list[int]


class Shapes(TypedDict):
    notices: list[str]
    warnings: list[str]
    tensors: list[Shaped]


class Share(TypedDict):
    name: str
    tensors: int
    parameters: int
    bytes: int


class Shown(TypedDict):
    """`value` is the node as a wire value, if it is a literal or holds only literals."""

    path: str
    text: str
    value: Any


class Start(TypedDict):
    notices: list[str]
    warnings: list[str]
    entry: Entry


class Statistics(TypedDict):
    """`min`, `max`, `absmax`, `mean` and `std` are of the finite values, and null if none is.

    `std` is that of the population. Complex numbers count by their magnitude."""

    path: str
    dtype: str | None
    shape: list[int] | None
    count: int
    min: int | float | None
    max: int | float | None
    absmax: int | float | None
    mean: float | None
    std: float | None
    zeros: int
    nan: int
    inf: int


class Status(TypedDict):
    """`stale` means that the file has changed on disk since it was read."""

    notices: list[str]
    warnings: list[str]
    file: str
    revision: int
    unsaved: int
    changes: list[Logged]
    dependencies: list[Dependency]
    stale: bool
    canUndo: bool
    canRedo: bool


class StoredItem(TypedDict):
    """`key` and `value` are wire values. `type` is the name of the Python class that would load."""

    key: Any
    path: str
    type: str
    hidden: NotRequired[bool]
    directory: NotRequired[bool]
    value: NotRequired[Any]
    text: NotRequired[str]
    dtype: NotRequired[str]
    shape: NotRequired[list[int]]


class StoredItems(TypedDict):
    notices: list[str]
    warnings: list[str]
    format: str
    items: list[StoredItem]


class StoredPiece(TypedDict):
    """Numbers and records come as bytes, which go on at the offset `next`, if that is set.

    A record's NumPy description is `layout`. Strings and ragged items come at once, as a list of
    wire values. Of a tensor that has none of these, `data` and `items` are both null."""

    notices: list[str]
    warnings: list[str]
    data: builtins.bytes | None
    next: int | None
    layout: str | None
    items: Any


class Summary(TypedDict):
    """`classes` are the classes and functions that a pickle names, apart from tensors' own."""

    notices: list[str]
    warnings: list[str]
    file: str
    format: str
    fileBytes: int
    files: list[str]
    path: str
    tensors: int
    parameters: int
    bytes: int
    unreachable: int
    values: int
    dtypes: list[Share]
    devices: list[Share]
    schemes: list[Scheme]
    ties: list[list[str]]
    classes: list[str]
    metadata: list[list[str]]
    hidden: list[str]
    problems: list[str]
    unsaved: int
    graph: GraphSummary | None


class Suspect(TypedDict):
    file: str
    step: int | None
    path: str
    kind: Literal["inf", "jump", "nan"]
    message: str


class TableRow(TypedDict):
    """`values` are wire values by path, and null where the checkpoint has none."""

    file: str
    name: str
    step: int | None
    bytes: int
    problem: str | None
    health: Literal["damaged", "ok", "unchecked", "unreadable"]
    values: dict[str, Any]


class Tagged(TypedDict):
    path: str
    device: str


class Timeline(TypedDict):
    """`suspect` is the first NaN, Inf or jump, and `ok` means that there is none.

    `firstNotFinite` is the first NaN or Inf, which may come after a jump. `version` changes when
    the run's files do. If it is the call's `unless`, the result holds nothing else."""

    notices: list[str]
    warnings: list[str]
    version: str
    checkpoints: list[RunCheckpoint]
    rows: list[TimelineRow]
    ok: bool
    suspect: Suspect | None
    firstNotFinite: Suspect | None
    picture: str | None


class TimelineRow(TypedDict):
    """One layer, with an item for each checkpoint, which is null where there is no figure.

    `norms` are L2 norms, and `changes` the L2 distances from the whole checkpoint before. Both
    leave out the NaN and Inf that `notFinite` counts."""

    path: str
    norms: list[float | None]
    changes: list[float | None]
    notFinite: list[int]


class Uploading(TypedDict):
    notices: list[str]
    warnings: list[str]
    upload: int


class Usage(TypedDict):
    """`unreachable` bytes are in these tensors' storages, and no tensor of the tree sees them.

    `figure` is what `--sort` ranked it by, if that is not `bytes`."""

    path: str
    bytes: int
    unreachable: int
    tensors: int
    figure: int | float | None


View = list[Any]


class WaitingEdits(TypedDict):
    """Unsaved edits in a journal that no session of this daemon has open.

    `host` is the machine that made them, if that is another. `editing` means that a daemon there
    may still have them open."""

    file: str
    unsaved: int
    host: str | None
    editing: bool


class Written(TypedDict):
    """`bytes` counts what was written, which leaves out shards that no edit touched.

    The lists hold absolute paths; one that ends in / is a whole folder. `leftBehind` is what the
    source's folder holds and the destination does not get. A dry run writes 0 bytes."""

    notices: list[str]
    warnings: list[str]
    file: str
    format: str
    bytes: int
    dryRun: bool
    written: list[str]
    kept: list[str]
    removed: list[str]
    leftBehind: list[str]
    spaceNeeded: int
