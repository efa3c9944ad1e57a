"""Changes that quantize weights as they are read, and the choice of weights for block float8."""

from collections import Counter

from graftd_daemon.core import progress, tree
from graftd_daemon.core.edits.change import Change, Rewrite, tensor_at
from graftd_daemon.core.edits.draft import Draft
from graftd_daemon.core.edits.edit import Edit
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.derived import derived, require_dense
from graftd_daemon.core.tensor.elements import contents
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree.node import Node
from graftd_daemon.encodings import ggml
from graftd_daemon.encodings.encoders import FLOAT8, Float8Codes, Float8Scales, GgmlCodes
from graftd_daemon.encodings.matrix import Block
from graftd_daemon.models import anatomy
from graftd_daemon.models.hf.architecture import UnknownArchitectureError
from graftd_daemon.models.hf.linear_layers import LinearLayer
from graftd_daemon.models.quantized import index
from graftd_daemon.models.quantized import quantization_config as config
from graftd_daemon.models.quantized.settings import PLACES, WIDE_FLOATS, Settings, settings_at
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

GGML_CODES = {"q4_0": 2, "q8_0": 8}
_ROUTERS = ("gate", "router", "shared_expert_gate")


def _block_of(tensor: AnyTensor, size: int) -> Block | None:
    """The block for a matrix, if it divides it. transformers misreads other grids on a CPU."""
    if len(tensor.shape) != 2 or not tensor.count:
        return None
    height, width = tensor.shape
    block = min(size, height), min(size, width)
    return None if height % block[0] or width % block[1] else block


class QuantizeFloat8(Change, frozen=True, tag="QuantizeFloat8"):
    """Each `weight` becomes float8, with `weight_scale_inv` beside it."""

    targets: tuple[Path, ...]
    size: int

    def apply(self, root: Node) -> Node:
        draft = Draft(root)
        for path in self.targets:
            tensor, label = require_dense(tensor_at(root, path), path), paths.spell(path)
            block = _block_of(tensor, self.size)
            if block is None or tensor.dtype not in WIDE_FLOATS:
                raise UsageError(f"{label} is not a float matrix that blocks of {self.size} divide")
            height, width = tensor.shape
            grid = height // block[0], width // block[1]
            fields = contents(tensor), tensor.dtype, label, width, block
            codes = derived(tensor, Float8Codes(tensor.count, *fields), FLOAT8, tensor.shape)
            scales = derived(tensor, Float8Scales(4 * grid[0] * grid[1], *fields), "float32", grid)
            draft.assign(path, Node(codes))
            draft.attach(_scales_at(path), Node(scales))
        return draft.finish()

    def touched(self) -> list[Path]:
        return [each for path in self.targets for each in (path, _scales_at(path))]

    def describe(self) -> list[str]:
        return [
            f"quantize {paths.spell(path)} to fp8 in blocks of {self.size}" for path in self.targets
        ]


def _scales_at(path: Path) -> Path:
    return (*path[:-1], f"{path[-1]}_scale_inv")


class QuantizeGgml(Rewrite, frozen=True, tag="QuantizeGgml"):
    code: int

    def rewrite(self, tensor: AnyTensor, path: Path) -> AnyTensor:
        tensor, label = require_dense(tensor, path), paths.spell(path)
        name, elements, size = ggml.block_layout(self.code)
        if not tensor.shape or tensor.shape[-1] % elements or tensor.dtype not in WIDE_FLOATS:
            raise UsageError(f"{label} is not a float tensor that blocks of {elements} divide")
        nbytes = tensor.count // elements * size
        data = GgmlCodes(nbytes, contents(tensor), tensor.dtype, label, self.code)
        parts, decoder = (derived(tensor, data, "uint8", (nbytes,)),), ggml.GgmlBlocks()
        return Encoded(
            fresh(), ggml.ENCODING, name, tensor.shape, parts, (self.code,), decoder=decoder
        )

    def describe(self) -> list[str]:
        name = ggml.block_layout(self.code)[0]
        return [f"quantize {paths.spell(path)} to {name}" for path in self.targets]


