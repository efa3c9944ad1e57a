"""Removing a layer of any architecture gives the model with that layer skipped, or says otherwise.

The verdict on each model is recorded as a property, which `--junitxml` shows.
"""

import contextlib
import random
import shutil

import pytest

from graftd_protocol.errors import Error, NotFoundError
from support import architectures
from support.layer_removal import enliven, inputs_for, is_close, outputs, skipping, stacks_of


def narrow_windows(config):
    for section in (config, config.get_text_config()):
        for name in ("sliding_window", "window_size", "attention_chunk_size", "local_attention"):
            if type(vars(section).get(name)) is int and vars(section)[name] >= 32:
                setattr(section, name, 4)
    return config


def loaded(kind, folder):
    model, report = architectures.model_class(kind).from_pretrained(
        folder, output_loading_info=True
    )
    return model, sum(map(len, report.values()))


def removal(kind, model):
    """Choose a layer that matters. Returns its path, inputs, and the outputs without it."""
    if not (stacks := list(stacks_of(model).items())):
        pytest.skip("it has no list of layers")
    chance, inputs = random.Random(kind), inputs_for(model)
    chance.shuffle(stacks)
    number, whole = chance.randrange(2), inputs and outputs(model, inputs)
    for prefix, stack in stacks if inputs else ():
        with contextlib.suppress(Exception), skipping(stack[number]):
            if not is_close(wanted := outputs(model, inputs), whole):
                return f"{prefix}.{number}", inputs, wanted
    return f"{stacks[0][0]}.{number}", None, None


def is_right(kind, complaints, inputs, wanted):
    try:
        model, more = loaded(kind, "out")
        return more <= complaints and (inputs is None or is_close(outputs(model, inputs), wanted))
    except Exception:
        return False


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", architectures.chosen())
def test_no_removal_is_silently_wrong(opened, record_property, kind):
    try:
        config = narrow_windows(architectures.tiny_config(kind))
        enliven(architectures.model_class(kind)(config)).save_pretrained("model")
        model, complaints = loaded(kind, "model")
    except Exception:
        pytest.skip("transformers cannot make a tiny model")
    layer, inputs, wanted = removal(kind, model)
    checkpoint = opened("model")
    try:
        done = checkpoint.rm(layer.replace(".", "/"), renumber=True)
        checkpoint.save("out/")
    except NotFoundError:
        pytest.skip("its layers are stored under other names")
    except Error as error:
        record_property("verdict", f"refused: {error}")
        return
    verdict = "right" if inputs else "loads"
    if not is_right(kind, complaints, inputs, wanted):
        verdict = "wrong"
    warned = "warned" if done["warnings"] else "silent"
    record_property("verdict", f"{verdict} {warned}: {layer} {done['notices']}")
    shutil.rmtree("model"), shutil.rmtree("out")
    assert verdict != "wrong" or done["warnings"]
