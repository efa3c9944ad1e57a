"""kohya and diffusers files on image models. diffusers judges the merges, and the layouts."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import tiny_models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def kohya(modules, file="style.safetensors", alphas=(1.0, 3.0)):
    """Save a LoRA of weights by kohya's name. Returns each one's update."""
    torch.manual_seed(2)
    tensors, updates = {}, {}
    for number, (name, weight) in enumerate(modules.items()):
        (outputs, *inputs), alpha = weight.shape, alphas[number % len(alphas)]
        down, up = torch.randn(2, *inputs), torch.randn(outputs, 2, *[1] * len(inputs[1:]))
        tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
        tensors[f"{name}.alpha"] = torch.tensor(alpha)
        updates[name] = (up.flatten(1) @ down.flatten(1)).view(weight.shape) * alpha / 2
    save_file(tensors, file)
    return updates


def test_a_kohya_file_merges_into_one_component_and_names_the_rest(daemon):
    weight = torch.ones(4, 4)
    save_file({"mid_block.attn.to_q.weight": weight}, "unet.safetensors")
    updates = kohya({"lora_unet_mid_block_attn_to_q": weight, "lora_te_text_model_fc1": weight})
    done = daemon.run("unet.safetensors", "-c", "merge-lora style.safetensors --scale 2; save")
    assert "no text_encoder" in done.stderr
    [merged] = load_file("unet.safetensors").values()
    torch.testing.assert_close(merged, weight + 2 * updates["lora_unet_mid_block_attn_to_q"])
    kohya({"lora_unet_mid_block_attn_to_k": weight})
    assert "attn_to_k" in daemon.error("unet.safetensors", "merge-lora", "style.safetensors")
    kohya({"lora_unet_mid_block_attn_to_q": weight})
    extra = {"lora_unet_mid_block_attn_to_q.dora_scale": torch.ones(4, 1)}
    save_file(load_file("style.safetensors") | extra, "dora.safetensors")
    assert "dora_scale" in daemon.error("unet.safetensors", "merge-lora", "dora.safetensors")


@pytest.fixture
def pipeline():
    return tiny_models.save_pipeline("pipeline")


def layers(model, prefix, parts):
    return {
        prefix + name.replace(".", "_"): module.weight
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and any(p in name for p in parts)
    }


def assert_fuses_like_diffusers(opened, pipeline, file):
    checkpoint = opened("pipeline")
    checkpoint.merge_lora(file, scale=0.7)
    checkpoint.save("merged/")
    pipeline.load_lora_weights(".", weight_name=file)
    pipeline.fuse_lora(lora_scale=0.7)
    pipeline.unload_lora_weights()
    for name in ("unet", "text_encoder"):
        fused = getattr(pipeline, name)
        ours = type(fused).from_pretrained(f"merged/{name}")
        torch.testing.assert_close(ours.state_dict(), fused.state_dict())


@pytest.mark.reference
def test_a_kohya_file_fuses_as_in_diffusers(opened, pipeline):
    unet = layers(pipeline.unet, "lora_unet_", ["_block"])
    text = layers(pipeline.text_encoder, "lora_te_text_model_", ["layers"])
    kohya(unet | text, alphas=[3.0])  # diffusers gives attention the commonest alpha, not its own
    assert_fuses_like_diffusers(opened, pipeline, "style.safetensors")


@pytest.mark.reference
@pytest.mark.parametrize("has_config", [False, True])
def test_a_diffusers_file_fuses_as_in_diffusers(opened, pipeline, has_config):
    parts = {}
    for name, targets in (("unet", ["to_q", "to_out.0", "conv1"]), ("text_encoder", ["v_proj"])):
        dora = has_config and name == "unet"  # diffusers does not load a text encoder's magnitudes
        config = peft.LoraConfig(
            r=2, lora_alpha=5, target_modules=targets, init_lora_weights=False, use_dora=dora
        )
        model = peft.inject_adapter_in_model(config, copy.deepcopy(getattr(pipeline, name)))
        tensors = peft.get_peft_model_state_dict(model)
        parts[f"{name}_lora_layers"] = {key: tensor * 1.1 for key, tensor in tensors.items()}
        parts[f"{name}_lora_adapter_metadata"] = config.to_dict() if has_config else None
    pipeline.save_lora_weights(".", weight_name="style.safetensors", **parts)
    assert_fuses_like_diffusers(opened, pipeline, "style.safetensors")


def original_unet(unet):
    """Map a single file's keys to the UNet's, by giving diffusers' converter keys for values."""
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    inner = ["in_layers.0", "in_layers.2", "out_layers.0", "out_layers.3", "emb_layers.1"]
    inner += ["skip_connection"]
    state = unet.state_dict()
    attention = [key.split(".", 3)[3] for key in state if key.startswith("mid_block.attentions")]
    modules = ["time_embed.0", "time_embed.2", "input_blocks.0.0", "out.0", "out.2"]
    modules += ["input_blocks.3.0.op", "input_blocks.6.0.op"]
    modules += ["output_blocks.2.1.conv", "output_blocks.5.2.conv"]
    resnets = [f"input_blocks.{n}.0" for n in (1, 2, 4, 5, 7, 8)]
    resnets += ["middle_block.0", "middle_block.2", *(f"output_blocks.{n}.0" for n in range(9))]
    modules += [f"{resnet}.{part}" for resnet in resnets for part in inner]
    keys = [f"{module}.{end}" for module in modules for end in ("weight", "bias")]
    blocks = [f"input_blocks.{n}" for n in (1, 2, 4, 5)] + ["middle_block"]
    blocks += [f"output_blocks.{n}" for n in range(3, 9)]
    keys += [f"{block}.1.{part}" for block in blocks for part in attention]
    keys = [f"model.diffusion_model.{key}" for key in keys]
    names = convert_ldm_unet_checkpoint({key: key for key in keys}, dict(unet.config))
    return {names[key]: key for key in state}


