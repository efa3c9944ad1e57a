"""What `eval` and `compare` share: their text, a checkpoint as a model, and asking for a run."""

import json
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag
from graftd_daemon.compute.runners import text_file
from graftd_daemon.compute.runners.models import handover
from graftd_daemon.compute.runners.models.requests import RUNNER, Answer, Memory, Model
from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.edit import Edit, Rules
from graftd_daemon.core.tensor.tensor import Tensor
from graftd_daemon.core.tree import keys
from graftd_daemon.core.tree.node import Node
from graftd_daemon.formats.api import Checkpoint
from graftd_daemon.models import quantized
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.hf import settings
from graftd_daemon.models.hf.helper import process
from graftd_daemon.models.quantized.dequantize import dequantize
from graftd_daemon.models.quantized.settings import config_of
from graftd_protocol import urls
from graftd_protocol.errors import DeviceError, UsageError

Text = Annotated[str | None, Flag("--text", "the text to run on", "TEXT")]
TextFile = Annotated[str | None, Flag("--file", "a file of text to run on", "FILE", "file")]
Window = Annotated[
    Annotated[int, Meta(ge=2, lt=2**31)] | None,
    Flag("--window", "tokens scored at once; the model's context, up to 4096", "N"),
]
Tokenizer = Annotated[
    str | None, Flag("--tokenizer", "take the tokenizer from another folder", "FOLDER", "file")
]

Found = TypeVar("Found", bound=Answer)


class Subject(NamedTuple):
    """A model to run, before its weights are resident."""

    model: Model
    weights: handover.Weights


def text_from(text: str | None, file: str | None) -> str | None:
    if text is not None and file is not None:
        raise UsageError("give --text or --file, not both")
    if file is not None:
        return text_file.read_text(file)
    try:
        if text is not None and len(text.encode()) > text_file.MAX_TEXT_BYTES:
            raise UsageError(f"the text is over the limit of {text_file.MAX_TEXT_BYTES:,} bytes")
    except UnicodeError:
        raise UsageError("the text is not valid Unicode") from None
    return text


def settings_of(source: Checkpoint, root: Node, entry: str) -> dict[str, Any] | None:
    """A settings file as a save would write it."""
    try:
        value = settings.value_of(root, entry)
        json.dumps(value)
    except (keys.NotLiteralError, TypeError) as error:
        raise UsageError(f"/{entry} holds something that JSON cannot: {error}") from None
    return value if entry in root.children else source.stored_settings(entry)


def _tensors(title: str, root: Node) -> dict[str, Tensor]:
    tensors = {}
    for path, tensor in tree.tensors(root):
        key = keys.dotted(root, path)
        if not isinstance(tensor, Tensor):
            raise UsageError(f"{title} is not run: {key} is {tensor.encoding}, and is not decoded")
        if tensor.traits.negative or tensor.traits.conjugate:
            raise UsageError(f"{title} is not run: {key} is stored negated or conjugated")
        if key in tensors:
            raise UsageError(f"{title} is not run: two of its tensors are named {key}")
        tensors[key] = tensor
    return tensors


def _decoded(title: str, root: Node, config: dict[str, Any]) -> tuple[Node, dict[str, Any]]:
    """A quantized model as `dequantize` would leave it, which plain transformers can run."""
    sections = [config, *(part for part in config.values() if isinstance(part, dict))]
    is_declared = config_of(root) or any(part.get("quantization_config") for part in sections)
    groups = quantized.groups(root).values()
    if not is_declared and not groups:
        return root, config
    if not is_declared:
        raise UsageError(f"{title} has quantized weights, and its config does not say so")
    if CONFIG not in root.children:
        raise UsageError(f"{title} is quantized, and its config says how; open its folder")
    if not groups or not config_of(root) or quantized.unknown_method(root):
        raise UsageError(f"{title} is quantized in a way that graftd cannot decode for a run")
    scratch = Edit(root, root, Rules((), ()))
    with progress.Task().running():  # its notices would tell of an edit that is not made
        dequantize(scratch, groups)
    progress.notice(
        f"{title} runs on its decoded weights; its own kernels, which may round activations too, "
        "can give other figures"
    )
    return scratch.root, settings.value_of(scratch.root, CONFIG) or {}


def subject(
    title: str, source: Checkpoint, root: Node, tokenizer: str | None, is_own: bool = True
) -> Subject:
    """Describe a tree as a model, or say why it cannot run. No weight is read."""
    folder, config = source.model_folder(), settings_of(source, root, CONFIG)
    is_adapter = any(".lora_" in keys.dotted(root, path) for path, _ in tree.tensors(root))
    if is_adapter or (not config and settings_of(source, root, settings.ADAPTER_CONFIG)):
        raise UsageError(
            f"{source.path} holds an adapter; open its base model, `merge-lora` it, and run that"
        )
    if not (folder and config):
        raise UsageError(
            f"{source.path} is not a model that transformers can run: that takes a model folder, "
            "or its weights file, with a config.json"
        )
    if urls.is_url(folder):
        raise UsageError(f"{source.path} is on a server; `save` it to this machine to run it")
    root, config = _decoded(title, root, config)
    if not process.is_installed():
        raise UsageError(f"running a model needs transformers: {process.INSTALL}")
    own_tokenizer = None if tokenizer else settings_of(source, root, settings.TOKENIZER_CONFIG)
    model = Model(
        title=title,
        folder=folder,
        config=json.dumps(config),
        generation_config=json.dumps(settings_of(source, root, settings.GENERATION_CONFIG) or {}),
        tokenizer_folder=tokenizer or folder,
        tokenizer_config=json.dumps(own_tokenizer) if own_tokenizer else None,
    )
    dtype = config.get("dtype") or config.get("torch_dtype")
    weights = handover.Weights(_tensors(title, root), str(dtype) if dtype else None, is_own)
    return Subject(model, weights)


def run(
    call: Call,
    subjects: list[Subject],
    request: Callable[[list[Memory], list[Model]], process.Request[Found]],
) -> tuple[Found, str]:
    """Make the weights resident and ask the helper. Return its answer, and the device."""
    session, weights = call.session, [each.weights for each in subjects]
    stored = tree.tensors(call.history.saved.root)
    saved = {part.storage.data for _, tensor in stored for part in tensor.parts}
    try:
        with handover.resident(call.registry.budget, session.residency, saved, weights) as held:
            models = [replace(each.model, weights=held.describe(each.weights)) for each in subjects]
            progress.current().begin("running the model")
            try:
                answer = RUNNER.ask(request(held.blocks, models), held.descriptors)
            except DeviceError as error:
                if "CUDA error" in str(error):  # its context is lost for good
                    RUNNER.stop()
                raise
    finally:
        call.registry.announce_sessions()
    for text in answer.notices:
        (progress.warn if text in answer.warnings else progress.notice)(text)
    return answer, held.device
