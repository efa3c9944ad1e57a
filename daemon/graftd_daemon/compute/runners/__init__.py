"""Run two graphs on one input, in a process of their own, on TensorFlow or onnxruntime.

Those libraries take seconds to import and abort on some bad graphs, so the daemon never loads them.
`models/` does the same for transformers.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile

import msgspec

from graftd_daemon.compute.runners.messages import Reply, Trial
from graftd_daemon.core import progress
from graftd_protocol.errors import Error, UsageError

_NEEDS = {"graphdef": ("tensorflow", "tensorflow"), "onnx": ("onnxruntime", "onnx")}


def require(format: str) -> None:
    module, extra = _NEEDS[format]
    if importlib.util.find_spec(module) is None:
        advice = f'run `pip install ".[{extra}]"` in your clone of graftd'
        raise UsageError(f"running this graph needs {module}: {advice}")


def run(trial: Trial, folder: str) -> Reply:
    request, answer = os.path.join(folder, "trial"), os.path.join(folder, "reply")
    with open(request, "wb") as file:
        file.write(msgspec.msgpack.encode(trial))
    command = [sys.executable, "-P", "-m", __name__, request, answer]
    settings = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": "-1"}
    job = progress.current()
    job.begin("running both graphs")
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, env=settings
        )
        try:
            while True:
                try:
                    process.wait(0.1)
                    break
                except subprocess.TimeoutExpired:
                    job.advance()
        finally:
            process.kill()
            process.wait()
        if not os.path.exists(answer):
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Error(
                f"the runtime died with status {process.returncode}: {last or 'no message'}"
            )
    with open(answer, "rb") as file:
        reply = msgspec.msgpack.decode(file.read(), type=Reply)
    if reply.error:
        raise UsageError(reply.error)
    return reply
