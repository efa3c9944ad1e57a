"""Small seeded models that can be run, and what transformers itself makes of them."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "<s>", "</s>", "café", *(f"w{number}" for number in range(4, 64))]
TEXT = "w5 w9 café w33 w7 w60 w12 w5 w9 w41 w18 w4"
IDS = [WORDS.index(word) for word in TEXT.split()]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


def save_tokenizer(folder, words=WORDS):
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def save(name, folder="m", seed=0, **settings):
    """Save a model of this class with these settings, and return it."""
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**settings)).eval()
    model.save_pretrained(folder)
    return model


def save_text_model(name="LlamaForCausalLM", folder="m", **settings):
    usual = dict(SIZES, vocab_size=len(WORDS), max_position_embeddings=32, initializer_range=0.2)
    model = save(name, folder, **usual | settings)
    save_tokenizer(folder)
    return model


def save_pipeline(folder):
    """Save a Stable Diffusion pipeline, and return it. The test skips without diffusers."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(4, 8, 8),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=8,
    )
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    made = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2),
        text_encoder=transformers.CLIPTextModel(config),
        tokenizer=None,
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    made.save_pretrained(folder)
    return made


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def perplexity(model, ids=IDS):
    batch = torch.tensor([ids])
    return model(input_ids=batch, labels=batch, use_cache=False).loss.exp().item()


@torch.no_grad()
def log_probabilities(model, ids=IDS):
    return model(input_ids=torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1)
