"""Run two graphs for `compare`: pair their inputs and outputs, and feed both the same values."""

import os
import tempfile

from graftd_daemon.commands.framework import other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.compute import runners
from graftd_daemon.compute.runners.messages import Feed, Reply, Scoring, Side, Trial
from graftd_daemon.core import progress
from graftd_daemon.core.edits import literals
from graftd_daemon.core.tensor.context import ReadContext
from graftd_daemon.formats import write
from graftd_daemon.formats.api import Checkpoint, Options
from graftd_daemon.graph import address
from graftd_daemon.graph.model import INPUT
from graftd_daemon.graph.view import Graph, Port, dialect_of, graph_of
from graftd_protocol.errors import UsageError
from graftd_protocol.units import listed

Pair = tuple[str | None, str | None]


def _paired(ours: list[str], theirs: list[str]) -> list[Pair]:
    """Pair names that are equal, then the rest in order if as many are left on each side."""
    left, right = [n for n in ours if n not in theirs], [n for n in theirs if n not in ours]
    partners = dict(zip(left, right, strict=True)) if len(left) == len(right) else {}
    for name, partner in partners.items():
        progress.notice(f"{name} is taken to be the other graph's {partner}")
    pairs: list[Pair] = [(n, n if n in theirs else partners.get(n)) for n in ours]
    return pairs + [(None, name) for name in right if not partners]


def _outputs(edited: Graph, other: Graph, asked: tuple[str, ...]) -> list[Pair]:
    ports = [port for text in asked for port in address.outputs(edited, text)]
    names = [port.name for port in ports or edited.results()]
    if not names:
        raise UsageError("the graph has no outputs; name some with --output")
    shared = [name for name in names if other.port(name)]
    if asked or len(shared) == len(names):
        return [(name, name if name in shared else None) for name in names]
    return _paired(names, shared + [p.name for p in other.results() if not edited.port(p.name)])


def _inputs(graph: Graph, outputs: list[str]) -> list[str]:
    """The inputs to feed: all for onnxruntime, and for TensorFlow those that the outputs need."""
    needed = graph.reach((port.vertex for port in graph.ports(outputs)), graph.sources)
    vertices = needed if graph.dialect.numbers_outputs else graph.vertices
    found = sorted((v for v in vertices if v.operation.kind == INPUT), key=lambda v: v.rank)
    return [Port(vertex).name for vertex in found]


def _feed(names: Pair, edited: Graph, other: Graph) -> Feed:
    graph = edited if names[0] else other
    signal = graph.signal(graph.port(str(names[0] or names[1])))
    return Feed(names, signal.dtype, signal.shape)


def _feeds(edited: Graph, other: Graph, outputs: list[Pair]) -> list[Feed]:
    ours = _inputs(edited, [name for name, _ in outputs if name])
    computed = [n for n in ours if (p := other.port(n)) and p.vertex.operation.kind != INPUT]
    theirs = _inputs(other, [name for _, name in outputs if name] + computed)
    pairs = _paired([name for name in ours if name not in computed], theirs)
    feeds = [_feed(pair, edited, other) for pair in pairs]
    return feeds + [Feed((name, None), None, None, lent=name) for name in computed]


def _give(feeds: list[Feed], name: str | None, graphs: tuple[Graph, Graph]) -> Feed:
    """Find the feed that a flag names, or the only free one if it names none."""
    free = [f for f in feeds if f.file is None and f.literal is None and f.lent is None]
    if name is None:
        arrays = [feed for feed in free if feed.shape != ()] or free
        if len(arrays) == 1:
            return arrays[0]
    name = name and name.removeprefix("/").removesuffix(":0")
    for feed in feeds:
        if name and (name in feed.names or f"/{name}" in feed.names):
            if feed.lent:
                feeds[feeds.index(feed)] = feed = _feed(feed.names, *graphs)
            return feed
    # TensorFlow lets any value be fed, such as a placeholder that has a default.
    own, theirs = (
        name if g.dialect.numbers_outputs and g.port(name or "") else None for g in graphs
    )
    if own or theirs:
        feeds.append(_feed((own, theirs), *graphs))
        return feeds[-1]
    names = listed([str(feed.names[0] or feed.names[1]) for feed in feeds]) or "none"
    problem = f"there is no input {name}" if name else "say which input, as --input NAME=FILE"
    raise UsageError(f"{problem}; the inputs are {names}")


def _side(title: str, graph: Graph, source: Checkpoint, folder: str, context: ReadContext) -> Side:
    format = graph.dialect.format
    file = os.path.join(tempfile.mkdtemp(dir=folder), f"graph.{format}")
    write.write_tree(graph.root, file, Options(format=format, lossy=True, context=context), source)
    return Side(title, format, file)


def run(
    call: Call,
    other: str | None,
    files: list[tuple[str | None, str]],
    values: tuple[str, ...],
    output: tuple[str, ...],
    seed: int,
    pixels: str,
    scoring: Scoring,
) -> Reply:
    edited, source = graph_of(call.root), call.session.checkpoint
    reference = other_checkpoint.resolve(call, other).checkpoint if other else source
    if dialect_of(reference.root) is None:
        raise UsageError(f"{reference.path} holds no graph; `diff` compares weights")
    graphs = edited, graph_of(reference.root)
    for graph in graphs:
        runners.require(graph.dialect.format)
    outputs = _outputs(*graphs, output)
    feeds = _feeds(*graphs, outputs)
    for text in values:
        name, equals, written = text.partition("=")
        if not (name and equals):
            raise UsageError(f"--value takes NAME=VALUE, not {text!r}")
        feed = _give(feeds, name, graphs)
        feed.literal = written if feed.dtype == "string" else literals.parse(written)
        if not isinstance(feed.literal, int | float | str):
            raise UsageError(f"--value takes one number, true, false or a string, not {written!r}")
    for input_name, file in sorted(files, key=lambda given: given[0] is None):
        _give(feeds, input_name, graphs).file = file
    with tempfile.TemporaryDirectory(prefix="graftd-compare-") as folder:
        title = os.path.basename(reference.path) if other else "the saved graph"
        ours = _side("the edited graph", edited, source, folder, call.context)
        sides = ours, _side(title, graphs[1], reference, folder, call.context)
        trial = Trial(sides, feeds, outputs, seed, pixels, scoring)
        return runners.run(trial, folder)
