"""Random sequences of the commands whose arguments must fit the model, or nothing would happen.

In a line, `<a|b>` is a choice. With its first choices, each line succeeds on the unedited specimen.
"""

import os
import random
import re
import shutil
from pathlib import Path

import pytest

import graftd
from graftd.language.interpreter import Interpreter
from graftd.transport.attachment import Attachment
from support import runs, small_models, specimens
from support.fuzzing import IS_LONG, ROUNDS, Refusals, restructured

ODD = ["", "0", "-1", "nan", "inf", "1e400", "9" * 20, "1,", ":", "/", "**", "é", "other", "[[]]"]
PART = "<|--path model/layers/0|--path **/mlp|--path lm_head/weight>"
MERGES = [
    f"merge <other|other other|other/model.safetensors> <|--weights 1,3|--weights 1:0,0:1> {PART}",
    f"merge other --method slerp --t <0.5|0|1|0:0.5:1> {PART}",
    f"merge other --method <ties|dare|dare-ties> --base base --density <0.5|1|0.001|0.2:1> {PART}",
    "merge other --method task --base base --weights <1,1|0,0|1,-1|1e38,1e38>",
    f"avg other <|--weights 0.3,0.7> {PART}",
]
ADAPTERS = [
    "merge-lora <adapter|extracted> <|--scale 0.5|--scale -1|--path model>",
    "extract-lora <other|base> extracted --rank <2|1|32|99> -f",
]
PRUNING = [
    "rm --renumber model/layers/<0|1|*>",
    "cp <model|other::model>/layers/<0|1> model/layers/<1|0|2> --insert",
    "slice model/layers/<*|0>/self_attn[[<0,2|0,1|3,2,1,0|0|0,0,2,2>]]",
    "slice <model/embed_tokens|lm_head|model/layers/*/mlp/up_proj>[[<0:8|3,1|0,0>]]",
    "resize <model/embed_tokens|lm_head> <16|13|4 -f> --init <mean|zeros|random|repeat> <|--dim 1>",
    "<tie model/embed_tokens/weight|untie> lm_head/weight",
    "concat model/layers/*/mlp/{gate_proj,up_proj} model/layers/*/mlp/both <|--groups 2|--keep>",
    "split model/layers/0/mlp/<up_proj|both>/weight a b <|--axis 1|--sizes 8,24>",
    "mv <model/norm|model/layers/0|model> <renamed|model/layers/5>",
]
QUANTIZING = [
    "quantize <|model/layers/0> --scheme fp8 --block <16|32|5|1> <|--skip down_proj>",
    "<diff other|dequantize|dequantize model/layers/0|dequantize **/q_proj/weight --dtype f16>",
]
RATES = ["lr <1e-4|0|--scale 0.5|--scale 0|>"]
CONVERTING = [
    "fit <other|base/model.safetensors> <|--apply|--apply --accept|--raw|--apply --pairs pairs>",
    "export / like/ --like other -f <|--dtype bf16|--shard 9KB|--lossy|--accept|--pairs pairs>",
]
LOOKS = ["<check|info|diff|diff other --map|diff other --sort rel --top 3|du --kinds|log --script>"]
# These start the process that runs models, which takes too long for the short form.
RUNNING = [
    "add-tokens <new|w3|a b|é é|w3w4> <|--special> <|--init pieces>",
    "eval --file text <|--generate 2|--window 2|--tokenizer other>",
    "compare <|other> --file text <|--window 3>",
] * IS_LONG
VALUES = ["set model/<lm_head/weight|model/layers/1/**/weight> <0|2.5|nan>", "cast / <bf16|f32>"]
DECODING = [
    "dequantize <|layers/0|**/weight> <|--dtype f32|--dtype bf16|--no-follow>",
    "merge twin <|--method slerp|--path layers/0>",
    "<mv|cp> layers/<0|1><|/q|/q/weight> layers/<2|0/k|1/q/weight>",
    "rm <--renumber layers/0|layers/1/q/weight|layers/0/q/*scale*|__config__/quantization_config>",
    "<stats|hist /|heatmap layers/0/q/weight|diff twin|check|fit twin --apply|cast / f16>",
    "<tree|quantize --scheme fp8 --block 2|slice layers/0/q[[1,0]]|transpose layers/0/q/weight>",
]
WORKSHOPS = {
    "llama": MERGES + ADAPTERS + PRUNING + QUANTIZING + CONVERTING + LOOKS + RUNNING,
    "checkpoint-2": [*PRUNING, *RATES * 3, MERGES[0], ADAPTERS[0], *QUANTIZING, *LOOKS],
    "zip.pt": [
        *RATES,
        "link optimizer <model|model/{classifier,features}|model/features model> <|--store>",
        "slice model/<classifier|features/0>[[<3,0|0:2|1,1>]]",
        "resize model/<classifier 7|features/0 4 --dim 1|features/0 6> --init <zeros|repeat>",
        "<cp model ema|mv model/features model/body|rm model/classifier|unwrap model>",
        "merge twin <|--method slerp|--path model|--method ties --base twin>",
        "fit twin::model model <|--apply|--apply --accept>",
    ],
    "llama.gguf": [
        "quantize <|blk/0> --scheme <q8_0|q4_0|fp8> <|--skip ffn_up>",
        "<diff twin|dequantize|dequantize blk/1 --dtype f16|check>",
        "merge twin <|--method slerp|--method dare --base twin --density 0.5>",
        "<rm --renumber blk/0|cp blk/0 blk/1 --insert|resize token_embd 14|slice output[[0:4]]>",
        "set __metadata__/<llama.block_count|new.key|tokenizer.ggml.tokens/0> <2|-1|0.5|x|[1]>",
    ],
    "pipe": [
        "<set unet/conv/weight 2|set unet/__config__/sample_size 4|cast text_encoder f16>",
        "<mv unet/conv|cp text_encoder/fc|mv unet> <unet/new|text_encoder/new|new>",
        "merge twin <|--path unet|--method slerp>",
        "<slice text_encoder/fc[[2,0]]|rm unet|quantize unet --scheme fp8 --block 2|check>",
    ],
    "zero_stage2": [*VALUES, *RATES, "merge other --path model", "rm model/model/layers/0"],
    "zero_stage3": [*VALUES, *RATES, "merge-lora adapter --path model", *LOOKS],
    "dtensor_ranks": [*MERGES, ADAPTERS[0], *CONVERTING, "set lm_head/weight <0|1>"],
    "meta_ranks": [*CONVERTING, "set output/weight <0|1>", "merge twin", *LOOKS],
    "megatron_ranks": [*CONVERTING, "set **/linear_fc1/weight <0|1>", "merge twin", *LOOKS],
    **{name: DECODING for name in specimens.VARIETIES if name.startswith("q_")},
}
SHORT_FORM = ["llama", "checkpoint-2", "zip.pt", "llama.gguf", "zero_stage3", "meta_ranks", "q_awq"]


