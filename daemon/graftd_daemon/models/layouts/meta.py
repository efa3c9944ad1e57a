"""The Llama of Meta's own code, torchtitan and Mistral, as transformers has it.

Those rotate neighbouring rows of a query or key head together. transformers pairs each row of the
head's first half with one of its second, so the even rows move before the odd ones.
"""

import re

from graftd_daemon.core import progress
from graftd_daemon.core.edits.reshape import Transpose
from graftd_daemon.models.key_match import Shapes
from graftd_daemon.models.layouts import trained_settings
from graftd_daemon.models.layouts.table import LayoutError, Table, Weight, key_of, put
from graftd_daemon.models.layouts.trained_settings import Settings
from graftd_protocol import paths
from graftd_protocol.units import counted, listed

FAMILIES = ("llama", "mistral")

_QUERY = re.compile(r"(.*?)layers\.0\.attention\.(qkv_linear\.)?wq\.weight")
_KEY = re.compile(r"(layers\.[0-9]+\.)?(.*)\.weight")
_OUTER = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "lm_head": "lm_head",
}
_INNER = {
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    **{f"attention.qkv_linear.w{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_REORDERED = "rotary pairs parted"


def prefixes(table: Table) -> set[str]:
    """What precedes the keys of each such model in a table."""
    names = (".".join(key) for key in table if key[-2:] == ("wq", "weight"))
    return {found[1] for name in names if (found := _QUERY.fullmatch(name))}


def _reordered(weight: Weight, heads: int) -> Weight:
    if len(weight.shape) != 2 or weight.shape[0] % (2 * heads) or 0 in weight.shape:
        raise LayoutError(
            f"{paths.spell(weight.sources[0])} is {list(weight.shape)}, which does not make the "
            f"config's {counted(heads, 'head')}"
        )
    pairs = weight.reshaped(heads, -1, 2, weight.shape[1])
    return pairs.then(Transpose((), (0, 2, 1, 3))).reshaped(*weight.shape).because(_REORDERED)


def convert(table: Table, wanted: Shapes, config: Settings, params: Settings) -> Table:
    is_wanted = key_of("model.layers.0.self_attn.q_proj.weight") in wanted
    if not is_wanted or config.get("model_type") not in FAMILIES:
        return table
    if len(found := prefixes(table)) > 1:
        raise LayoutError(f"there are several Llama models, under {listed(sorted(found))}")
    [prefix], (heads, groups) = found, trained_settings.head_counts(config)
    trained_settings.hold_meta(params, config)
    rotated = {"self_attn.q_proj": heads, "self_attn.k_proj": groups}
    result: Table = {}
    for key, weight in table.items():
        text = ".".join(key)
        parts = _KEY.fullmatch(text.removeprefix(prefix)) if text.startswith(prefix) else None
        if parts and (module := (_INNER if parts[1] else _OUTER).get(parts[2])):
            weight = weight.because("from Meta's Llama")
            weight = _reordered(weight, rotated[module]) if module in rotated else weight
            key = key_of(f"model.{parts[1]}{module}.weight" if parts[1] else f"{module}.weight")
        put(result, key, weight)
    return result


def warn_of_rotary_order(table: Table, config: Settings) -> None:
    """Warn of queries that got another library's name, and keep the order of their rows."""
    for key, weight in table.items():
        modules, source = {*key[-2:-1], *weight.sources[0][-2:-1]}, ".".join(weight.sources[0])
        is_rotary = bool(modules & {"wq", "attn_q"}) or (
            "q_proj" in modules and trained_settings.is_rotary(config)
        )
        if is_rotary and not weight.is_rearranged and ".".join(key[-3:-1]) not in source:
            progress.warn(
                f"{paths.spell(weight.sources[0])} and the like are only renamed. If the two "
                "models pair the rows of a head differently for rotary embeddings, as Meta's, "
                "torchtune's and GGUF's do against transformers', the result computes wrongly"
            )
            return
