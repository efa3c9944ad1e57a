"""What a config's `tie_word_embeddings` means for a model's head."""

import re
from typing import Any

from graftd_daemon.core import tree
from graftd_daemon.core.tree.node import Node
from graftd_daemon.models import anatomy

_OTHER_NAMES = {
    "biogpt": "output_projection",
    "gpt_neox": "embed_out",
    "gpt_neox_japanese": "embed_out",
    "modernbert-decoder": "decoder",
    "trocr": "output_projection",
    "whisper": "proj_out",
}
_GENERATES = re.compile("ForCausalLM|LMHeadModel|ForConditionalGeneration")
_UNUSUAL = ("blt", "electra", "git", "prophetnet", "rwkv", "xlm", "xlnet")


def head_name(config: dict[str, Any]) -> str:
    return _OTHER_NAMES.get(str(config.get("model_type")), "lm_head")


def ties_only_the_head(config: dict[str, Any], root: Node) -> bool:
    """Elsewhere it also ties BERT's output bias and BART's two embeddings, and scales T5's output.

    Only a model's code says which, so there the setting must stay as it is.
    """
    text = section if isinstance(section := config.get("text_config"), dict) else config
    has_encoder = config.get("is_encoder_decoder") or text.get("is_encoder_decoder")
    if text.get("model_type") in _UNUSUAL or (has_encoder and text.get("model_type") != "whisper"):
        return False
    classes, words = config.get("architectures"), text.get("vocab_size")
    return (not classes or bool(_GENERATES.search(str(classes)))) and not any(
        tensor.shape == (words,) and "bias" in path[-1] and not _is_beside_a_head(root, path[:-1])
        for path, tensor in tree.tensors(root)
    )


def _is_beside_a_head(root: Node, module: tuple[str, ...]) -> bool:
    weight = (*module, "weight")
    return anatomy.is_head(weight) and tree.find(root, weight) is not None
