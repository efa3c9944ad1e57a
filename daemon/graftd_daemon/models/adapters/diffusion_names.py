"""The names that LoRA files give the weights of an image model, in each of its layouts.

kohya writes underscores for dots, so all names here are flattened that way.
"""

import re
from collections.abc import Iterator

from graftd_daemon.models.adapters.base_model import as_stored
from graftd_daemon.models.hf.architecture import Shapes
from graftd_daemon.models.hf.loaded_weights import Piece, Span, Weight

DENOISER = "denoiser"
# How an adapter's keys begin, for each component. Longer beginnings come first.
ADAPTER_PREFIXES = {
    "text_encoder_2": ("lora_te2_", "text_encoder_2."),
    "text_encoder_3": ("lora_te3_", "text_encoder_3."),
    "text_encoder": ("lora_te_", "lora_te1_", "text_encoder."),
    DENOISER: ("lora_unet_", "lora_transformer_", "unet.", "transformer.", "diffusion_model."),
}
# Where a pipeline keeps each component, and then where single files do.
HOMES = {
    DENOISER: ("unet.", "transformer.", "model.diffusion_model."),
    "text_encoder": (
        "text_encoder.",
        "cond_stage_model.transformer.",
        "cond_stage_model.model.",
        "conditioner.embedders.0.transformer.",
        "conditioner.embedders.0.model.",
        "text_encoders.clip_l.transformer.",
    ),
    "text_encoder_2": ("text_encoder_2.", "conditioner.embedders.1.model."),
    "text_encoder_3": ("text_encoder_3.",),
}

# Each pair is the original UNet's name, then diffusers'.
_RESNET = (
    ("in_layers.2", "conv1"),
    ("out_layers.3", "conv2"),
    ("emb_layers.1", "time_emb_proj"),
    ("skip_connection", "conv_shortcut"),
)
_OUTSIDE_BLOCKS = (
    ("input_blocks.0.0", "conv_in"),
    ("out.2", "conv_out"),
    ("time_embed.0", "time_embedding.linear_1"),
    ("time_embed.2", "time_embedding.linear_2"),
    ("label_emb.0.0", "add_embedding.linear_1"),
    ("label_emb.0.2", "add_embedding.linear_2"),
    ("middle_block.1", "mid_block.attentions.0"),
)
_MOST_LEVELS = 8
_OPEN_CLIP = re.compile(r"transformer\.resblocks\.(\d+)\.(.+)")
_OPEN_CLIP_PARTS = {
    "attn.out_proj.weight": "self_attn.out_proj",
    "mlp.c_fc.weight": "mlp.fc1",
    "mlp.c_proj.weight": "mlp.fc2",
}


def flattened(module: str) -> str:
    module = re.sub(r"\.processor\.to_out\Z", ".to_out.0", module).replace(".processor.", ".")
    return module.replace(".", "_").removeprefix("text_model_")


def _resnets_per_level(shapes: Shapes) -> int:
    """Count a UNet's first resnets, in either layout. It is 0 for any other model."""
    number = 0
    while (
        f"down_blocks.0.resnets.{number}.conv1.weight" in shapes
        or f"input_blocks.{number + 1}.0.in_layers.2.weight" in shapes
    ):
        number += 1
    return number


def _unet_modules(depth: int) -> Iterator[tuple[str, str]]:
    """Pair the two names of each part of a UNet. The original numbers blocks across levels."""
    yield from _OUTSIDE_BLOCKS
    resnets = [(f"middle_block.{2 * n}", f"mid_block.resnets.{n}") for n in (0, 1)]
    for number in range(_MOST_LEVELS * (depth + 1)):
        level, step = divmod(number, depth + 1)
        down, up = f"input_blocks.{number + 1}", f"output_blocks.{number}"
        resnets.append((f"{up}.0", f"up_blocks.{level}.resnets.{step}"))
        yield f"{up}.1", f"up_blocks.{level}.attentions.{step}"
        if step < depth:
            resnets.append((f"{down}.0", f"down_blocks.{level}.resnets.{step}"))
            yield f"{down}.1", f"down_blocks.{level}.attentions.{step}"
        else:
            yield f"{down}.0.op", f"down_blocks.{level}.downsamplers.0.conv"
            for place in (1, 2):  # after the attention, if the level has one
                yield f"{up}.{place}.conv", f"up_blocks.{level}.upsamplers.0.conv"
    for old, new in resnets:
        yield from ((f"{old}.{first}", f"{new}.{second}") for first, second in _RESNET)


def _open_clip(key: str, name: str, weight: Weight) -> Iterator[tuple[str, Weight]]:
    """transformers' names for a weight of OpenCLIP, which fuses the three attention inputs."""
    if len(weight.shape) != 2:
        return
    rows, columns = weight.shape
    if name == "text_projection":
        yield name, Weight((columns, rows), (Piece(key, (Span(0, columns, 1), Span(0, rows, 0))),))
    elif found := _OPEN_CLIP.fullmatch(name):
        layer, size = f"encoder.layers.{found[1]}", rows // 3
        if found[2] in _OPEN_CLIP_PARTS:
            yield f"{layer}.{_OPEN_CLIP_PARTS[found[2]]}", weight
        elif found[2] == "attn.in_proj_weight":
            for number, letter in enumerate("qkv"):
                piece = Piece(key, (Span(0, size, 0, number * size), Span(0, columns, 1)))
                yield f"{layer}.self_attn.{letter}_proj", Weight((size, columns), (piece,))


def modules_under(prefix: str, shapes: Shapes) -> dict[str, set[Weight]]:
    """The weights of one component, under every flattened name that an adapter may use."""
    own = {key.removeprefix(prefix): s for key, s in shapes.items() if key.startswith(prefix)}
    depth = _resnets_per_level(own)
    pairs = list(_unet_modules(depth)) if depth else []
    pairs += [(new, old) for old, new in pairs]
    found: dict[str, set[Weight]] = {}
    for key, weight in as_stored({prefix + name: shape for name, shape in own.items()}).items():
        name = key.removeprefix(prefix)
        names = list(_open_clip(key, name, weight))
        if name.endswith(".weight") and len(weight.shape) > 1:
            spellings = [b + name.removeprefix(a) for a, b in pairs if name.startswith(a + ".")]
            names += [(each.removesuffix(".weight"), weight) for each in (name, *spellings)]
        for module, each in names:
            found.setdefault(flattened(module), set()).add(each)
    return found
