"""Megatron Core's GPT model, as the Llama, Qwen and Mixtral families of transformers have it.

Megatron may stack layers and experts on leading axes. It keeps each key-value head beside its
query heads (QQKVQQKV), the gate above the up projection, and spare rows below the vocabulary.
"""

import re
from collections.abc import Iterator, Mapping

from graftd_daemon.core import progress
from graftd_daemon.models.key_match import Key, Shapes
from graftd_daemon.models.layouts import trained_settings
from graftd_daemon.models.layouts.table import LayoutError, Table, Weight, key_of, put
from graftd_daemon.models.layouts.trained_settings import Settings
from graftd_protocol import paths
from graftd_protocol.units import counted, listed

Named = Iterator[tuple[str, Weight]]

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")

_QKV = re.compile(r"(.*?)decoder\.layers\.([0-9]+\.)?self_attention\.linear_qkv\.weight")
_LAYER = re.compile(r"decoder\.layers\.(?:([0-9]+)\.)?(.*)")
_MLP = re.compile(
    r"mlp\.(?P<kind>shared_experts\.|experts\.(?:(?:local_)?experts\.)?)?(?:(?P<number>[0-9]+)\.)?"
    r"linear_fc(?P<which>[12])\.(?P<leaf>weight|bias)(?P<suffix>[0-9]+)?"
)
_TRAINING_STATE = re.compile(r"(^|\.)(optimizer|rng_state|rerun_state_machine)|\._extra_state")
_OUTER = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
_INNER = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}


def is_training_state(key: Key) -> bool:
    return bool(_TRAINING_STATE.search(".".join(key)))


def prefixes(keys: Mapping[Key, object]) -> set[str]:
    """What precedes the keys of each Megatron model that is among them."""
    names = (".".join(key) for key in keys if "linear_qkv" in key and not is_training_state(key))
    return {found[1] for name in names if (found := _QKV.fullmatch(name))}


def _head_counts(config: Settings) -> tuple[int, int]:
    if (kind := config.get("model_type")) not in FAMILIES:
        has = f"is a `{kind}`" if kind else "has no config.json, which gives the number of heads"
        raise LayoutError(
            f"Megatron's layout is converted only to {', '.join(FAMILIES)}, and the reference {has}"
        )
    return trained_settings.head_counts(config)


def _unstacked(number: str | None, weight: Weight) -> Iterator[tuple[int, Weight]]:
    if number is not None:
        yield int(number), weight
    elif len(weight.shape) < 2:
        raise LayoutError(f"{paths.spell(weight.sources[0])} has too few axes to be a stack")
    else:
        yield from ((n, weight.at(n)) for n in range(weight.shape[0]))


def _attention(leaf: str, weight: Weight, heads: int, groups: int) -> Named:
    (rows, *rest), each = weight.shape or (0,), heads // groups
    size, spare = divmod(rows, heads + 2 * groups)
    if spare or not size:
        raise LayoutError(
            f"{paths.spell(weight.sources[0])} has {rows:,} rows, which do not make the config's "
            f"{counted(heads, 'head')} in {counted(groups, 'group')}"
        )
    grouped = weight.reshaped(groups, each + 2, size, *rest).because("QKV split by groups of heads")
    for name, index in (("q", f":{each}"), ("k", each), ("v", each + 1)):
        yield f"self_attn.{name}_proj.{leaf}", grouped.at(f":,{index}").reshaped(-1, *rest)


def _mlp(found: re.Match[str], weight: Weight) -> Named:
    modules = [("mlp.shared_expert" if found["kind"] else "mlp", weight)]
    if (found["kind"] or "").startswith("experts"):
        experts = _unstacked(found["number"] or found["suffix"], weight)
        modules = [(f"mlp.experts.{number}", own) for number, own in experts]
    for module, own in modules:
        if found["which"] == "2" or not own.shape:
            yield f"{module}.down_proj.{found['leaf']}", own
            continue
        gate, up = own.because("gate and up split in halves").halves()
        yield f"{module}.gate_proj.{found['leaf']}", gate
        yield f"{module}.up_proj.{found['leaf']}", up


def _layers(name: str, weight: Weight, heads: int, groups: int) -> Named:
    """Convert a key of the decoder. One that is not known yields nothing."""
    if not (layer := _LAYER.fullmatch(name)):
        return
    inner, mlp = layer[2], _MLP.fullmatch(layer[2])
    is_qkv = inner in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias")
    if not (mlp or is_qkv or inner in _INNER):
        return
    for number, own in _unstacked(layer[1], weight):
        if mlp:
            made = _mlp(mlp, own)
        elif is_qkv:
            made = _attention(inner.rpartition(".")[2], own, heads, groups)
        else:
            made = iter([(_INNER[inner], own)])
        yield from ((f"model.layers.{number}.{key}", each) for key, each in made)


def _unpadded(weight: Weight, config: Settings, arguments: Settings) -> Weight:
    words, stated = config.get("vocab_size"), arguments.get("vocab_size")
    if type(words) is not int or len(weight.shape) != 2 or not 0 < words < weight.shape[0]:
        return weight
    if type(stated) is int and stated > words:
        raise LayoutError(f"it was trained with {stated:,} tokens, and the config has {words:,}")
    progress.notice(
        f"the last {counted(weight.shape[0] - words, 'row')} of {paths.spell(weight.sources[0])} "
        f"are taken for padding, since the config's vocab_size is {words:,}"
    )
    return weight.at(f":{words}").because("padding cut")


def convert(table: Table, wanted: Shapes, config: Settings, arguments: Settings) -> Table:
    """Give a Megatron model the names and layout of transformers, with a key for each expert."""
    if not (found := prefixes(table)) or prefixes(wanted):
        return table
    if len(found) > 1:
        raise LayoutError(f"there are several Megatron models, under {listed(sorted(found))}")
    [prefix], (heads, groups) = found, _head_counts(config)
    trained_settings.hold_megatron(arguments, config)
    result: Table = {}
    for key, weight in table.items():
        text, named = ".".join(key), weight.because("from Megatron")
        name = text.removeprefix(prefix) if text.startswith(prefix) else ""
        if name in _OUTER:
            made = [(_OUTER[name], _unpadded(named, config, arguments))]
        else:
            made = list(_layers(name, named, heads, groups)) or [(text, weight)]
        for new, each in made:
            put(result, key_of(new), each)
    return result
