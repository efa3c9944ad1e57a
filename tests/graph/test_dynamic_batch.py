"""`dynamic-batch` and a model's versions, judged by ONNX's checker and by onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from graftd import UsageError

VERSIONS = '<ir_version: 9, opset_import: ["" : 18]>'
FLATTENS = """
<ir_version: 9, opset_import: ["" : 18]>
net (float[1, 2, 3] x) => (float[1, 6] y) <int64[2] flat = {1, -1}> {
    [act] a = Relu(x)
    [view] y = Reshape(a, flat)
}
"""
JOINS = """
<ir_version: 9, opset_import: ["" : 18]>
net (float[1, 2] x) => (float[1, 3] y) <float[1, 1] token = {5.0}> {
    [join] y = Concat<axis = 1>(token, x)
}
"""


def model(source):
    onnx.save(onnx.parser.parse_model(source), "a.onnx")
    return "a.onnx"


def test_any_batch_runs_after_one_command(opened):
    ckpt = opened(model(FLATTENS))
    ckpt.dynamic_batch(name="N")
    ckpt.save("b.onnx")
    onnx.checker.check_model("b.onnx", full_check=True)
    session, x = onnxruntime.InferenceSession("b.onnx"), np.linspace(-1, 1, 30, dtype="f4")
    assert session.get_inputs()[0].shape == ["N", 2, 3]
    assert [size if size == 6 else "open" for size in session.get_outputs()[0].shape] == ["open", 6]
    [y] = session.run(None, {"x": x.reshape(5, 2, 3)})
    np.testing.assert_array_equal(y, np.maximum(x, 0).reshape(5, 6))
    with pytest.raises(UsageError, match="no input of this graph has a fixed first size"):
        ckpt.dynamic_batch()


def test_a_batch_that_is_not_first_keeps_its_axis(opened):
    body = """t = Transpose<perm = [1, 0, 2]>(x)
        heads = Reshape(t, sizes)
        y = Transpose<perm = [1, 0, 2, 3]>(heads)"""
    head = "net (float[1, 3, 4] x) => (float[1, 3, 2, 2] y) <int64[4] sizes = {-1, 1, 2, 2}>"
    ckpt = opened(model(f"{VERSIONS} {head} {{ {body} }}"))
    ckpt.dynamic_batch()
    ckpt.save("b.onnx")
    x = np.arange(60, dtype="f4").reshape(5, 3, 4)
    [y] = onnxruntime.InferenceSession("b.onnx").run(None, {"x": x})
    np.testing.assert_array_equal(y, x.reshape(5, 3, 2, 2))


def added_back(nodes):
    """A graph whose output has the batch, whatever `nodes` keep of it."""
    constants = "int64[3] sizes = {1, 2, 2}, int64[1] zero = {0}, float[3] ones = {1, 1, 1}"
    head = f"net (float[1, 2, 2] x) => (float[1, 2, 2] y) <{constants}>"
    return f"{VERSIONS} {head} {{ {nodes} y = Add(a, x) }}"


@pytest.mark.parametrize(
    "source",
    [
        JOINS,
        added_back("[join] a = Resize(x, , , sizes)"),
        added_back("up = Resize(x, , ones) [join] a = Resize(up, , , sizes)"),
        added_back("[join] a = Gather(x, zero)"),
        added_back("[join] a = Squeeze(x, zero)"),
    ],
    ids=["concat", "resize", "resize of unknown", "gather", "squeeze"],
)
def test_a_size_that_is_built_in_is_refused(opened, source):
    ckpt = opened(model(source))
    with pytest.raises(UsageError, match="built into /join"):
        ckpt.dynamic_batch()
    assert ckpt.status()["unsaved"] == 0


def test_ends_and_versions_are_shown_and_values_are_found(daemon):
    script = "set __metadata__/ir_version 8; info; find a; save b.onnx"
    words = " ".join(daemon.out("--private", model(FLATTENS), "-c", script).split())
    for text in ("IR version 8", "ai.onnx 18", "x: float32 [1, 2, 3]", "y: float32 [1, 6]", "/act"):
        assert text in words
    assert onnx.load("b.onnx").ir_version == 8
    assert "from 3 to" in daemon.error("a.onnx", "set", "__metadata__/ir_version", "1")
