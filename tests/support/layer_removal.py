"""Judge a layer's removal by transformers: its outputs with that layer skipped."""

import contextlib
import itertools

import torch
from transformers.core_model_loading import revert_weight_conversion

TOKENS = torch.arange(3, 19)[None]


def _media(config):
    random = torch.Generator().manual_seed(0)
    seeing = getattr(config, "vision_config", None) or config
    size, channels = getattr(seeing, "image_size", None) or 64, getattr(seeing, "num_channels", 3)
    size = tuple(size[:2]) if isinstance(size, list | tuple) else (size, size)
    bins = getattr(config, "num_mel_bins", 80)
    yield {}
    for name, shape in (
        ("pixel_values", (channels, *size)),
        ("pixel_values", (getattr(config, "num_frames", 2), channels, *size)),
        ("input_values", (4000,)),
        ("input_features", (bins, 2 * getattr(config, "max_source_positions", 32))),
        ("input_features", (64, getattr(config, "feature_projection_input_dim", bins))),
    ):
        with contextlib.suppress(TypeError):
            yield {name: torch.randn(1, *shape, generator=random)}


def outputs(model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        result = model(**inputs)
    values = result.values() if hasattr(result, "values") else result
    return next(v for v in values if torch.is_tensor(v) and v.is_floating_point() and v.dim())


def inputs_for(model):
    """Find inputs that the model runs on, or None."""
    texts = [{"input_ids": TOKENS}, {"input_ids": TOKENS, "decoder_input_ids": TOKENS}]
    texts += [{}, {"decoder_input_ids": TOKENS}]
    for media, text in itertools.product(_media(model.config), texts):
        inputs = media | text | {"use_cache": False}
        with contextlib.suppress(Exception):
            if outputs(model, inputs).isfinite().all():
                return inputs
    return None


def stacks_of(model):
    """Map the stored prefix of each list of composite layers to that list."""
    found = {}
    for path, stack in model.named_modules():
        if isinstance(stack, torch.nn.ModuleList) and len(stack) > 1 and None not in [*stack[:2]]:
            state = stack[1].state_dict(prefix=f"{path}.1.")
            is_inner = any(stack in outer.modules() for outer in found.values())
            if len(state) > 3 and not is_inner:
                key = next(iter(revert_weight_conversion(model, state)))
                found[key.partition(".1.")[0]] = stack
    return found


@contextlib.contextmanager
def skipping(layer):
    """Make a layer hand on the hidden states that it is given."""

    def hand_on(module, args, kwargs, result):
        given = next(v for v in (*args, *kwargs.values()) if torch.is_tensor(v))
        given = kwargs.get("hidden_states", given)
        if torch.is_tensor(result):
            return given
        rest = list(result[1:])
        if rest and args[1:] and getattr(rest[0], "shape", 0) == getattr(args[1], "shape", 1):
            rest[0] = args[1]  # a second stream, such as a router's state
        return (given, *rest)

    with layer.register_forward_hook(hand_on, with_kwargs=True):
        yield


def enliven(model):
    """Give the weights a size at which a wrong window or scale shows in the outputs."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                fan_in = (
                    weight.shape[-1]
                    if weight.dim() == 3
                    else weight[:1].numel()
                    if weight.dim()
                    else 1
                )
                weight += torch.randn_like(weight) * (fan_in**-0.5 if weight.dim() > 1 else 0.1)
    return model


def is_close(found, wanted):
    return found.shape == wanted.shape and (found - wanted).norm() <= 1e-4 * wanted.norm()
