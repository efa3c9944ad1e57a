"""The command that writes the difference between two models as a LoRA adapter."""

import dataclasses
import os
import tempfile
from functools import partial
from math import prod
from typing import IO, Annotated, Any

from graftd_daemon.commands.files.save_export_where import Overwrite
from graftd_daemon.commands.framework import other_checkpoint
from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Arg, Flag, Record, Result, query
from graftd_daemon.commands.framework.reference_model import state_dict_at
from graftd_daemon.commands.tensors.lora_base import config_at, shapes_of
from graftd_daemon.commands.tensors.merge_source import Keyed, keyed
from graftd_daemon.commands.tensors.settings_match import compare_settings
from graftd_daemon.commands.tensors.tokenizer_match import warn_of_tokens
from graftd_daemon.compute.merges.extraction import Pair, extract, squared_distance
from graftd_daemon.core import progress, tree
from graftd_daemon.core.tensor.encoding import decoded
from graftd_daemon.core.tensor.tensor import Shape, Tensor, dense
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.build import build, from_python, leaf, nested
from graftd_daemon.core.tree.node import ANNOTATION, Node
from graftd_daemon.core.values import new_dict
from graftd_daemon.formats.api import Checkpoint, Options
from graftd_daemon.formats.open import canonical
from graftd_daemon.formats.write import Written, write_tree
from graftd_daemon.models import quantized
from graftd_daemon.models.adapters import peft_layout
from graftd_daemon.models.adapters.base_model import base_model
from graftd_daemon.models.hf.settings import ADAPTER_CONFIG
from graftd_daemon.models.quantized import guard
from graftd_daemon.sessions.save import spare_edits
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import paths
from graftd_protocol.errors import UsageError, from_os_error
from graftd_protocol.paths import Path
from graftd_protocol.units import counted, listed


class ExtractedLayer(Record, kw_only=True):
    """`name` is the loaded weight's, and `captured` the share of its own difference."""

    name: str
    captured: float


class LeftOut(Record, kw_only=True):
    """A tensor that differs and that a LoRA cannot hold. `share` is of the whole difference."""

    path: str
    reason: str
    share: float


class ExtractedAdapter(Result, kw_only=True):
    """Shares are of the sum of the squared differences, and `captured` is of the whole model's."""

    file: str
    bytes: int
    rank: int
    captured: float
    layers: list[ExtractedLayer]
    left_out: list[LeftOut]


def _values(root: Node, at: Path, node: Node, whose: str) -> tuple[Path, Keyed]:
    guard.require_plain(root, (), whose)  # refuses a scheme that graftd cannot decode
    top, _ = state_dict_at(at, node, f"{whose}'s")
    return top, keyed(top, tree.get(quantized.logical(root), top))


def _pairs(own: Keyed, base: Keyed, file: str) -> dict[str, Pair]:
    """Pair the tensors of two models, or refuse with their difference."""
    problems = [
        f"only {whose} has {listed(keys)}"
        for whose, one, other in (("this checkpoint", own, base), (file, base, own))
        if (keys := [key for key in one if key not in other])
    ]
    shapes = [(key, own[key][1].shape, base[key][1].shape) for key in own if key in base]
    if unlike := [f"{k} ({list(a)} here, {list(b)} there)" for k, a, b in shapes if a != b]:
        problems.append(f"the shapes differ in {listed(unlike, 3)}")
    if problems:
        raise UsageError(f"{file} is not this model's base: {'; '.join(problems)}")
    pairs = {}
    for key in own:
        tuned, original = decoded(own[key][1]), decoded(base[key][1])
        if tuned is None or original is None:
            raise UsageError(f"graftd cannot decode {key}, in this checkpoint or in {file}")
        pairs[key] = tuned, original
    return pairs


def _write(
    call: Call, folder: str, tensors: dict[str, Tensor], config: dict[str, Any], options: Options
) -> Written:
    entries = [leaf(key, tensor) for key, tensor in tensors.items()]
    root = build(
        new_dict(), [*entries, nested(ADAPTER_CONFIG, from_python(config, None), ANNOTATION)]
    )
    # The model's files lend the adapter their permissions, and none of their companions.
    source = Checkpoint(root, "safetensors", "", call.session.checkpoint.sources)
    spare = partial(spare_edits, call.registry, folder, writer=call.session)
    return write_tree(root, folder + "/", options, source, guard=spare)


def _spooled(spool: IO[bytes], shapes: dict[str, Shape]) -> dict[str, Tensor]:
    """The float32 tensors that were written to a file one after another."""
    file, tensors, start = SourceFile("the adapter's factors", os.dup(spool.fileno())), {}, 0
    for key, shape in shapes.items():
        tensors[key] = dense(file.extent(start, 4 * prod(shape)), "float32", shape)
        start += tensors[key].nbytes
    return tensors