@pytest.mark.reference
def test_either_spelling_of_a_unet_merges_into_either_layout(opened, pipeline):
    state, names = pipeline.unet.state_dict(), original_unet(pipeline.unet)
    save_file({old: state[new] for old, new in names.items()}, "single.safetensors")
    matrices = {old: new for old, new in names.items() if state[new].ndim > 1}

    def spelled(key):
        module = key.removeprefix("model.diffusion_model.").removesuffix(".weight")
        return "lora_unet_" + module.replace(".", "_")

    kohya({spelled(old): state[new] for old, new in matrices.items()}, "old.safetensors")
    updates = kohya({spelled(new): state[new] for new in matrices.values()}, "new.safetensors")
    expected = {key: tensor + updates.get(spelled(key), 0) for key, tensor in state.items()}
    (single := opened("single.safetensors")).merge_lora("new.safetensors")
    torch.testing.assert_close({names[k]: t for k, t in single.state_dict().items()}, expected)
    (folder := opened("pipeline")).merge_lora("old.safetensors")
    torch.testing.assert_close(dict(folder.state_dict("unet")), expected)


@pytest.mark.reference
def test_a_text_encoder_merges_into_open_clips_layout(opened, pipeline):
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

    prefix = "conditioner.embedders.1.model."
    shapes = {"attn.in_proj_weight": (24, 8), "attn.out_proj.weight": (8, 8)}
    shapes |= {"mlp.c_fc.weight": (12, 8), "mlp.c_proj.weight": (8, 12)}
    state = {f"{prefix}transformer.resblocks.1.{k}": torch.randn(s) for k, s in shapes.items()}
    state[prefix + "text_projection"] = torch.randn(8, 8)
    save_file(state, "single.safetensors")

    def converted(tensors):
        found = convert_open_clip_checkpoint(pipeline.text_encoder, dict(tensors), prefix)
        modules = {key.removesuffix(".weight").replace(".", "_"): t for key, t in found.items()}
        return {f"lora_te2_{name}": tensor for name, tensor in modules.items()}

    before = converted(state)
    updates = kohya(before)
    assert len(updates) == 7
    (single := opened("single.safetensors")).merge_lora("style.safetensors")
    expected = {name: before[name] + update for name, update in updates.items()}
    torch.testing.assert_close(converted(single.state_dict()), expected)