def words_of(line, chance=None):
    pick = chance.choice if chance else lambda choices: choices[0]
    words = re.sub("<(.*?)>", lambda found: pick(found[1].split("|")), line).split()
    if chance and len(words) > 1 and chance.random() < 0.2:
        at = chance.randrange(1, len(words))
        if not (words[0] in ("export", "extract-lora") and at == 2):  # where it writes
            words[at] = chance.choice(ODD)
    return words


def contents(checkpoint):
    try:
        tensors = checkpoint.hash()["tensors"]
    except (graftd.InternalError, graftd.DaemonError):
        raise
    except graftd.Error as error:  # such as a NaN that cannot be quantized
        return type(error)
    return {t["path"]: (t["dtype"], t["shape"], t["sha256"]) for t in tensors}


def with_its_head(tensors):
    """A folder does not store a head that is tied."""
    if isinstance(tensors, dict) and (table := tensors.get("/model/embed_tokens/weight")):
        return {"/lm_head/weight": table} | tensors
    return tensors


def write_inputs(name):
    specimens.write(name)
    (shutil.copytree if Path(name).is_dir() else shutil.copy)(name, "twin")
    small_models.model_folder("other", seed=1)
    small_models.model_folder("base", seed=2)
    small_models.adapter_folder("adapter")
    Path("pairs").write_text("renamed model.norm\n")
    Path("text").write_text("w3 w4 new w5 w6 w7")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WORKSHOPS if IS_LONG else SHORT_FORM)
def test_each_edit_is_whole_undoes_and_saves_as_it_hashes(request, name, capsys):
    """The long form also kills its daemon. The short one shares the helpers of other tests."""
    daemon = (
        request.getfixturevalue("new_daemon")() if IS_LONG else request.getfixturevalue("daemon")
    )
    chance, refusals, lines = random.Random(name), Refusals(daemon), WORKSHOPS[name]
    write_inputs(name)
    checkpoint, shell = graftd.open(name), Interpreter(Attachment(name, "fuzzer"))
    for line in lines:
        shell.execute(words_of(line))
        checkpoint.revert(force=True)
    count, story = ROUNDS // (10 if name.startswith("q_") or not IS_LONG else 2), []
    for number in range(1, count + 1):
        before, edits = contents(checkpoint), checkpoint.status()["unsaved"]
        story.append(words_of(chance.choice(lines), chance))
        with refusals.allowed(story):
            shell.execute(story[-1])
        after = contents(checkpoint)
        if checkpoint.status()["unsaved"] > edits:
            checkpoint.undo(force=True)
            assert contents(checkpoint) == before, story
            checkpoint.redo(force=True)
            assert contents(checkpoint) == after, story
        else:
            assert after == before, story
        if IS_LONG and number % (count // 2) == 0:
            daemon.kill()
            shell.attachment.disconnect()
            checkpoint.exit()
            assert contents(checkpoint) == after, story
        if number % 5 == 0:
            copy, refused = f"copy{number}{Path(name).suffix}", refusals.count
            with refusals.allowed(story):
                checkpoint.export("/", copy, format=checkpoint.info()["format"])
            if refusals.count == refused:
                with graftd.open(copy, private=True) as written:
                    assert with_its_head(contents(written)) == with_its_head(after), story
            checkpoint.revert(force=True)
            story = []
        capsys.readouterr()
    checkpoint.close(force=True)
    checkpoint.exit()
    shell.attachment.disconnect()


RUN_LINES = [
    "table <|epoch|step optimizer/param_groups/0/lr|model|**/lr|nothing> <|--csv|--quick>",
    "timeline <|model/layers/1|**/bias|epoch> <|--tensors|--output t.png -f>",
]


@pytest.mark.filterwarnings("ignore")
def test_a_run_with_one_odd_checkpoint(daemon, capsys):
    chance, refusals = random.Random(0), Refusals(daemon)
    files, shell = runs.write_run(runs.drifting(4)), Interpreter(Attachment("run", "fuzzer"))
    for line in RUN_LINES:
        shell.execute(words_of(line))
    for number in range(ROUNDS // (2 if IS_LONG else 10)):
        victim = chance.choice(files)
        original = victim.read_bytes()
        victim.write_bytes(restructured(victim.name, original, chance))
        os.utime(victim, (1e9 + number,) * 2)
        for line in RUN_LINES:
            with refusals.allowed((number, words := words_of(line, chance))):
                shell.execute(words)
        victim.write_bytes(original)
        os.utime(victim, (1e9, 1e9))
    assert "step-200" in capsys.readouterr().out
