"""Each method of `merge` is held against the real mergekit."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import mergekit_runs
from support.mergekit_runs import recipe

pytestmark = [
    pytest.mark.reference,
    pytest.mark.skipif(not mergekit_runs.PYTHON, reason="GRAFTD_MERGEKIT is not set"),
]
DTYPES = ("float32", "bfloat16", "float16")
# The method's name in mergekit, the weights of a and b, and the other settings.
CASES = {
    "linear": ("linear", [0.3, 0.9], {}),
    "linear-by-layer": ("linear", [[1, 0], [0.2, 1, 0.5]], {}),
    "slerp": ("slerp", None, {"t": 0.3}),
    "slerp-by-layer": ("slerp", None, {"t": [0.1, 0.8, 1]}),
    "task": ("task_arithmetic", [0.7, -0.4], {}),
    "ties": ("ties", [0.3, 0.7], {"density": 0.4}),
    "ties-whole": ("ties", [1, 1], {}),
    "ties-by-layer": ("ties", [1, [1, 0.25]], {"density": [0.9, 0.1]}),
}
DRAWN = {
    "dare": ("dare_linear", [0.6, 0.8], {"density": 0.3}),
    "dare-ties": ("dare_ties", [0.6, 0.8], {"density": 0.3}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder for each dtype, with a base, two models tuned from it, and mergekit's results."""
    top, recipes = tmp_path_factory.mktemp("merges"), {}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=5000, num_hidden_layers=4)
    for dtype in DTYPES:
        base, a, b = (top / dtype / name for name in ("base", "a", "b"))
        for seed, folder in enumerate((base, a, b)):
            torch.manual_seed(0)
            model = transformers.LlamaForCausalLM(config)
            torch.manual_seed(seed)
            for parameter in model.parameters() if seed else ():
                parameter.data += 0.005 * torch.randn_like(parameter)
            model.to(getattr(torch, dtype)).save_pretrained(folder)
        for name, (method, weights, settings) in (CASES | DRAWN).items():
            origin = {"linear": None, "slerp": a}.get(method, base)
            shares = dict(zip((a, b), weights or (None, None), strict=True))
            recipes[top / dtype / name] = recipe(method, shares, origin, **settings)
    mergekit_runs.run(recipes)
    return top


def _weights(folder):
    return {key: t for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}


def _merged(opened, home, name):
    method, weights, settings = (CASES | DRAWN)[name]
    if weights:
        settings = settings | {
            "weights": [":".join(map(str, w)) if isinstance(w, list) else w for w in weights]
        }
    if method not in ("linear", "slerp"):
        settings = settings | {"base": str(home / "base")}
    ckpt = opened(home / "a", private=True)
    ckpt.merge(str(home / "b"), method=name if name in DRAWN else name.split("-")[0], **settings)
    ckpt.save("out/")
    return load_file("out/model.safetensors")


def _at_threshold(home, density):
    """Yield where a difference equals the least one kept. mergekit's sort picks any of those."""
    base, (first, last) = (
        _weights(home / "base"),
        density if isinstance(density, list) else [density] * 2,
    )
    for key, tuned in (*_weights(home / "a").items(), *_weights(home / "b").items()):
        depth = int(key.split(".")[2]) / 3 if "layers" in key else 0
        sizes = (tuned - base[key]).abs()
        kept = int((first + (last - first) * depth) * sizes.numel())
        yield key, sizes == sizes.flatten().topk(kept).values[-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_a_merge_equals_mergekits(opened, models, dtype, name):
    ours, theirs = _merged(opened, models / dtype, name), _weights(models / dtype / name)
    assert ours.keys() == theirs.keys()
    if "density" in CASES[name][2]:
        for key, open_choice in _at_threshold(models / dtype, CASES[name][2]["density"]):
            ours[key][open_choice] = theirs[key][open_choice]
    # mergekit rounds each step. Differences are near 0.005, and one that is wrongly kept shows.
    unit = max(torch.finfo(getattr(torch, dtype)).eps, 5e-6)
    torch.testing.assert_close(ours, theirs, rtol=2 * unit, atol=0.03 * unit)


@pytest.mark.parametrize("name", DRAWN)
def test_dare_is_distributed_as_mergekits(opened, models, name):
    home, key = models / "float32", "lm_head.weight"
    base, a, b = (_weights(home / model)[key] for model in ("base", "a", "b"))

    def figures(merged):
        change = merged[key] - base
        slopes = [(change * (m - base)).sum() / (m - base).square().sum() for m in (a, b)]
        return torch.stack(
            [(change == 0).float().mean(), change.abs().mean(), change.std(), *slopes]
        )

    ours, theirs = figures(_merged(opened, home, name)), figures(_weights(home / name))
    torch.testing.assert_close(ours, theirs, rtol=0.025, atol=0)
