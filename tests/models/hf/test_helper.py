"""The helper describes models as transformers saves them, and keeps within its limits."""

import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
from safetensors import safe_open

from graftd_daemon.core.limits import MAX_BUILD_BYTES
from graftd_daemon.core.progress import Task
from graftd_daemon.models.hf.architecture import Describe
from graftd_daemon.models.hf.helper.process import Helper, HelperError
from graftd_protocol.errors import CancelledError, InternalError
from support import architectures, probes
from support.daemons import is_running, wait_until


@pytest.fixture(scope="module")
def helper():
    tests = str(Path(probes.__file__).parent.parent)
    helper = Helper(memory_bytes=MAX_BUILD_BYTES, environment={"PYTHONPATH": tests})
    yield helper
    helper.stop()


@pytest.mark.parametrize(
    ("kind", "stack"),
    [
        ("gpt2", "transformer.h"),
        ("mixtral", "model.layers"),
        ("llava", "language_model.model.layers"),
        ("vit", "vit.encoder.layer"),
    ],
)
def test_the_keys_are_those_that_a_save_writes(helper, kind, stack):
    """This guards `revert_weight_conversion`, which transformers does not promise to keep."""
    assert architectures.save_tiny(kind, "model")
    described = helper.ask(Describe(Path("model/config.json").read_text()))
    with safe_open("model/model.safetensors", "pt") as file:
        names = file.keys()
        assert described.shapes == {key: tuple(file.get_slice(key).get_shape()) for key in names}
    assert {each.stored: len(each.layers) for each in described.stacks}[stack] == 4


def test_layers_have_their_own_settings_and_no_kernel_is_fetched(helper):
    config = {"model_type": "gemma2", "num_hidden_layers": 2, "attn_implementation": "some/kernel"}
    [stack] = helper.ask(Describe(json.dumps(config))).stacks
    assert [each.settings["self_attn.sliding_window"] for each in stack.layers] == ["4096", "None"]


def test_more_descriptors_than_one_message_holds(helper):
    Path("file").write_text("text")
    with open("file") as file:
        assert helper.ask(probes.Read(), [file.fileno()] * 300) == [b"text"] * 300


def test_the_network_is_refused(helper):
    refused = pytest.raises(InternalError, match="does not let transformers use the network")
    with socket.create_server(("127.0.0.1", 0)) as server, refused:
        helper.ask(probes.Connect(server.getsockname()[1]))


def test_a_model_s_code_is_refused_even_if_it_is_trusted(helper):
    Path("config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "own.Config"}}))
    Path("own.py").write_text(f"open({os.path.abspath('ran')!r}, 'w')")
    with pytest.raises(InternalError, match="does not run the code"):
        helper.ask(probes.OwnCode(os.getcwd()))
    assert not Path("ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_memory_is_bounded(helper):
    with pytest.raises(InternalError, match="MemoryError"):
        helper.ask(probes.Allocate(MAX_BUILD_BYTES))


def test_a_late_answer_or_a_cancel_ends_the_process(helper):
    with pytest.raises(HelperError, match="past the limit"):
        helper.ask(probes.Sleep(), seconds=0.2)
    assert helper.pid is None
    task = Task()
    task.cancelled = True
    with task.running(), pytest.raises(CancelledError):
        helper.ask(probes.Sleep())
    assert helper.pid is None


def test_a_crash_is_an_error(helper):
    def crash():
        wait_until(lambda: helper.pid)
        os.kill(helper.pid, signal.SIGKILL)

    threading.Thread(target=crash).start()
    with pytest.raises(HelperError, match="the session is intact"):
        helper.ask(probes.Sleep())


def test_the_helper_ends_with_a_daemon_that_is_killed(new_daemon):
    import psutil

    daemon = new_daemon()
    assert architectures.save_tiny("llama", "model")
    process = psutil.Process(daemon.start())

    def helpers():
        return [child.pid for child in process.children() if "hf.helper" in str(child.cmdline())]

    caller = threading.Thread(target=daemon.run, args=["model", "check"], kwargs={"status": None})
    caller.start()
    wait_until(helpers)
    [pid] = helpers()
    daemon.kill(process.pid)
    wait_until(lambda: not is_running(pid))
    caller.join()
