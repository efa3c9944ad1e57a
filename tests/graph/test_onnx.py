"""Surgery on ONNX models, judged by ONNX's checker and by onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.samples import pretrained, saved

SOURCE = """
<ir_version: 9, opset_import: ["" : 18, "local" : 1], metadata_props: ["note": "kept"]>
net (float[N, 4] x, bool flag) => (float[N, 4] y) <float rate = {0.0}> {
    [fc1] a = MatMul(x, w1)
    [act] b = Relu(a)
    [drop] c = Dropout(b, rate)
    [fc2] d = MatMul(c, w2)
    [skip] e = Add(d, b)
    [choice] y = If(flag) <
        then_branch = yes () => (float[N, 4] t) { t = local.Twice(e) },
        else_branch = no () => (float[N, 4] u) { u = Identity(e) }>
}
<domain: "local", opset_import: ["" : 18]>
Twice (v) => (r) { r = Add(v, v) }
"""
W1, W2, X = np.random.default_rng(0).standard_normal((3, 4, 4), "f4")
HIDDEN = np.maximum(X @ W1, 0)


@pytest.fixture(params=[False, True], ids=["inline", "external"])
def model(request, daemon):
    built = onnx.parser.parse_model(SOURCE)
    built.graph.initializer.extend(map(onnx.numpy_helper.from_array, (W1, W2), ("w1", "w2")))
    options = {"location": "a.data", "size_threshold": 50}
    onnx.save(built, "a.onnx", save_as_external_data=request.param, **options)
    return "a.onnx"


def run(file, **feeds):
    onnx.checker.check_model(file, full_check=True)
    return onnxruntime.InferenceSession(file).run(None, feeds)


def test_a_save_keeps_functions_subgraphs_and_metadata(daemon, model):
    daemon.run(model, "save", "b.onnx")
    assert onnx.load("b.onnx") == onnx.load(model)


def test_bypass_reaches_into_subgraphs_and_asks_where_it_is_unsure(daemon, model):
    message = daemon.error(model, "bypass", "skip")
    assert all(text in message for text in ("/fc2", "/act", "--from"))
    daemon.run(model, "-c", "bypass drop; bypass skip --from fc2; mv w1 first/weight; save")
    np.testing.assert_allclose(run(model, x=X, flag=np.array(True))[0], 2 * HIDDEN @ W2, 1e-5)
    assert "rate" not in [tensor.name for tensor in onnx.load(model).graph.initializer]


def test_replace_rewire_and_prune(daemon, model):
    daemon.run(model, "-c", "replace flag --const false; rewire fc2 0 x; save b.onnx")
    np.testing.assert_allclose(run("b.onnx", x=X)[0], X @ W2 + HIDDEN, 1e-5)
    daemon.run(model, "-c", "replace act --placeholder; prune fc2; transpose w2; save c.onnx")
    np.testing.assert_allclose(run("c.onnx", b=X)[0], X @ W2.T, 1e-5)


def test_compare(daemon, model):
    np.save("x.npy", X)
    assert daemon.json("--private", model, "-c", "bypass drop; compare --seed 4")["equal"]
    assert daemon.json("--private", model, "-c", "replace act --placeholder; compare")["equal"]
    script = "bypass skip --from fc2; compare --input x=x.npy"
    [output] = daemon.json("--private", model, "-c", script)["outputs"]
    assert output["maxDifference"] == pytest.approx(HIDDEN.max(), rel=1e-5)
    np.save("wide.npy", np.ones((2, 9)))
    assert "[2, 9]" in daemon.error(model, "compare", "--input", "wide.npy")
    assert "x, flag" in daemon.error(model, "compare", "--value", "z=1").replace(" and", ",")


@pytest.mark.parametrize("location", ["../outside.data", "/etc/hostname", "gone.data"])
def test_external_data_must_be_there_and_inside_the_folder(daemon, location):
    built = onnx.parser.parse_model(SOURCE)
    tensor = built.graph.initializer.add(name="w1", data_type=1, dims=[1], data_location=1)
    tensor.external_data.add(key="location", value=location)
    Path("outside.data").write_bytes(bytes(4))
    Path("inner").mkdir()
    Path("inner/a.onnx").write_bytes(built.SerializeToString())
    assert location in daemon.error("inner/a.onnx", "hash")


def test_a_layer_is_cut_from_minilm(daemon):
    source = pretrained("Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx"]) + "/onnx/model.onnx"
    feeds = {"input_ids": np.array([[101, 7592, 2088, 102]])}
    feeds |= {"attention_mask": np.ones((1, 4), int), "token_type_ids": np.zeros((1, 4), int)}
    daemon.run(source, "-c", "bypass encoder/layer.5; prune last_hidden_state; save cut.onnx")
    reference = onnx.load(source)
    last = [node for node in reference.graph.node if node.name.startswith("/encoder/layer.4/")][-1]
    reference.graph.output.add(name=last.output[0])
    expected = onnxruntime.InferenceSession(reference.SerializeToString()).run(None, feeds)[1]
    np.testing.assert_allclose(run("cut.onnx", **feeds)[0], expected, atol=1e-4)
    assert Path("cut.onnx").stat().st_size < Path(source).stat().st_size - 6_000_000


def test_tensorboard_reads_the_graph_and_histograms(daemon, model):
    daemon.run(model, "tensorboard", "logs/graph")
    nodes = {node.name: node for node in EventAccumulator("logs/graph").Reload().Graph().node}
    assert (nodes["fc2"].op, list(nodes["fc2"].input)) == ("MatMul", ["drop", "w2"])
    weight = torch.randn(50, 60)
    daemon.run(saved({"fc.weight": weight}, "a.pt"), "tensorboard", "logs/run", "--step", "7")
    [event] = EventAccumulator("logs/run").Reload().Histograms("fc/weight")
    histogram = event.histogram_value
    assert (event.step, sum(histogram.bucket), histogram.max) == (7, 3000, weight.max())
    assert histogram.sum_squares == pytest.approx(float(weight.square().sum()), rel=1e-5)


def test_values_and_outputs_are_renamed(daemon, model):
    [wanted] = run(model, x=X, flag=np.array(True))
    assert "already uses the name b" in daemon.error(model, "mv", "y", "b")
    assert "is a node" in daemon.error(model, "mv", "y", "act")
    daemon.run(model, "-c", "mv y logits; mv e sums/all; save b.onnx")
    graph = onnx.load("b.onnx").graph
    assert (graph.output[0].name, graph.node[-2].output) == ("logits", ["sums/all"])
    np.testing.assert_equal(run("b.onnx", x=X, flag=np.array(True))[0], wanted)


@pytest.mark.parametrize(
    ("edit", "batch", "declared"),
    [
        ("bypass pool -f", 1, [1, 1, 4, 4]),
        ("replace x --placeholder --shape N,1,4,4", 3, ["N", 1, 2, 2]),
        ("replace x --placeholder --shape ?,1,4,4", 3, [None, 1, 2, 2]),
        ("replace act --placeholder --shape N,1,4,4", 3, ["N", 1, 2, 2]),
        ("replace pool --placeholder --shape 2,1,4,4 -f", 2, [2, 1, 4, 4]),
    ],
)
def test_an_output_declares_the_shape_that_it_now_has(daemon, edit, batch, declared):
    source = """
    <ir_version: 9, opset_import: ["" : 18]>
    net (float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) {
        [act] r = Relu(x)
        [pool] y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    }"""
    onnx.save(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(source)), "a.onnx")
    daemon.run("a.onnx", "-c", f"{edit}; save b.onnx")
    graph = onnx.load("b.onnx").graph
    sizes = graph.output[0].type.tensor_type.shape.dim
    assert [size.dim_param or size.dim_value or None for size in sizes] == declared
    [result] = run("b.onnx", **{graph.input[0].name: np.ones((batch, 1, 4, 4), "f4")})
    assert list(result.shape) == [batch, *declared[1:]]


def test_a_cast_spares_constants_that_the_dtype_cannot_hold(daemon):
    script = "cast / float16; save b.onnx"
    built = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        net (float[4] mask) => (float[4] y) <float least = {-3e38}, float eps = {1e-12}> {
            a = Mul(mask, least)
            b = Add(mask, eps)
            c = Div(a, b)
            y = MatMul(c, w)
        }""")
    built.graph.initializer.append(onnx.numpy_helper.from_array(W1, "w"))
    onnx.save(built, "a.onnx")
    assert "cannot hold its values" in daemon.run("a.onnx", "-c", script).stderr
    kinds = {each.name: each.data_type for each in onnx.load("b.onnx").graph.initializer}
    assert [name for name in kinds if kinds[name] == onnx.TensorProto.FLOAT16] == ["w"]
    [y] = onnxruntime.InferenceSession("b.onnx").run(None, {"mask": np.zeros(4, "f4")})
    assert not y.any()


def test_a_cast_spares_the_constants_that_set_sizes(daemon):
    script = "cast / float16; save b.onnx"
    built = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        net (float[40, 4] x) => (float[?, 4] y) <float[2] scales = {0.8, 1}> {
            a = MatMul(x, w)
            y = Resize(a, , scales)
        }""")
    built.graph.initializer.append(onnx.numpy_helper.from_array(W1, "w"))
    onnx.save(built, "a.onnx")
    daemon.run("a.onnx", "-c", script)
    kinds = {each.name: each.data_type for each in onnx.load("b.onnx").graph.initializer}
    assert [name for name in kinds if kinds[name] == onnx.TensorProto.FLOAT16] == ["w"]
    [y] = onnxruntime.InferenceSession("b.onnx").run(None, {"x": np.ones((40, 4), "f4")})
    assert y.shape == (32, 4)
