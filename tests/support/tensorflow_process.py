"""Real TensorFlow and Keras, in one process beside the tests."""

import inspect
import os
import pickle
import subprocess
import sys
import textwrap
import traceback


class TensorFlow:
    """`tensorflow(function, *arguments)` runs a function there, in the current folder.

    The function sees none of its module. It is given `tf` first, and returns plain data.
    """

    def __init__(self):
        settings = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "KERAS_BACKEND": "tensorflow"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-P", __file__], env=settings, **pipes)

    def __call__(self, function, *arguments):
        source = textwrap.dedent(inspect.getsource(function))
        pickle.dump((os.getcwd(), source, function.__name__, arguments), self._process.stdin)
        self._process.stdin.flush()
        failure, result = pickle.load(self._process.stdout)
        assert not failure, failure
        return result

    def close(self):
        self._process.kill()
        self._process.communicate()


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import numpy as np
    import tensorflow as tf

    while True:
        folder, source, name, arguments = pickle.load(sys.stdin.buffer)
        os.chdir(folder)
        scope = {"np": np}
        try:
            exec(source, scope)
            reply = pickle.dumps((None, scope[name](tf, *arguments)))
        except Exception:
            reply = pickle.dumps((traceback.format_exc(), None))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
