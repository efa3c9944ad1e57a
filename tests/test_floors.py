"""`make test-lowest` really runs on the lowest versions that pyproject.toml declares.

A resolver passes silently over a floor that has no wheel, or that another package rules out.
"""

import os
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = os.environ.get("GRAFTD_LOWEST_EXTRAS", "").split()
# transformers needs a later one than the `remote` extra does alone.
LIFTED = {"huggingface_hub"}


def _is_at_floor(version, specifiers):
    return any(
        version in SpecifierSet(f"=={s.version}.*") for s in specifiers if s.operator == ">="
    )


@pytest.mark.skipif(not EXTRAS, reason="only `make test-lowest` installs the lowest versions")
def test_every_floor_is_installed():
    assert _is_at_floor(sys.version.split()[0], SpecifierSet(PROJECT["requires-python"]))
    optional = [line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra]]
    above = {
        str(wanted): metadata.version(wanted.name)
        for wanted in map(Requirement, PROJECT["dependencies"] + optional)
        if wanted.name not in LIFTED
        and not _is_at_floor(metadata.version(wanted.name), wanted.specifier)
    }
    assert above == {}