@query(
    "extract-lora", "Tensors", "extract-lora base/ adapter/ --rank 16", ordered=True, since="0.2.0"
)
def extract_lora(
    call: Call,
    base: Annotated[str, Arg("BASE", "checkpoint", "the model that this one was tuned from")],
    destination: Annotated[str, Arg("DEST", "file", "the adapter's folder")],
    *,
    rank: Annotated[int, Flag("--rank", "the rank of each update", "R")],
    path: Annotated[
        str, Flag("--path", "the model, in this checkpoint and in BASE", "PATH", "path")
    ] = "/",
    force: Overwrite = False,
) -> ExtractedAdapter:
    """Write this model's difference from BASE as a PEFT adapter. The session stays as it is.

    It reports the share of the difference that the adapter captures, and names what a LoRA cannot
    hold, such as norms and biases.
    """
    other, matches = other_checkpoint.resolve(call, base)
    at, node = select.select_one(call.root, path)
    where = select.only(matches, base)
    if at and not where[0] and (same := tree.find(other.root, at)):
        where = at, same
    top, own = _values(call.root, at, node, "this checkpoint")
    pairs = _pairs(own, _values(other.root, *where, "the base")[1], other.path)
    warn_of_tokens(call.session.checkpoint, call.root, [other])
    compare_settings(call, own, [other], "an adapter runs with its base's config")
    guard.warn_of_rescaling([call.root, other.root])
    config = config_at(call, top)
    model = base_model(config, shapes_of(own))
    chosen, reasons = peft_layout.choose(model, {key: tensor for key, (_, tensor) in own.items()})
    most = max((min(peft_layout.matrix_shape(weight)) for weight in chosen.values()), default=0)
    if not most:
        raise UsageError("this checkpoint has no weight that a LoRA can hold")
    if not 1 <= rank <= most:
        raise UsageError(f"--rank must be from 1 to {most}, the most that any of the weights has")
    folder = canonical(destination).rstrip("/")
    if folder in (call.session.checkpoint.model_folder(), other.model_folder()):
        raise UsageError(f"{folder} holds a model, and transformers would load the adapter over it")
    options = Options(force=force, exporting=True, context=call.context)
    with progress.Task().running():  # refuse the destination before the long part
        _write(call, folder, {}, {"r": rank}, dataclasses.replace(options, dry_run=True))

    progress.current().begin("factoring", sum(t.nbytes for pair in pairs.values() for t in pair))
    measured = [key for key in reasons if not key.endswith("num_batches_tracked")]
    lost = {key: squared_distance(pairs[key], key, call.context) for key in measured}
    layers, shapes, captured, total = [], dict[str, Shape](), 0.0, sum(lost.values())
    factored: dict[str, list[Shape]] = {}
    try:
        with tempfile.TemporaryFile() as spool:  # the factors of a large model are gigabytes
            for name, weight in chosen.items():
                if made := extract(weight, pairs, rank, call.context):
                    spool.writelines([made.a.data, made.b.data])
                    factored[name] = [made.a.shape, made.b.shape]
                    layers.append(ExtractedLayer(name=name, captured=made.captured / made.total))
                    captured, total = captured + made.captured, total + made.total
            spool.flush()
            held = {name: chosen[name] for name in factored}
            for name, keys in peft_layout.factor_keys(held).items():
                shapes |= zip(keys, factored[name], strict=True)
            tensors = _spooled(spool, shapes)
    except OSError as error:
        raise from_os_error(error, tempfile.gettempdir()) from None
    left_out = [
        LeftOut(path=paths.spell(own[key][0]), reason=reasons[key], share=squares / total)
        for key, squares in lost.items()
        if squares
    ]
    names = listed([each.path for each in left_out], 3)
    if not layers:
        detail = f"only in what a LoRA cannot hold: {names}" if left_out else "in nothing"
        raise UsageError(f"this model differs from {other.path} {detail}")
    if left_out:
        progress.warn(f"the adapter leaves out {counted(len(left_out), 'changed tensor')}: {names}")
    if model.unknown:
        progress.warn(
            "each layer's kind is guessed from its name and shape, and keys are as stored, since "
            f"{model.unknown}"
        )
    fields = peft_layout.config(held, rank, other.path, config)
    written = _write(call, folder, tensors, fields, options)
    return ExtractedAdapter(
        file=written.file,
        bytes=written.nbytes,
        rank=rank,
        captured=captured / total,
        layers=layers,
        left_out=left_out,
    )
