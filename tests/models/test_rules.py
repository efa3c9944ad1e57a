"""After an edit, training resumes as if the model itself had been edited."""

import copy
import json
import random
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from support import corpus
from support.comparing import assert_same_weights, load_trusted
from support.samples import pretrained, saved


class Stack(nn.Module):
    """Its layers all have one shape, so a slot on the wrong parameter would load unnoticed."""

    def __init__(self, depth=5, words=10):
        super().__init__()
        self.embed_tokens = nn.Embedding(words, 4)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(depth)
        )
        self.lm_head = nn.Linear(4, words)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens):
        hidden = self.embed_tokens(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return self.lm_head(hidden)


def adam(model, style):
    named = list(model.named_parameters())
    if style == "groups":
        matrices = [p for _, p in named if p.dim() > 1]
        return torch.optim.AdamW(
            [{"params": matrices}, {"params": [p for _, p in named if p.dim() < 2], "lr": 0.1}]
        )
    return torch.optim.Adam(named if style == "names" else model.parameters(), 0.01)


def step(model, optimizer):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.arange(8)), torch.arange(8).flip(0)).backward()
    optimizer.step()


def trained(style):
    torch.manual_seed(0)
    model = Stack()
    optimizer = adam(model, style)
    step(model, optimizer), step(model, optimizer)
    saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    return model, optimizer


def resumed(style, **sizes):
    state, model = torch.load("a.pt"), Stack(**sizes)
    model.load_state_dict(state["model"], strict=True)
    optimizer = adam(model, style)
    optimizer.load_state_dict(state["optimizer"])
    return model, optimizer


@pytest.mark.parametrize("style", ["order", "names", "groups"])
@pytest.mark.parametrize("seed", range(4))
def test_training_resumes_after_layers_are_removed_and_reordered(opened, style, seed):
    chance = random.Random(seed)
    model, optimizer = trained(style)
    ckpt, layers = opened("a.pt"), list(model.layers)
    for _ in range(2):
        del layers[(gone := chance.randrange(len(layers)))]
        notices = ckpt.rm(f"/model/layers/{gone}", renumber=True)["notices"]
        assert "/optimizer follows: 4 slots removed" in " ".join(notices)
    if seed % 2:
        for source, target in (("0", "9"), ("2", "0"), ("9", "2")):
            ckpt.mv(f"/model/layers/{source}", f"/model/layers/{target}")
        layers.reverse()
    ckpt.save()
    model.layers = nn.ModuleList(layers)
    new_model, new_optimizer = resumed(style, depth=3)
    for old, new in zip(model.parameters(), new_model.parameters(), strict=True):
        assert_same_weights(new_optimizer.state[new], optimizer.state[old])
    step(model, optimizer), step(new_model, new_optimizer)
    assert_same_weights(new_model.state_dict(), model.state_dict())


@pytest.mark.parametrize("style", ["order", "names"])
def test_moments_and_the_tied_head_follow_a_resize(opened, style):
    model, optimizer = trained(style)
    ckpt = opened("a.pt")
    ckpt.resize("/model/embed_tokens", 13)
    ckpt.save()
    new_model, new_optimizer = resumed(style, words=13)
    for old, new in zip(model.lm_head.parameters(), new_model.lm_head.parameters(), strict=True):
        moment = new_optimizer.state[new]["exp_avg_sq"]
        assert (
            torch.equal(moment[:10], optimizer.state[old]["exp_avg_sq"]) and not moment[10:].any()
        )
    step(new_model, new_optimizer)


def test_a_follow_up_is_in_the_same_undo_step_and_can_be_left_out(opened):
    _, optimizer = trained("order")
    ckpt, count = opened("a.pt"), len(optimizer.state)
    ckpt.rm("/model/layers/4")
    assert len(ckpt["/optimizer/state"]) == count - 4
    ckpt.undo()
    assert ckpt.diff()["ok"]
    ckpt.rm("/model/layers/4", no_follow=True)
    assert len(ckpt["/optimizer/state"]) == count


def test_a_listing_names_each_slots_parameter(daemon):
    trained("order")
    line = daemon.out("a.pt", "ls", "-l", "optimizer/state").splitlines()[2]
    assert line.endswith("for /model/layers/0/0/bias")


def test_an_ambiguous_link_is_told_and_not_guessed(opened):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    optimizer = torch.optim.Adam(model[1].parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    ckpt = opened(saved(copy.deepcopy(state), "a.pt"))
    assert "ambiguous" in " ".join(ckpt.rm("/model/0")["notices"])
    assert_same_weights(ckpt["/optimizer/state/0"], state["optimizer"]["state"][0])


def test_distillers_masks_follow(opened):
    ckpt = opened(corpus.copy("generated/torch/distiller_checkpoint.pth.tar", "."))
    ckpt.unwrap("/state_dict")
    ckpt.rm("/state_dict/classifier/2")
    ckpt.slice("/state_dict/conv1/weight", ":2")
    ckpt.save()
    result = load_trusted(ckpt.file)
    weights, masks = result["state_dict"], result["compression_sched"]["masks_dict"]
    assert set(masks) < set(weights) and len(masks) == 6
    assert masks["conv1.weight"].shape == weights["conv1.weight"].shape


def test_a_configs_layer_lists_follow(opened):
    from transformers import AutoModelForCausalLM, Qwen2Config

    kinds = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20, "sliding_window": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "use_sliding_window": True}
    config = Qwen2Config(num_hidden_layers=4, layer_types=kinds, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    ckpt = opened("model")
    ckpt.rm("/model/layers/{0,2}", renumber=True)
    ckpt.resize("/model/embed_tokens", 24)
    ckpt.save()
    stored = json.loads(Path("model/config.json").read_text())
    assert (stored["num_hidden_layers"], stored["layer_types"]) == (2, kinds[1::2])
    model, report = AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)
    assert not any(report.values())
    assert model(torch.tensor([[23]])).logits.shape == (1, 1, 24)


