"""The real mergekit, in the environment whose python GRAFTD_MERGEKIT names."""

import json
import os
import subprocess

PYTHON = os.environ.get("GRAFTD_MERGEKIT")
_PROGRAM = """
import json, os, sys
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
options = MergeOptions(copy_tokenizer=False, quiet=True, write_model_card=False)
for folder, recipe in json.load(sys.stdin).items():
    run_merge(MergeConfiguration.model_validate(recipe), folder, options)
    for entry in os.scandir(folder):
        os.fsync(os.open(entry.path, os.O_RDONLY))
"""


def recipe(method, weights, base=None, **parameters):
    """A recipe over the models that `weights` maps to their weights, which may be None."""
    models = [
        {"model": str(model), "parameters": {} if weight is None else {"weight": weight}}
        for model, weight in weights.items()
    ]
    found = {"merge_method": method, "models": models, "parameters": parameters}
    return found | {"base_model": str(base)} if base else found


def run(recipes):
    """Write each recipe's result to the folder that is its key, in one process."""
    done = subprocess.run(
        [PYTHON, "-c", _PROGRAM],
        input=json.dumps({str(folder): each for folder, each in recipes.items()}),
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
