"""`make quick` picks the right files, and fails a test that is slow in a way that it cannot see."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.quick import is_quick

TESTS = Path(__file__).parent

HIDDEN = """
import os
import graftd
from graftd.transport import launch

def test_plain():
    assert graftd.__version__

def test_torch():
    import graftd.api.tensors

def test_start():
    launch.connect()

def test_connect():
    open("socket", "w").close()
    launch.try_connect(os.path.abspath("socket"))
"""


@pytest.mark.parametrize(
    "source",
    [
        "import torch",
        "def test():\n    from transformers import AutoModel",
        "from support.samples import saved",
        "def test(opened): ...",
        "pytestmark = pytest.mark.usefixtures('daemon')",
        "onnx = pytest.importorskip('onnx')",
    ],
)
def test_a_slow_file_is_left_out(source):
    assert not is_quick(source)


def test_the_tree_and_its_edits_are_tested_quickly():
    files = [*TESTS.glob("core/tree/test_*.py"), *TESTS.glob("core/edits/test_*.py")]
    assert files
    assert [file for file in files if not is_quick(file.read_text("utf-8"))] == []


def test_torch_and_daemons_are_refused(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    Path("test_hidden.py").write_text(HIDDEN)
    Path("test_slow.py").write_text("import torch\n")
    settings = {"PYTHONPATH": str(TESTS), "GRAFTD_HOME": str(tmp_path / "home"), "COLUMNS": "200"}
    command = [sys.executable, "-m", "pytest", "--quick", "--tb=no", "-rf"]
    output = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert "3 failed, 1 passed in" in output.stdout
    for cause in ("imported torch", "started a daemon", "tried to reach a daemon"):
        assert cause in output.stdout
