"""Index lists, `resize` on any axis and `cp --insert`, judged by torch and transformers."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import graftd
from support import tiny_models
from support.samples import saved
from support.tiny_llama import load_whole

TOKENS = torch.tensor([tiny_models.IDS])


def notes(result):
    return " ".join(result["notices"])


def assert_same_logits(folder, model):
    torch.testing.assert_close(load_whole(folder)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    "index",
    [
        "[3,0,-1]",
        ":, [0,2]",
        "..., [5,4,4]",
        "1, :, [0,1,2]",
        "::2, [1], 1:4",
        "[2,3], 0",
        "0:0, [1]",
    ],
)
def test_a_list_indexes_as_in_torch(index, opened):
    whole = torch.arange(120.0).reshape(6, 4, 5).permute(1, 2, 0)
    ckpt, expected = opened(saved({"w": whole}, "a.pt")), eval(f"whole[{index}]")
    assert torch.equal(ckpt[f"w[{index}]"], expected)
    ckpt.slice("w", f"[{index}]")
    ckpt.save()
    assert torch.equal(torch.load("a.pt")["w"], expected)


def test_lists_on_the_command_line(daemon):
    saved({"w": torch.arange(12).reshape(3, 4)}, "a.pt")
    assert "[8, 10, 11]" in " ".join(
        daemon.out("a.pt", "cat", "w[2,", "[0,", "2:]]").split()
    ).replace("[ ", "[")
    for index, cause in (("[[3]]", "out of range"), ("[[0],[1]]", "one axis"), ("[[]]", "not an")):
        assert cause in daemon.error("a.pt", "stats", f"w{index}")


def test_labels_and_the_bias_stay_with_their_classes(opened):
    sizes = tiny_models.SIZES | {"vocab_size": 64, "id2label": dict(enumerate("abcde"))}
    model = tiny_models.save("RobertaForSequenceClassification", **sizes)
    nn.init.normal_(model.classifier.out_proj.bias)
    model.save_pretrained("m")
    ckpt = opened("m")
    ckpt.slice("classifier/out_proj[[4,0,2]]")
    ckpt.slice("classifier/out_proj/weight[[1,0,2]]")
    assert "already" in notes(ckpt.slice("classifier/out_proj/bias[[1,0,2]]"))
    ckpt.save()
    new = transformers.AutoModelForSequenceClassification.from_pretrained("m")
    assert new.config.id2label == dict(enumerate("aec"))
    torch.testing.assert_close(new(TOKENS).logits, model(TOKENS).logits[:, [0, 4, 2]])


def test_moments_follow_classes_and_channels(opened):
    def network(channels, classes):
        model = nn.Sequential(nn.Conv2d(channels, 5, 2), nn.Flatten(), nn.Linear(5, classes))
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        model(torch.randn(2, model[0].in_channels, 2, 2)).sum().backward()
        optimizer.step()

    step(*(old := network(3, 6)))
    ckpt = opened(saved({"model": old[0].state_dict(), "optimizer": old[1].state_dict()}, "a.pt"))
    ckpt.slice("model/2[[5,1]]")
    ckpt.resize("model/0", 4, dim=1, init="repeat")
    ckpt.save()
    state, (model, optimizer) = torch.load("a.pt"), network(4, 2)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    was, now = ([each["exp_avg"] for each in o.state.values()] for o in (old[1], optimizer))
    assert torch.equal(model[0].weight, old[0][0].weight[:, [0, 1, 2, 0]])
    assert torch.equal(now[0], nn.functional.pad(was[0], (0, 0, 0, 0, 0, 1)))
    assert torch.equal(now[2], was[2][[5, 1]]) and torch.equal(now[3], was[3][[5, 1]])
    step(model, optimizer)


@pytest.mark.parametrize(("shape", "dim"), [((4, 3), 1), ((4, 3, 2), 1), ((4, 3, 2), -1)])
def test_the_mean_along_any_axis(shape, dim, opened):
    ckpt = opened(saved({"w": (old := torch.randn(shape))}, "a.pt"))
    ckpt.resize("w", shape[dim] + 2, dim=dim)
    torch.testing.assert_close(ckpt["w"], torch.cat([old, *[old.mean(dim, True)] * 2], dim))


def test_random_values_are_like_the_old_and_depend_on_the_seed_alone(opened):
    ckpt = opened(saved({"w": (old := (torch.randn(300, 40) * 2 + 5).bfloat16())}, "a.pt"))
    drawn = []
    for seed in (1, 1, 2):
        ckpt.resize("w", 400, dim=1, init="random", seed=seed)
        drawn.append(ckpt["w"].clone())
        assert torch.equal(ckpt["w[290, 350:]"], drawn[-1][290, 350:])
        ckpt.undo()
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])
    assert torch.equal(drawn[0][:, :40], old)
    assert torch.std_mean(drawn[0][:, 40:].float()) == pytest.approx((2, 5), abs=0.1)


def test_a_transposed_convolution_is_resized_rightly_or_asked_about(opened):
    def layers(outputs):
        return nn.ModuleDict({name: nn.ConvTranspose2d(4, outputs, 2) for name in ("up", "last")})

    ckpt = opened(saved(layers(4).state_dict(), "a.pt"))
    with pytest.raises(graftd.UsageError, match="--dim 1 of a transposed"):
        ckpt.resize("up", 6)
    assert "taken by its name" in ckpt.resize("up", 6, dim=1)["warnings"][0]
    ckpt.resize("last", 6, dim=1, bias="follow")
    ckpt.save()
    layers(6).load_state_dict(torch.load("a.pt"))
    ckpt = opened(saved(layers(4), "module.pt"))
    ckpt.resize("last", 6, dim=1)
    ckpt.save()
    last = torch.load("module.pt", weights_only=False).last
    assert last(torch.ones(4, 1, 1)).shape[0] == last.out_channels == 6


@pytest.mark.parametrize("kept", [[0, 1, 2, 3], [7, 4, 0, 2]])
def test_dropping_heads_is_silencing_them(kept, opened):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = tiny_models.save_text_model("Qwen2ForCausalLM", **heads)
    ckpt = opened("m")
    with pytest.raises(graftd.UsageError, match="share their keys"):
        ckpt.slice("model/layers/*/self_attn[[0,1,4]]")
    assert "do not fit" in notes(ckpt.slice(f"model/layers/0/self_attn[{kept}]"))
    assert "the config follows" in notes(ckpt.slice(f"model/layers/1/self_attn[{kept}]"))
    ckpt.save()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.view(32, 8, 4)[:, list({*range(8)} - {*kept})] = 0
    assert_same_logits("m", model)


@pytest.mark.parametrize(
    ("script", "kept", "is_fused"),
    [
        ("rm --renumber model/layers/*/block_sparse_moe/experts/{0,2}", [1, 3], False),
        ("slice model/layers/*/block_sparse_moe/experts[[3,0,2]]", [3, 0, 2], False),
        ("slice model/layers/*/mlp[[3,0,2]]", [3, 0, 2], True),
        (
            "cd model/layers/0/block_sparse_moe/experts; cp 3 1 --insert; "
            "cd /model/layers/1/block_sparse_moe/experts; cp 3 1 --insert",
            [0, 3, 1, 2, 3],
            False,
        ),
    ],
)
def test_routers_and_the_config_follow_experts(script, kept, is_fused, daemon):
    sizes = {"num_local_experts": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = tiny_models.save_text_model("MixtralForCausalLM", **sizes)
    model.save_pretrained("m", save_original_format=not is_fused)
    said = daemon.run("m", "-c", f"{script}; save").stderr
    assert f"the config follows: num_local_experts = {len(kept)}" in said
    new, old = load_whole("m"), model.state_dict()
    for key, tensor in new.state_dict().items():
        assert torch.equal(tensor, old[key][kept] if ".mlp." in key else old[key]), key
    assert new(TOKENS).logits.isfinite().all()


def test_inserted_layers_run_as_copies(opened):
    model = tiny_models.save_text_model()
    other = tiny_models.save_text_model(folder="other", seed=1)
    ckpt = opened("m")
    assert "follows: num_hidden_layers = 6" in notes(
        ckpt.cp("model/layers/{2..3}", "model/layers/1", insert=True)
    )
    ckpt.cp("other::model/layers/0", "model/layers/0", insert=True)
    with pytest.raises(graftd.UsageError, match="would leave a gap"):
        ckpt.cp("model/layers/0", "model/layers/9", insert=True)
    ckpt.save()
    layers = [other.model.layers[0], *(model.model.layers[n] for n in (0, 2, 3, 1, 2, 3))]
    model.model.layers = nn.ModuleList(map(copy.deepcopy, layers))
    model.config.num_hidden_layers, model.config.use_cache = 7, False
    assert_same_logits("m", model)


def test_insert_keeps_a_list_and_a_state_dict_in_order(opened):
    blocks = {f"block_{n}.w": torch.tensor(n) for n in range(3)}
    ckpt = opened(saved({"list": [10, 11, 12], "model": blocks}, "a.pt"))
    ckpt.cp("list/2", "list/0", insert=True)
    ckpt.cp("model/block_2", "model/block_1", insert=True)
    ckpt.save()
    state = torch.load("a.pt")
    assert state["list"] == [12, 10, 11, 12]
    assert list(state["model"].items()) == [(f"block_{n}.w", w) for n, w in enumerate([0, 2, 1, 2])]


@pytest.mark.parametrize(
    ("name", "part", "settings"),
    [
        ("Olmo2ForCausalLM", "self_attn", {}),
        ("CohereForCausalLM", "self_attn", {"use_qk_norm": True}),
        ("Ernie4_5_MoeForCausalLM", "mlp/experts", {"moe_num_experts": 4, "moe_k": 2}),
    ],
)
def test_another_order_of_heads_or_experts_computes_the_same(name, part, settings, daemon):
    model = tiny_models.save_text_model(name, num_key_value_heads=2, pad_token_id=0, **settings)
    for tensor in model.state_dict().values():
        tensor += torch.randn_like(tensor) / 8
    model.save_pretrained("m")
    daemon.run("m", "-c", f"slice model/layers/*/{part}[[3,2,0,1]]; save")
    logits = load_whole("m")(TOKENS).logits
    torch.testing.assert_close(logits, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_what_may_belong_to_a_head_or_an_expert_is_named(daemon):
    weights = {f"a.{name}_proj.weight": torch.rand(8, 8) for name in "qkvo"}
    weights |= {f"a.q_layernorm.norms.{head}.weight": torch.rand(4) for head in range(2)}
    weights |= {"m.experts.w": torch.rand(3, 8, 8), "m.gate.weight": torch.rand(3, 8)}
    saved(weights | {"m.gains": torch.rand(3)}, "a.pt")
    said = daemon.run("a.pt", "-c", "slice a[[1,0]] --heads 2; slice m[[2,0,1]]").stderr
    assert "for each head: /a/q_layernorm/norms/0/weight" in said
    assert "for each expert: /m/gains" in said


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 6, 8, 10], "depths": [1, 4, 2, 1]}
    model = tiny_models.save("ResNetForImageClassification", layer_type="basic", **sizes)
    model.train()(3 * torch.randn(8, 3, 32, 32))  # so that the statistics differ by channel
    model.eval().save_pretrained("m")
    return model, torch.randn(2, 3, 32, 32)


def test_a_norms_statistics_stay_with_their_channels(opened):
    (model, pictures), block = resnet(), "resnet/encoder/stages/1/layers/1/layer"
    ckpt, order = opened("m"), "[3:6,0:3]"
    assert "running_var" in notes(ckpt.slice(f"{block}/0/normalization/weight[:2]"))
    ckpt.undo()
    ckpt.slice(f"{block}/0/convolution[{order}]")
    ckpt.slice(f"{block}/0/normalization[{order}]")
    assert "already" in notes(ckpt.slice(f"{block}/0/normalization/running_var[{order}]"))
    ckpt.slice(f"{block}/1/convolution/weight[:, {order}]")
    ckpt.save()
    torch.testing.assert_close(type(model).from_pretrained("m")(pictures)[0], model(pictures)[0])


def test_a_layers_other_tensors_are_named_if_they_are_as_long(opened):
    ckpt = opened(saved({"fc.weight": torch.ones(4, 2), "fc.gain": torch.arange(4.0)}, "a.pt"))
    assert "a part for each row: /fc/gain" in notes(ckpt.slice("fc[[1,0,2,3]]"))


def test_a_stage_takes_its_own_depth_and_width_with_it(opened):
    model, pictures = resnet()
    ckpt = opened("m")
    assert "classifier" in notes(ckpt.rm("resnet/encoder/stages/3", renumber=True))
    ckpt.slice("classifier/1/weight[:, :8]")
    ckpt.save()
    new = type(model).from_pretrained("m")
    assert (new.config.depths, new.config.hidden_sizes) == ([1, 4, 2], [4, 6, 8])
    features = [each(pictures, output_hidden_states=True).hidden_states[3] for each in (new, model)]
    torch.testing.assert_close(*features)


@pytest.mark.parametrize(("labels", "expected"), [("ba", "ba"), ("xyz", "xyz"), (None, "ab")])
def test_a_grafted_classifier_brings_its_labels(opened, labels, expected):
    name, sizes = "BertForSequenceClassification", tiny_models.SIZES | {"vocab_size": 64}
    tiny_models.save(name, id2label=dict(enumerate("ab")), **sizes)
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    tiny_models.save(name, "other", seed=1, **sizes | named)
    ckpt = opened("m")
    ckpt.cp("other::classifier", "/", force=True)
    ckpt.save()
    new = transformers.AutoModelForSequenceClassification.from_pretrained("m")
    assert new.config.id2label == dict(enumerate(expected))


@pytest.mark.parametrize(("limit", "expected"), [(32, 16), (30, 14), (20, 16), (8, 8)])
def test_the_tokenizer_truncates_to_the_positions_that_are_left(opened, limit, expected):
    tiny_models.save_text_model("BertForMaskedLM")
    transformers.AutoTokenizer.from_pretrained("m", model_max_length=limit).save_pretrained("m")
    Path("m/sentence_bert_config.json").write_text('{"max_seq_length": 32}')
    ckpt = opened("m")
    said = notes(ckpt.slice("bert/embeddings/position_embeddings/weight[:16]"))
    assert "sentence_bert_config.json is left as it is" in said
    ckpt.save()
    inputs = transformers.AutoTokenizer.from_pretrained("m")(["the " * 50], truncation=True)
    logits = transformers.BertForMaskedLM.from_pretrained("m")(torch.tensor(inputs.input_ids))[0]
    assert logits.shape[1] == expected


def test_the_bias_of_gpt2s_square_matrices_goes_with_their_columns(opened):
    model = tiny_models.save("GPT2LMHeadModel", n_embd=8, n_head=2, n_layer=1, vocab_size=64)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.save_pretrained("m")
    ckpt, layer = opened("m"), "transformer/h/0/attn"
    assert "c_proj/bias follows" in notes(ckpt.slice(f"{layer}/c_proj[:, [4:8,0:4]]"))
    ckpt.undo()
    ckpt.slice(f"{layer}/c_attn[:, [4:8,0:4,12:16,8:12,20:24,16:20]]")
    ckpt.slice(f"{layer}/c_proj[[4:8,0:4]]")
    ckpt.save()
    assert_same_logits("m", model)


@pytest.mark.parametrize(("qkv", "axis"), [((12, 4), 0), ((4, 12), 1), (None, 0)])
def test_a_square_c_proj_is_laid_out_as_its_neighbour_is_or_else_doubted(opened, qkv, axis):
    weights = {"attn.c_proj.weight": torch.randn(4, 4), "attn.c_proj.bias": torch.arange(4.0)}
    if qkv:
        weights |= {"attn.c_attn.weight": torch.ones(qkv), "attn.c_attn.bias": torch.ones(12)}
    ckpt = opened(saved(weights, "a.pt"))
    said = notes(ckpt.slice("attn/c_proj", f"[{':,' * axis}[3,2,1,0]]"))
    assert ckpt["attn/c_proj/bias"].tolist() == [3, 2, 1, 0]
    assert ("is square" in said) == (qkv is None)


def test_the_rest_of_a_recurrent_layer_is_named_until_it_is_cut_too(opened):
    ckpt, order = opened(saved(nn.ModuleDict({"r": nn.GRU(3, 1)}).state_dict(), "a.pt")), "[2,0,1]"
    assert "row: /r/bias_ih_l0, /r/bias_hh_l0" in notes(ckpt.slice(f"r/weight_*[{order}]"))
    assert not ckpt.slice(f"r/bias_*[{order}]").get("notices")


def test_copies_from_a_model_with_other_settings_or_tokens_are_warned_of(opened):
    tiny_models.save_text_model()
    tiny_models.save_text_model(folder="same", num_hidden_layers=1)
    tiny_models.save_text_model(folder="other", hidden_act="gelu")
    tiny_models.save_tokenizer("other", tiny_models.WORDS[::-1])
    ckpt = opened("m")
    assert not ckpt.cp("same::model/{embed_tokens,norm}", "model/", force=True).get("notices")
    said = notes(ckpt.cp("other::model/layers/0", "model/layers/", force=True))
    assert "hidden_act = 'gelu' (here 'silu')" in said and "tokenizer" not in said
    assert "renumbered" in notes(ckpt.cp("other::model/embed_tokens", "model/", force=True))
    assert "renumbered" in notes(opened("other").export("/", "out/", like="m"))