def _guessed_layers(model: Node) -> list[LinearLayer]:
    """Without an architecture: the matrices that are not tied or named like a table or a router."""
    found = tree.tensors(model)
    ties = Counter(tensor.tie for _, tensor in found)
    return [
        LinearLayer(
            ".".join(at[:-1]),
            [".".join(at)],
            anatomy.is_head(at) or ties[tensor.tie] > 1 or "".join(at[-2:-1]) in _ROUTERS,
        )
        for at, tensor in found
        if at[-1:] == ("weight",) and len(tensor.shape) == 2
        if not anatomy.is_factor(at)  # an adapter's loader would take the codes for values
        if not anatomy.is_token_table(at) and not _is_table("".join(at[-2:-1]))
    ]


def _is_table(name: str) -> bool:
    return "emb" in name or name in ("wpe", "relative_attention_bias")


def _check_scheme(settings: Settings, size: int) -> None:
    old = settings.config
    if settings.method and settings.method != "fp8":
        raise UsageError(f"the model is quantized as {settings.method}; `dequantize` it first")
    if settings.method and (
        old.get("weight_block_size") != [size, size]
        or old.get("activation_scheme", "dynamic") != "dynamic"
        or old.get("scale_fmt") == "ue8m0"
    ):
        raise UsageError(
            f"the model's float8 is not in plain blocks of {size}, and a config describes only "
            "one kind; give its own --block, or `dequantize` it first"
        )


def quantize_float8(edit: Edit, home: Path, chosen: set[Path], size: int, follows: bool) -> bool:
    """Quantize a model's linear layers among the `chosen` tensors. Return whether it had any."""
    model = tree.get(edit.root, home)
    settings, has_config = settings_at(model, Settings()), anatomy.CONFIG in model.children
    _check_scheme(settings, size)
    try:
        layers, doubt = config.layers_of(model), ""
    except UnknownArchitectureError as error:
        layers, doubt = _guessed_layers(model), str(error)
    places = {key: (*home, *at) for key, at in config.by_key(model).items()}
    targets, ragged, skipped = list[Path](), list[str](), list[str]()
    for layer in layers:
        if layer.is_transposed:  # transformers has no float8 form of it
            continue
        own = [places[key] for key in layer.stored if key in places]
        if own and all(index.group_at(edit.root, at) for at in own):
            continue
        tensors = [tensor_at(edit.root, at) for at in own]
        is_wanted = own and not layer.is_head and chosen.issuperset(own)
        is_plain = all(isinstance(t, Tensor) and t.dtype in WIDE_FLOATS for t in tensors)
        if is_wanted and is_plain and all(at[-1] == "weight" for at in own):
            if all(_block_of(tensor, size) for tensor in tensors):
                targets += own
                continue
            ragged.append(layer.name)
        elif not layer.is_head and not chosen.isdisjoint(own):
            progress.notice(f"{layer.name} is left as it is: it is not all chosen float matrices")
        skipped.append(layer.name)
    if ragged:
        said = f"blocks of {size} do not divide {listed(ragged)}; try a smaller --block"
        if not targets:
            raise UsageError(said)
        progress.notice(f"some weights are left as they are, since {said}")
    if not targets:
        return False
    edit.apply(QuantizeFloat8(tuple(targets), size))
    if doubt:
        tell = progress.warn if has_config else progress.notice
        tell(f"linear layers are told from other matrices by their names alone: {doubt}")
        skipped += [] if "lm_head.weight" in places else ["lm_head"]
    if has_config and follows:
        _follow(edit, home, settings, size, skipped)
    return True


def _follow(edit: Edit, home: Path, settings: Settings, size: int, skipped: list[str]) -> None:
    place = next((p for p in PLACES if settings.method and tree.find(edit.root, home + p)), None)
    if place:
        config.set_skipped(edit, home + place, settings.config, config.SKIPPED, skipped)
    else:
        new = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        rest = {"weight_block_size": [size, size], config.SKIPPED: skipped}
        config.put(edit, home + PLACES[0], new | rest)
    but = f", except for {paths.printable(listed(skipped))}" if skipped else ""
    progress.notice(f"the config follows: fp8 in blocks of {size}{but}")
