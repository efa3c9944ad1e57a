"""Surgery on frozen TensorFlow graphs, which TensorFlow then runs."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graftd
from support import corpus

ALEXNET = "generated/tf_graph/alexnet_frozen.pb"


def write_graph(tf):
    @tf.function(autograph=False)
    def doubled(x):
        return x * 2

    chance = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4, 4, 3], "input")
        training = tf.compat.v1.placeholder(tf.bool, [], "training")
        x = tf.reshape(x, [-1, 48], "flat")
        for name, width in (("fc6", 6), ("fc7", 6), ("fc8", 4)):
            with tf.name_scope(name):
                weights = chance.standard_normal((x.shape[1], width), "f4") / 3
                x = tf.matmul(x, tf.constant(weights, name="weights"), name="MatMul")
            x = tf.nn.tanh(x, f"tanh{name[2]}")
            if name == "fc6":
                x = tf.nn.dropout(x, tf.constant(0.0) + 0, name="dropout6")
        left, right = tf.split(x, 2, 1, name="split")
        with tf.control_dependencies([left]), tf.compat.v1.colocate_with(left):
            tf.identity(right, "right")
        x = tf.cond(training, lambda: doubled(x), lambda: x, name="cond")
        tf.nn.softmax(x, name="prob")
    definition = graph.as_graph_def()
    with open("a.pb", "wb") as file:
        file.write(definition.SerializeToString() + b"\xf8\x07\x2a")  # a field from the future
    tf.io.write_graph(definition, ".", "a.pbtxt")


def run(tf, file, fetch, feeds):
    from google.protobuf import text_format

    definition = tf.compat.v1.GraphDef()
    with open(file, "rb") as opened:
        content = opened.read()
    text_format.Parse(content, definition) if "txt" in file else definition.ParseFromString(content)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(definition, name="")
        return session.run(fetch, feeds), [node.name for node in definition.node]


X = np.random.default_rng(1).random((2, 4, 4, 3), "f4")
FEEDS = {"input:0": X, "training:0": True}


@pytest.fixture
def graph(daemon, tensorflow):
    tensorflow(write_graph)
    return "a.pb"


def test_an_untouched_graph_is_saved_byte_for_byte(daemon, graph):
    daemon.run(graph, "save", "b.pb")
    assert Path("b.pb").read_bytes() == Path(graph).read_bytes()


@pytest.mark.parametrize("file", ["a.pb", "a.pbtxt"])
def test_mv_rewrites_numbered_control_and_colocation_references(daemon, tensorflow, graph, file):
    expected, _ = tensorflow(run, file, ["right:0", "prob:0"], FEEDS)
    daemon.run(file, "-c", "mv split halves/cut; mv fc6 first; save")
    actual, names = tensorflow(run, file, ["right:0", "prob:0"], FEEDS)
    np.testing.assert_equal(actual, expected)
    assert "halves/cut" in names and b"loc:@halves/cut" in Path(file).read_bytes()


def test_bypass_replace_and_prune(daemon, tensorflow, graph):
    hidden, _ = tensorflow(run, graph, "tanh6:0", FEEDS)
    expected, _ = tensorflow(run, graph, "prob:0", {"tanh7:0": hidden, "training:0": False})
    script = "bypass dropout6; bypass fc7 tanh7; replace training --const false; prune prob"
    daemon.run(graph, "-c", f"{script}; save b.pb")
    actual, names = tensorflow(run, "b.pb", "prob:0", {"input:0": X})
    np.testing.assert_allclose(actual, expected, 1e-6)
    assert not [name for name in names if name.startswith(("dropout6", "fc7", "right", "split"))]


def test_a_placeholder_and_edited_weights(opened, tensorflow, graph):
    ckpt = opened(graph)
    ckpt.replace("/tanh7", placeholder=True)
    ckpt["/fc8/weights"] = np.ones((6, 4), "f4")
    ckpt.save("b.pb")
    actual, names = tensorflow(run, "b.pb", "fc8/MatMul:0", {"tanh7:0": np.ones((1, 6))})
    assert actual.tolist() == [[6] * 4] and "input" not in names


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("rm fc7", ["/tanh7"]),
        ("bypass fc8", ["[?, 6]", "[?, 4]"]),
        ("rewire fc7/MatMul 0 tanh7", ["cycle"]),
        ("rewire fc7/MatMul 0 flat", ["[?, 48]", "[?, 6]"]),
        ("rewire prob 0 training", ["bool", "float32"]),
        ("rewire prob 3 tanh8", ["3"]),
        ("mv prob 'a b'", ["a b"]),
        ("save a.onnx", ["does not translate"]),
    ],
)
def test_what_would_break_the_graph_is_refused(daemon, graph, line, told):
    message = daemon.error(graph, "-c", line)
    assert all(text in message for text in told), message
    assert daemon.json(graph, "status")["unsaved"] == 0


def test_every_edit_can_be_undone(opened, graph):
    ckpt = opened(graph)
    ckpt.bypass("/dropout6"), ckpt.rewire("/fc8/MatMul", 0, "/tanh6"), ckpt.prune("/prob")
    for _ in range(3):
        ckpt.undo()
    ckpt.save("b.pb")
    assert Path("b.pb").read_bytes() == Path(graph).read_bytes()


def test_listings_and_drawings(daemon, tensorflow, graph):
    _, names = tensorflow(run, graph, "prob:0", FEEDS)
    listing = daemon.out(graph, "graph", "--connections")
    node, source = names.index("fc7/MatMul"), names.index("fc7/weights")
    assert f"{node} fc7/MatMul MatMul\n" in listing
    assert f"  |-------{source} fc7/weights\n" in listing
    assert f"n{source} -> n{node}" in daemon.out(graph, "graph", "fc7", "--dot")
    rows = daemon.out(graph, "graph", "tanh7", "--depth", "1").splitlines()
    assert [row.split()[1] for row in rows][-3:] == ["/fc7/MatMul", "/tanh7", "/fc8/MatMul"]
    assert "float32 [?, 6]" in daemon.out(graph, "cat", "tanh7")


def test_compare_on_an_image_with_labels(daemon, tensorflow, graph):
    pixels = (X[0] * 255).astype("u1")
    Image.fromarray(pixels).save("cat.png")
    Path("labels.txt").write_bytes(b"\xef\xbb\xbfant\r\nbee\r\ncat\r\ndog\r\n")
    daemon.run(graph, "-c", "bypass dropout6; bypass fc7; save b.pb")
    flags = "--input", "cat.png", "--labels", "labels.txt", "--value", "training=true"
    result = daemon.json("b.pb", "compare", graph, *flags, "--output", "prob,tanh6")
    feeds = {"input:0": pixels[None] / 255, "training:0": True}
    (new,), (old,) = (tensorflow(run, file, "prob:0", feeds)[0] for file in ("b.pb", graph))
    prob, hidden = result["outputs"]
    assert hidden["identical"] and not prob["equal"]
    assert prob["maxDifference"] == pytest.approx(abs(new - old).max(), rel=1e-5)
    assert prob["edited"]["top"][0]["label"] == ["ant", "bee", "cat", "dog"][new.argmax()]


def test_compare_runs_no_graph_that_writes_files(daemon, tensorflow):
    def write(tf, target):
        graph = tf.Graph()
        with graph.as_default(), tf.control_dependencies([tf.io.write_file(target, "written")]):
            tf.identity(tf.compat.v1.placeholder(tf.float32, [1]), "y")
        tf.io.write_graph(graph, ".", "a.pb", as_text=False)

    tensorflow(write, str(Path("canary").absolute()))
    assert "WriteFile" in daemon.error("a.pb", "compare")
    assert not Path("canary").exists()


def test_alexnet_without_dropout_and_fc7(daemon, tensorflow):
    source, feeds = str(corpus.path(ALEXNET)), {"input:0": np.ones((1, 16, 16, 3))}
    assert daemon.json("--private", source, "-c", "bypass dropout6; compare")["equal"]
    daemon.run(source, "-c", "bypass dropout6; bypass fc7; prune prob; save out.pb")
    hidden, _ = tensorflow(run, source, "fc6/Relu:0", feeds)
    expected, _ = tensorflow(run, source, "prob:0", {"fc7/Relu:0": hidden})
    np.testing.assert_allclose(tensorflow(run, "out.pb", "prob:0", feeds)[0], expected, 1e-6)


@pytest.mark.parametrize("name", corpus.healthy("graphdef", "onnx"))
def test_reference_graphs_give_their_hashes_before_and_after_a_save(opened, name):
    ckpt = opened(corpus.path(name))
    assert corpus.digests(ckpt.hash()) == corpus.expected_digests(name)
    ckpt.save(Path(name).name)
    assert corpus.digests(ckpt.hash()) == corpus.expected_digests(name)


def test_bad_files_and_results(opened, graph):
    Path("cut.pb").write_bytes(Path(graph).read_bytes()[:700])
    with pytest.raises(graftd.TruncatedError):
        opened("cut.pb")
    Path("saved_model.pb").write_bytes(b"\x08\x01\x12\x02\x0a\x00")
    with pytest.raises(graftd.FormatError):
        opened("saved_model.pb")
    ckpt = opened(graph)
    ckpt.resize("/fc6/weights", 100_000_000, init="zeros", force=True)
    with pytest.raises(graftd.Error, match="2 GiB"):
        ckpt.save("huge.pb")
    assert not Path("huge.pb").exists()
