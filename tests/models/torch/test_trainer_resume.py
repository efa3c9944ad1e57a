"""The real Trainer resumes from an edited checkpoint, with each moment on its own parameter."""

import shutil

import accelerate
import peft
import pytest
import torch
import transformers

from support import trainers
from support.networks import assert_same, moments, with_layers

EXPERTS = {"num_local_experts": 2, "num_key_value_heads": 2}
MODELS = {
    "llama": lambda: trainers.model_of(layers=12),
    "tied": lambda: trainers.model_of(tie_word_embeddings=True, attention_bias=True),
    "experts": lambda: trainers.model_of("Mixtral", **EXPERTS),
}


@pytest.fixture(scope="module")
def _runs():
    return {}


@pytest.fixture
def trained(_runs, tmp_path_factory):
    """Copies a model's checkpoint to `run`, and returns its moments."""

    def copy(name):
        if name not in _runs:
            folder = tmp_path_factory.mktemp(name)
            _runs[name] = folder, trainers.train(MODELS[name](), folder).last
        shutil.copytree(_runs[name][0] / "checkpoint-2", "run")
        return _runs[name][1]

    return copy


def edited(daemon, script):
    return daemon.run("run", "-c", f"{script}; save new/").stderr


@pytest.mark.parametrize(
    ("name", "script", "sources"),
    [
        ("llama", "rm --renumber model/layers/1", [0, *range(2, 12)]),
        ("tied", "rm model/layers/0; mv model/layers/2 model/layers/0", [2, 1]),
        ("tied", "cp model/layers/0 model/layers/3", [0, 1, 2, 0]),
        ("tied", "rename mlp ffn; rm --renumber model/layers/1; rename ffn mlp", [0, 2]),
        ("tied", "cp model/layers/2 model/layers/0 --insert", [2, 0, 1, 2]),
        ("experts", "rm --renumber model/layers/0", [1, 2]),
    ],
)
def test_layers(daemon, trained, name, script, sources):
    old = trained(name)
    assert "/__optimizer__ follows" in edited(daemon, script)
    assert daemon.json("new", "check")["findings"] == []
    resumed = trainers.resume("new")
    assert_same(resumed.first, with_layers(old, sources))
    assert resumed.rates == pytest.approx([8e-3, 7e-3])


@pytest.mark.parametrize("name", ["llama", "tied"])
def test_new_tokens(daemon, trained, name):
    old = dict(trained(name))
    edited(daemon, "resize model/embed_tokens 44")
    for key in {"model.embed_tokens.weight", "lm_head.weight"} & old.keys():
        old[key] = torch.cat([old[key], torch.zeros(4, 8)])
    assert_same(trainers.resume("new").first, old)


def test_pruned_neurons(daemon, trained):
    old, mlp = dict(trained("tied")), "model/layers/*/mlp"
    rows, columns = f"{mlp}/{{gate,up}}_proj/weight[[7,0,5]]", f"{mlp}/down_proj/weight[:,[7,0,5]]"
    edited(daemon, f"slice '{rows}'; slice '{columns}'")
    for name in (name for name in old if ".mlp." in name):
        old[name] = old[name][:, [7, 0, 5]] if "down" in name else old[name][[7, 0, 5]]
    assert_same(trainers.resume("new").first, old)


def test_a_head_that_is_untied_gets_a_slot(daemon, trained):
    old = trained("tied")
    edited(daemon, "untie lm_head")
    found = trainers.resume("new").first
    found.pop("lm_head.weight", None)
    assert_same(found, old)


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("slice model/layers/*/block_sparse_moe/experts[[1,0]]", [1, 0]),
        ("; ".join(f"rm --renumber model/layers/{n}/*/experts/0" for n in range(3)), [1]),
    ],
)
def test_the_moments_of_fused_experts_follow(daemon, trained, script, kept):
    old = trained("experts")
    edited(daemon, script)
    expected = {name: each[kept] if ".mlp." in name else each for name, each in old.items()}
    assert_same(trainers.resume("new").first, expected)


def test_a_best_checkpoint_from_before_an_edit_is_named(daemon, trained):
    trained("tied")
    daemon.run("run", "-c", "set __trainer_state__/best_model_checkpoint earlier; save")
    edits = "lr --scale 2; rm --renumber model/layers/1; set model/norm/weight 1"
    said = daemon.run("--private", "run", "-c", edits).stderr
    assert said.count("ends by loading 'earlier'") == 1
    assert "ends by" not in edited(daemon, f"set __trainer_state__/best_* None; {edits}")


def test_an_edit_that_parts_fused_experts_says_so(daemon, trained):
    trained("experts")
    said = edited(daemon, "rm model/layers/0/*/experts/1/w3")
    assert "/__optimizer__ is left as it is" in said


def test_check_finds_an_optimizer_that_was_left_behind(daemon, trained):
    trained("tied")
    edited(daemon, "rm --renumber model/layers/1 --no-follow; set __config__/num_hidden_layers 2")
    report = daemon.out("new", "check", "--strict", status=1)
    assert "may not resume" in report and "nothing missing or misshapen" in report


def test_frozen_layers_need_a_link(daemon):
    model = trainers.model_of()
    model.model.layers[0].requires_grad_(False)
    old = trainers.train(model, "out").last
    shutil.move("out/checkpoint-2", "run")
    assert "`link` can settle it" in daemon.run("run", "rm", "-n", "model/layers/1").stderr
    rest = "{model/{embed_tokens,layers/{1,2},norm},lm_head}"
    edited(daemon, f"link __optimizer__ '{rest}' '{rest}'; rm --renumber model/layers/1")
    model = transformers.AutoModelForCausalLM.from_pretrained("new")
    model.model.layers[0].requires_grad_(False)
    assert_same(trainers.resume("new", model).first, with_layers(old, [0, 2]))


def adapted(layers, base=None, targets=("q_proj", "k_proj", "o_proj", "up_proj")):
    model = trainers.model_of(layers=layers)
    if base:
        model.save_pretrained(base)
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(targets)))


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter(daemon, tmp_path, has_base):
    old = trainers.train(adapted(3, has_base and tmp_path / "base"), "out").last
    shutil.move("out/checkpoint-2", "run")
    edited(daemon, "rm --renumber base_model/model/model/layers/1")
    assert_same(trainers.resume("new", adapted(2)).first, with_layers(old, [0, 2]))
    said = daemon.run("run", "-c", "rm '**/q_proj'; save fewer/").stderr
    if has_base:
        found = trainers.resume("fewer", adapted(3, None, ["k_proj", "o_proj", "up_proj"])).first
        assert_same(found, {name: old[name] for name in old if "q_proj" not in name})
    else:
        assert "/__optimizer__ is left as it is" in said


def prepared(layers):
    accelerator, model = accelerate.Accelerator(cpu=True), trainers.model_of(layers=layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)


@pytest.mark.parametrize("safe", [True, False])
def test_accelerate_s_checkpoint_which_has_no_config(daemon, safe):
    accelerator, model, optimizer, scheduler = prepared(3)
    accelerator.backward(model(**{k: v[None] for k, v in trainers.DATA[0].items()}).loss)
    optimizer.step()
    scheduler.step()
    accelerator.save_state("run", safe_serialization=safe)
    old = moments(model, optimizer)
    edited(daemon, "rm --renumber model/layers/1; lr 9e-5")
    accelerator, model, optimizer, scheduler = prepared(2)
    accelerator.load_state("new")
    assert_same(moments(model, optimizer), with_layers(old, [0, 2]))
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(8e-5)
