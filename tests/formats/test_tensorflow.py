"""TensorFlow writes each source, and restores each save."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import graftd
from support import corpus
from support.samples import saved


def read_all(tf, prefix):
    reader = tf.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def write_tf1(tf, version=2):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        kernel = v1.get_variable("dense/kernel", [4, 3])
        table = v1.get_variable("table", [9, 2], partitioner=v1.fixed_size_partitioner(3))
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(kernel) + tf.reduce_sum(table))
        session.run(v1.global_variables_initializer())
        v1.train.Saver(write_version=version).save(session, "./model.ckpt")
        return session.run([kernel, tf.convert_to_tensor(table)])


def restore_tf1(tf, kernel_name, table_name, with_slots):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        kernel = v1.get_variable(kernel_name, [4, 3])
        table = v1.get_variable(table_name, [9, 2], partitioner=v1.fixed_size_partitioner(2))
        if with_slots:
            v1.train.AdamOptimizer().minimize(tf.reduce_sum(kernel))
        v1.train.Saver().restore(session, tf.train.latest_checkpoint("."))
        return session.run([kernel, tf.convert_to_tensor(table)])


def restore_through_meta(tf):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.train.import_meta_graph("model.ckpt.meta").restore(session, "./model.ckpt")
        return session.run(tf.compat.v1.trainable_variables()[0])


@pytest.mark.parametrize("version", [1, 2])
def test_renamed_variables_keep_their_slots_and_slices(daemon, tensorflow, version):
    expected = tensorflow(write_tf1, version)
    daemon.run(".", "-c", "rename '^dense/kernel' fc/weights; mv table words; save")
    np.testing.assert_equal(tensorflow(restore_tf1, "fc/weights", "words", True), expected)
    if version == 2:
        np.testing.assert_equal(tensorflow(restore_through_meta), expected[0])


def test_slots_are_removed_and_variables_stay(daemon, tensorflow):
    expected = tensorflow(write_tf1)
    daemon.run("model.ckpt.index", "-c", "rm **/Adam*; save small.ckpt")
    assert not [name for name in tensorflow(read_all, "./small.ckpt") if "Adam" in name]
    np.testing.assert_equal(tensorflow(restore_tf1, "dense/kernel", "table", False), expected)


def write_objects(tf):
    layer = tf.train.Checkpoint(kernel=tf.Variable(tf.random.normal([4, 3])), bias=tf.Variable(1.0))
    others = {"names": tf.Variable(["a", "", "é"]), "half": tf.Variable([1.5], dtype=tf.bfloat16)}
    tf.train.Checkpoint(net=tf.train.Checkpoint(fc=layer), **others).save("./ckpt")
    return layer.kernel.numpy()


def restore_objects(tf):
    layer = tf.train.Checkpoint(weight=tf.Variable(tf.zeros([3, 4])))
    names, half = tf.Variable([""] * 3), tf.Variable([0], dtype=tf.bfloat16)
    root = tf.train.Checkpoint(body=tf.train.Checkpoint(head=layer), names=names, half=half)
    root.restore(tf.train.latest_checkpoint(".")).assert_consumed()
    return layer.weight.numpy(), names.numpy().tolist(), float(half[0])


def test_the_object_graph_follows_edits(daemon, tensorflow):
    kernel = tensorflow(write_objects)
    assert daemon.out(".", "ls", "net/fc") == "bias\nkernel\n"
    edits = "mv net body; mv body/fc body/head; cd body/head; mv kernel weight; rm bias"
    daemon.run(".", "-c", f"{edits}; transpose weight; set /half 3; save")
    weight, names, half = tensorflow(restore_objects)
    np.testing.assert_equal(weight, kernel.T)
    assert (names, half) == ([b"a", b"", "é".encode()], 3)


def write_saved_model(tf):
    model = tf.Module()
    model.scale = tf.Variable([2.0, 3.0])
    signature = [tf.TensorSpec([2])]
    model.f = tf.function(lambda x: x * model.scale, input_signature=signature, autograph=False)
    tf.saved_model.save(model, "model")


def run_saved_model(tf, folder):
    model = tf.saved_model.load(folder)
    return model.f([1.0, 10.0]).numpy().tolist()


def test_a_saved_model_takes_values_and_refuses_renames(opened, tensorflow):
    tensorflow(write_saved_model)
    ckpt = opened("model")
    with pytest.raises(graftd.UsageError, match="break the SavedModel"):
        ckpt.mv("/scale", "/gain")
    ckpt["/scale"] = ckpt["/scale"] * 2
    ckpt.save()
    ckpt.set("/scale", 1)
    saved({"step": 3}, "model/extra.pt")
    assert ckpt.save("copy")["leftBehind"] == []
    assert torch.load("copy/extra.pt") == {"step": 3}
    assert tensorflow(run_saved_model, "model") == [4, 60]
    assert tensorflow(run_saved_model, "copy") == [1, 10]
    assert "`--format saved-model`" in " ".join(opened("model").save("weights/")["notices"])
    opened("model").save("whole/", format="saved-model")
    assert tensorflow(run_saved_model, "whole") == [4, 60]


def test_tensors_cross_to_torch_and_back(daemon, tensorflow):
    kernel, table = tensorflow(write_tf1)
    daemon.run("model.ckpt", "export", "/", "all.safetensors")
    exported = {key.replace("/", "."): value for key, value in load_file("all.safetensors").items()}
    np.testing.assert_equal([exported["dense.kernel"], exported["table"]], [kernel, table])
    state = {"fc.weight": torch.randn(2, 3).t(), "steps": torch.tensor(7)}
    saved(state, "a.pt")
    daemon.run("a.pt", "export", "/", "new.ckpt", "--format", "tensorflow")
    daemon.run("model.ckpt", "-c", "cp a.pt::fc /; save")
    assert tensorflow(read_all, "./new.ckpt")["steps"] == 7
    np.testing.assert_equal(
        tensorflow(read_all, "./model.ckpt")["fc/weight"], state["fc.weight"].numpy()
    )


@pytest.mark.parametrize("name", corpus.healthy("tf_checkpoint_v2", "tf_checkpoint_v1"))
def test_tensorflow_reads_a_saved_reference_checkpoint_as_it_read_the_source(
    daemon, tensorflow, name
):
    daemon.run(corpus.path(name), "save", "copy.ckpt")
    copy = tensorflow(read_all, "./copy.ckpt")
    assert sorted(copy) == sorted(tensor["key"][0] for tensor in corpus.ENTRIES[name]["tensors"])
    if "/v1_" not in name:  # TensorFlow's own V1 reader takes neither slices nor float16
        np.testing.assert_equal(copy, tensorflow(read_all, str(corpus.path(name))))


def test_damage_names_the_file_and_the_tensor(daemon, tensorflow):
    kernel, _ = tensorflow(write_tf1)
    data = Path("model.ckpt.data-00000-of-00001")
    content = data.read_bytes()
    start = content.find(kernel.tobytes())
    data.write_bytes(content[:start] + bytes([content[start] ^ 1]) + content[start + 1 :])
    assert "dense/kernel" in daemon.error("--private", "model.ckpt", "save", "copy.ckpt")
    data.write_bytes(content[: start + 4])
    message = daemon.error("compat", "tf", "--file_name=model.ckpt")
    assert "truncated" in message and "dense/kernel" in message
    os.remove(data)
    assert f"{data} is missing" in daemon.error("--private", "model.ckpt", "ls")


def test_an_export_does_not_become_the_latest_checkpoint(daemon, tensorflow):
    tensorflow(write_objects)
    state = Path("checkpoint").read_text()
    daemon.run(".", "export", "net", "part", "--format", "tensorflow")
    assert Path("checkpoint").read_text() == state


def test_slots_take_their_variables_new_shape(daemon, tensorflow):
    tensorflow(write_tf1)
    daemon.run(".", "-c", "resize dense/kernel 6; transpose dense/kernel; save")
    stored = tensorflow(read_all, "./model.ckpt")
    assert {stored[f"dense/kernel{slot}"].shape for slot in ("", "/Adam", "/Adam_1")} == {(3, 6)}


def keras_kernels(tf, depth, is_written):
    import tf_keras

    layers = [tf_keras.layers.Dense(4) for _ in range(depth)]
    model = tf_keras.Sequential([tf_keras.Input((4,)), *layers])
    model.save_weights("./ck") if is_written else model.load_weights("./ck")
    return [layer.kernel.numpy() for layer in layers]


@pytest.mark.parametrize(
    ("script", "order"),
    [
        *((f"rm --renumber *-{n}", [k for k in range(6) if k != n]) for n in range(6)),
        ("mv *-1 t; mv *-4 layer_with_weights-1; mv t layer_with_weights-4", [0, 4, 2, 3, 1, 5]),
        ("mv *-5 layer_with_weights-6; cp *-0 layer_with_weights-5", [0, 1, 2, 3, 4, 0, 5]),
    ],
)
def test_keras_layers_are_renumbered(daemon, tensorflow, script, order):
    kernels = tensorflow(keras_kernels, 6, True)
    assert "wrong" not in daemon.run("ck", "-c", f"{script}; save").stderr
    wanted = [kernels[number] for number in order]
    np.testing.assert_equal(tensorflow(keras_kernels, len(order), False), wanted)


def write_nested_model(tf):
    import tf_keras

    inner = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(4)])
    tf_keras.Sequential([tf_keras.Input((4,)), inner, tf_keras.layers.Dense(4)]).save_weights(
        "./ck"
    )


def test_only_a_real_gap_among_keras_layers_is_told(daemon, tensorflow):
    tensorflow(write_nested_model)
    assert "--renumber" not in daemon.run("ck", "export", "/", "whole.ckpt").stderr
    assert "--renumber" in daemon.run("ck", "-c", "rm *-0; export / gapped.ckpt").stderr


def keras_moments(tf, widths, action):
    import tf_keras

    layers = [tf_keras.layers.Dense(width) for width in widths]
    model, x = tf_keras.Sequential([tf_keras.Input((4,)), *layers]), np.eye(4, dtype="f4")
    model.compile("adam", "mse")
    if action != "read before building":
        model.train_on_batch(x, x[:, :1])
    model.save_weights("./ck") if action == "write" else model.load_weights("./ck")
    model.optimizer.build(model.trainable_variables)
    return [variable.numpy() for variable in model.optimizer.variables[1:]]


@pytest.mark.parametrize("action", ["read", "read before building"])
def test_the_listed_slots_of_a_keras_optimizer_follow(daemon, tensorflow, action):
    moments = tensorflow(keras_moments, [4, 4, 4, 4, 3], "write")
    for _ in range(2):
        done = daemon.run("ck", "-c", "rm --renumber layer_with_weights-1; save")
        assert "/optimizer follows: 4 slots removed" in done.stderr
    daemon.run("ck", "-c", "slice *-2/kernel :,:2; slice *-2/bias :2; save")
    wanted = moments[:4] + moments[12:16] + [moment[..., :2] for moment in moments[16:]]
    np.testing.assert_equal(tensorflow(keras_moments, [4, 4, 2], action), wanted)


def test_listed_slots_keep_their_places_until_the_gap_is_closed(daemon, tensorflow):
    moments = tensorflow(keras_moments, [4, 4, 4], "write")
    daemon.run("ck", "-c", "rm *-1; export / gapped.ckpt; mv *-2 layer_with_weights-1; save")
    np.testing.assert_equal(tensorflow(keras_moments, [4, 4], "read"), moments[:4] + moments[8:])
    assert len(daemon.out("gapped.ckpt", "ls", "optimizer/_variables").split()) == len(moments)


def test_listed_slots_that_cannot_follow_are_told(daemon, tensorflow):
    tensorflow(keras_moments, [4, 4, 4], "write")
    swap = "mv *-0 t; mv *-1 layer_with_weights-0; mv t layer_with_weights-1"
    for line in ("cp *-2 layer_with_weights-3", swap, "cp -f *-0/bias *-1/kernel"):
        assert "goes by position" in daemon.run("--private", "ck", "-c", line).stderr
    for line in ("set *-0/bias 1", "cp -f *-0/bias *-1/bias", "rm optimizer"):
        assert "position" not in daemon.run("--private", "ck", "-c", line).stderr
    assert "may underflow" in daemon.run("--private", "ck", "cast", "/", "float16").stderr
