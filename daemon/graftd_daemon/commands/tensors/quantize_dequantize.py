"""`quantize` and `dequantize`. Both compute as the values are read or saved."""

import os
from typing import Annotated, Literal

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Flag, Here, edit
from graftd_daemon.core import dtypes, progress, tree
from graftd_daemon.core.tensor.tensor import Encoded, Tensor
from graftd_daemon.core.tree import select
from graftd_daemon.core.tree.node import Node
from graftd_daemon.encodings import ggml
from graftd_daemon.models import gguf, quantized
from graftd_daemon.models.anatomy import CONFIG
from graftd_daemon.models.quantized import dequantize as decoding
from graftd_daemon.models.quantized import quantization_config as config
from graftd_daemon.models.quantized.quantize import GGML_CODES, QuantizeGgml, quantize_float8
from graftd_daemon.models.quantized.settings import WIDE_FLOATS
from graftd_protocol import paths
from graftd_protocol.errors import NotFoundError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_BLOCKS = (8, 16, 32, 64, 128, 256, 512)


def _matches(root: Node, text: str) -> list[Path]:
    """What a pattern names among the logical paths, or else among the stored ones."""
    try:
        found = select.select(quantized.logical(root), text)
    except NotFoundError:
        found = select.select(root, text)
    return [at for at, _ in select.outermost(found)]


def _skipped(root: Node, patterns: tuple[str, ...]) -> list[Path]:
    """The command line splits a list at every comma, so join it again to keep `{0,1}` whole."""
    choices = select.expand_braces(f"{{{','.join(patterns)}}}") if patterns[1:] else patterns
    texts = (text if text.startswith(("/", "**")) else f"**/{text}" for text in choices)
    return [at for text in texts for at in _matches(root, text)]


def _tensors(root: Node, matches: list[Path]) -> dict[Path, Tensor | Encoded]:
    nodes = ((at, tree.find(root, at)) for at in matches)
    return {path: t for at, node in nodes if node for path, t in tree.tensors(node, at)}


def warn_of_side_files(call: Call) -> None:
    """Files beside the weights may describe them too, and no edit reaches those."""
    path, has_config = call.session.path, CONFIG in call.root.children
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    names = _SIDE_FILES if has_config else ("config.json", *_SIDE_FILES)
    if found := [name for name in names if os.path.isfile(os.path.join(folder, name))]:
        advice = "edit or remove it" if has_config else f"open {folder} for the config to follow"
        progress.warn(f"{listed(found)} still describes the weights as they were; {advice}")


@edit(
    "dequantize",
    "Tensors",
    "dequantize",
    "dequantize model/layers/0 --dtype f16",
    follows=True,
    since="0.2.0",
)
def dequantize(
    call: Call,
    path: Here = "/",
    dtype: Annotated[
        str | None, Flag("--dtype", "the model's own by default, and float32 in GGUF", "D", "dtype")
    ] = None,
) -> None:
    """Turn quantized weights into plain ones: codes and scales become one `weight`.

    The config follows, as does a GGUF file's type.
    """
    dtype = dtype and dtypes.parse(dtype)
    if dtype is not None and dtype not in WIDE_FLOATS:
        raise UsageError(f"--dtype must be one of {', '.join(WIDE_FLOATS)}")
    matches = _matches(call.root, path)
    groups = [group for at in matches for group in quantized.groups_under(call.root, at)]
    blocks = [
        (at, dtype or "float32")
        for at, tensor in _tensors(call.root, matches).items()
        if isinstance(tensor, Encoded) and tensor.encoding == ggml.ENCODING
    ]
    if not groups and not blocks:
        if method := quantized.unknown_method(call.root):
            raise UsageError(f"the model is quantized as {method}, which graftd cannot decode")
        raise UsageError(f"there is no quantized weight at or below {path}")
    decoding.dequantize(call.edit, groups, dtype, call.follows)
    if groups:
        warn_of_side_files(call)
    if blocks:
        call.edit.apply(decoding.Dequantize(tuple(blocks)))
        if call.follows and _is_gguf(call.root):
            config.follow_file_type(call.edit)


def _is_gguf(root: Node) -> bool:
    return gguf.setting(root, "general.architecture") is not None


def _quantize_ggml(call: Call, chosen: dict[Path, Tensor | Encoded], code: int) -> bool:
    name, size, _ = ggml.block_layout(code)
    targets, left = [], dict[str, list[str]]()
    for at, tensor in chosen.items():
        if gguf.needs_float32(at, tensor) or tensor.dtype == name or not tensor.count:
            continue
        if tensor.dtype not in WIDE_FLOATS:
            left.setdefault("what is quantized needs `dequantize` first", []).append(
                paths.spell(at)
            )
        elif tensor.shape[-1] % size:
            left.setdefault(f"rows must be a multiple of {size} long", []).append(paths.spell(at))
        else:
            targets.append(at)
    reasons = [f"{reason}, which leaves {listed(names)}" for reason, names in left.items()]
    if reasons and not targets:
        raise UsageError("; ".join(reasons))
    for reason in reasons:
        progress.notice(reason)
    if targets:
        call.edit.apply(QuantizeGgml(tuple(targets), code))
        if call.follows:
            config.follow_file_type(call.edit)
    return bool(targets)


@edit(
    "quantize",
    "Tensors",
    "quantize --scheme fp8 --skip down_proj,layers/0",
    "quantize --scheme q8_0",
    follows=True,
    since="0.2.0",
)
def quantize(
    call: Call,
    path: Here = "/",
    *,
    scheme: Annotated[
        Literal["fp8", "q8_0", "q4_0"], Flag("--scheme", "fp8, or q8_0 or q4_0 in GGUF", "SCHEME")
    ],
    block: Annotated[
        int | None, Flag("--block", "the side of an fp8 block; 128 by default", "N")
    ] = None,
    skip: Annotated[
        tuple[str, ...], Flag("--skip", "leave what matches, at any depth", "PATTERN")
    ] = (),
) -> None:
    """Round weights to block float8, or in a GGUF file to Q8_0 or Q4_0.

    Float8 is for linear layers and experts, and leaves embeddings, routers and the head. GGUF's
    types are for every matrix that llama.cpp does not need in float32. The config follows, as does
    a GGUF file's type.
    """
    root = call.root
    if _is_gguf(root) == (scheme == "fp8"):
        raise UsageError("a GGUF model takes --scheme q8_0 or q4_0, and any other takes fp8")
    if block is not None and (scheme != "fp8" or block not in _BLOCKS):
        raise UsageError(f"--block is for fp8, and is one of {', '.join(map(str, _BLOCKS))}")
    skipped = _tensors(root, _skipped(root, skip))
    chosen = {at: t for at, t in _tensors(root, _matches(root, path)).items() if at not in skipped}
    if scheme == "fp8":
        homes = dict.fromkeys(config.home_of(root, at) for at in chosen)
        done = [
            quantize_float8(call.edit, at, {*chosen}, block or 128, call.follows) for at in homes
        ]
        warn_of_side_files(call)
    else:
        done = [_quantize_ggml(call, chosen, GGML_CODES[scheme])]
    if not any(done):
        which = "; it takes only Linear layers, not Conv1D or embeddings" if scheme == "fp8" else ""
        raise UsageError(
            f"there is no weight left to quantize as {scheme} at or below {path}{which}"
        )
