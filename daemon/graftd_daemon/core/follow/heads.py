"""What a config's `tie_word_embeddings` means for a model's head."""

from typing import Any

from graftd_daemon.core import tree
from graftd_daemon.core.follow import anatomy
from graftd_daemon.core.tree import Node

_OTHER_NAMES = {
    "biogpt": "output_projection",
    "gpt_neox": "embed_out",
    "gpt_neox_japanese": "embed_out",
    "whisper": "proj_out",
}
_GENERATORS = ("ForCausalLM", "LMHeadModel", "WhisperForConditionalGeneration")


def head_name(config: dict[str, Any]) -> str:
    return _OTHER_NAMES.get(str(config.get("model_type")), "lm_head")


def ties_only_the_head(config: dict[str, Any], root: Node) -> bool:
    """Elsewhere it also ties BERT's output bias and BART's two embeddings, and scales T5's output.

    Only a model's code says which, so there the setting must stay as it is.
    """
    classes = config.get("architectures")
    if not classes or not isinstance(classes, list):
        return not config.get("is_encoder_decoder")
    words = config.get("vocab_size")
    return str(classes[0]).endswith(_GENERATORS) and not any(
        tensor.shape == (words,) and "bias" in path[-1] and not _is_beside_a_head(root, path[:-1])
        for path, tensor in tree.tensors(root)
    )


def _is_beside_a_head(root: Node, module: tuple[str, ...]) -> bool:
    weight = (*module, "weight")
    return anatomy.is_head(weight) and tree.find(root, weight) is not None