def test_distilgpt2_with_fewer_layers_and_more_tokens_runs(daemon):
    from transformers import AutoModelForCausalLM

    source = pretrained("distilbert/distilgpt2")
    script = "rm --renumber transformer/h/{1,3}; resize transformer/wte 50260; save small/"
    daemon.run(source, "-c", script)
    model, report = AutoModelForCausalLM.from_pretrained("small", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert (model.config.n_layer, model.config.vocab_size) == (4, 50260)
    reference = AutoModelForCausalLM.from_pretrained(source)
    del reference.transformer.h[3], reference.transformer.h[1]
    tokens = torch.tensor([[464, 3290, 318]])
    expected = reference(tokens, use_cache=False).logits
    torch.testing.assert_close(model(tokens).logits[..., :50257], expected)


def _named_layers(order=None, scheduled=False):
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in ("enc", "mid", "dec")))
    groups = [[*getattr(model, name).named_parameters(name)] for name in order or ()]
    if scheduled:
        optimizer = torch.optim.Adam([{"params": g, "lr": n + 1} for n, g in enumerate(groups)])
    else:
        optimizer = torch.optim.Adam([p for group in groups for p in group] or model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return torch.load(saved({k: v.state_dict() for k, v in parts.items()} | {"n": 1}, "a.pt"))


@pytest.mark.parametrize(
    ("order", "script", "slots"),
    [
        (("dec", "enc", "mid"), "rm n", [0, 1, 2, 3, 4, 5]),
        (("dec", "enc", "mid"), "rm model/enc", [0, 1, 4, 5]),
        (None, "cd model; mv enc t; mv dec enc; mv t dec", [4, 5, 2, 3, 0, 1]),
        (None, "rm model/enc; cp a.pt::model/enc model/enc", [None, None, 2, 3, 4, 5]),
    ],
)
def test_slots_keep_the_places_that_the_model_gives_them(daemon, order, script, slots):
    old = _named_layers(order)["optimizer"]["state"]
    daemon.run("a.pt", "-c", f"{script}; save b.pt")
    new = torch.load("b.pt")["optimizer"]["state"]
    for number, source in enumerate(slots):
        assert_same_weights(new.get(number, {}), old.get(source, {}))


def test_a_scheduler_drops_the_group_that_its_optimizer_drops(daemon):
    _named_layers(("enc", "mid", "dec"), scheduled=True)
    daemon.run("a.pt", "-c", "rm model/mid; save")
    scheduler = torch.load("a.pt")["scheduler"]
    assert scheduler["base_lrs"] == [1, 3] and len(scheduler["lr_lambdas"]) == 2


@pytest.mark.parametrize("script", ["cast / float16; save b.pt", "export / b.pt --dtype float16"])
def test_a_cast_to_float16_spares_the_moments(daemon, script):
    _named_layers()
    assert "underflow" in daemon.run("a.pt", "-c", script).stderr
    result = torch.load("b.pt")
    assert result["optimizer"]["state"][0]["step"].dtype == torch.float
    assert result["model"]["enc.bias"].dtype == torch.half
    assert result["optimizer"]["state"][0]["exp_avg_sq"].dtype == torch.float


def test_a_layer_that_is_inserted_among_named_ones_takes_its_numbers_place(daemon):
    names = "layer_0", "layer_1", "head"
    model = nn.Sequential(OrderedDict((name, nn.Linear(4, 4, bias=False)) for name in names))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    daemon.run("a.pt", "-c", "cd model; mv layer_1 layer_2; cp layer_0 layer_1; save")
    old, new = optimizer.state_dict()["state"], torch.load("a.pt")["optimizer"]["state"]
    for number, source in enumerate([0, 0, 1, 2]):
        assert_same_weights(new[number], old[source])


@pytest.mark.filterwarnings("ignore")
def test_pickled_modules_state_their_new_sizes_and_a_pickled_optimizer_is_told(daemon):
    model = nn.Sequential(OrderedDict(embed_tokens=nn.Embedding(6, 4), lm_head=nn.Linear(4, 6)))
    saved({"model": model, "optimizer": torch.optim.Adam(model.parameters())}, "a.pt")
    notes = daemon.run("a.pt", "-c", "resize model/embed_tokens 9; save").stderr
    assert "/optimizer is a pickled object" in notes
    table, head = load_trusted("a.pt")["model"]
    assert (table.num_embeddings, head.out_features, head.in_features) == (9, 9, 4)


def test_an_optimizer_whose_model_is_gone_does_not_adopt_its_twin(daemon):
    state = {}
    for name in "AB":
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        state |= {f"G_{name}": model.state_dict(), f"opt_{name}": optimizer.state_dict()}
    daemon.run(saved(state, "a.pt"), "-c", "rm G_B; rm G_A/bias; save")
    assert [len(torch.load("a.pt")[name]["state"]) for name in ("opt_A", "opt_B")] == [1, 2]
