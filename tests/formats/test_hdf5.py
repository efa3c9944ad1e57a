"""h5py and Keras write each source, and judge each save."""

import h5py
import numpy as np
import pytest
import torch

from support import corpus
from support.samples import saved


def described(path):
    def plain(value):
        return repr(value.tolist() if isinstance(value, np.ndarray) else value)

    def visit(group):
        for name in group:
            link = group.get(name, getlink=True)
            if not isinstance(link, h5py.HardLink):
                yield group.name, name, repr(link)
                continue
            item = group[name]
            yield item.name, h5py.h5o.get_info(item.id).rc, attributes(item)
            if isinstance(item, h5py.Group):
                yield from visit(item)
            else:
                storage = item.chunks, item.compression, item.shuffle, item.maxshape
                yield item.dtype, item.dtype.metadata, storage, plain(item[()])

    def attributes(item):
        return [(k, item.attrs.get_id(k).dtype, plain(v)) for k, v in item.attrs.items()]

    with h5py.File(path, locking=False) as file:
        return [file.userblock_size, attributes(file), *visit(file)]


def write_features(path, name="layer"):
    with h5py.File(path, "w") as file:
        group = file.create_group(name)
        group.attrs.update(note="é", sizes=np.arange(3, dtype="i2"), fixed=np.bytes_("ab"))
        values = np.arange(6000, dtype="f4").reshape(60, 100)
        group.create_dataset("w", data=values, chunks=(7, 9), compression="gzip", shuffle=True)
        group["w"].attrs["unit"] = 1.5
        group["big"] = np.arange(4, dtype=">i4")
        group["text"] = np.array(["a", "bcd"], h5py.string_dtype())
        group["records"] = np.array([(1, 2.5)], [("a", "i1"), ("b", "f8")])
        file["same"], file["soft"] = group["w"], h5py.SoftLink(f"/{name}/big")
        file["outside"] = h5py.ExternalLink("other.h5", "/x")
        file.create_group("empty")
    return path


def test_a_rename_keeps_attributes_links_compression_and_types(daemon):
    daemon.run(write_features("a.h5"), "-c", "mv layer block; save")
    assert described("a.h5") == described(write_features("expected.h5", "block"))


@pytest.mark.parametrize("name", corpus.healthy("hdf5"))
def test_h5py_sees_no_difference_in_a_saved_reference_file(daemon, name):
    daemon.run(corpus.path(name), "save", "copy.h5")
    assert described("copy.h5") == described(corpus.path(name))


def test_edited_values_stay_compressed_and_linked(daemon):
    daemon.run(write_features("a.h5"), "-c", "slice layer/w :5; cast layer/w float16; save")
    with h5py.File("a.h5") as file:
        assert file["same"] == file["layer/w"] and file["same"].compression == "gzip"
        np.testing.assert_equal(file["same"][()], np.arange(500, dtype="f2").reshape(5, 100))


def test_an_open_session_holds_no_lock(opened):
    ckpt = opened(write_features("a.h5"))
    ckpt.stats("/layer/w")
    write_features("a.h5", "newer")
    assert "/newer" in ckpt


def test_tensors_cross_to_torch_and_back(daemon):
    state = {"fc.weight": torch.randn(2, 3), "n": torch.tensor(3)}
    daemon.run(saved(state, "a.pt"), "export", "/", "a.h5")
    with h5py.File("a.h5") as file:
        np.testing.assert_equal(file["fc/weight"][()], state["fc.weight"].numpy())
    daemon.run("a.pt", "-c", f"cp {write_features('b.h5')}::layer/w /w; save")
    assert torch.equal(torch.load("a.pt")["w"], torch.arange(6000.0).view(60, 100))


def keras_outputs(tf, package, action, file, names):
    """Layers of one shape, so that weights in the wrong layer would load unnoticed."""
    keras = __import__(package)
    layers = [keras.layers.Dense(4, "tanh", name=name) for name in names]
    model, x = keras.Sequential([keras.Input((4,)), *layers]), np.eye(4, dtype="f4")
    if action == "write":
        model.compile("adam", "mse")
        model.train_on_batch(x, x)
        (model.save_weights if "weights" in file else model.save)(file)
        return layers[2](layers[0](x)).numpy()
    if "weights" in file:
        model.load_weights(file)
    else:
        model = keras.models.load_model(file, compile=package == "keras")
    assert [layer.name for layer in model.layers] == names
    return model(x).numpy()


@pytest.mark.parametrize(
    ("package", "file", "script"),
    [
        ("tf_keras", "weights.h5", "rm b; mv a z"),
        ("tf_keras", "model.h5", "cd model_weights; rm b; mv a z"),
        ("keras", "m.weights.h5", "rm layers/dense_1"),
        ("keras", "model.keras", "rm layers/dense_1; mv layers/dense layers/z"),
    ],
)
def test_keras_loads_edited_layers_with_the_right_weights(
    daemon, tensorflow, package, file, script
):
    expected = tensorflow(keras_outputs, package, "write", file, ["a", "b", "c"])
    daemon.run(file, "-c", f"{script}; save")
    np.testing.assert_equal(tensorflow(keras_outputs, package, "read", file, ["z", "c"]), expected)


def optimizer_state(tf, package, is_written):
    keras = __import__(package)
    if is_written:
        layers = [keras.layers.Dense(4, name=name) for name in ("a", "a_b", "c")]
        model, x = keras.Sequential([keras.Input((4,)), *layers]), np.eye(4, dtype="f4")
        model.compile("adam", keras.losses.MeanSquaredError())
        model.train_on_batch(x, x)
        model.save("m.h5")
    values = keras.models.load_model("m.h5").optimizer.variables
    if package == "keras":  # it restores no optimizer from an .h5 file, edited or not
        with __import__("h5py").File("m.h5") as file:
            group = file["optimizer_weights"]
            values = [group[name][()] for name in group.attrs["weight_names"]]
    return [np.array(value) for value in values if value.shape != ()]


@pytest.mark.parametrize("package", ["tf_keras", "keras"])
def test_a_removed_layers_slots_go_with_it(daemon, tensorflow, package):
    before = tensorflow(optimizer_state, package, True)
    assert "removes 4 slots" in daemon.run("m.h5", "-c", "rm model_weights/a; save").stderr
    assert len(before) == 12 and all(moment.any() for moment in before)
    np.testing.assert_equal(tensorflow(optimizer_state, package, False), before[4:])


def test_dimension_scales_stay_attached_and_a_string_can_be_set(daemon):
    with h5py.File("a.h5", "w") as file:
        file["values"], file["x"], file["note"] = np.ones(3), np.arange(3), "old"
        file["x"].make_scale("x")
        file["values"].dims[0].attach_scale(file["x"])
    daemon.run("a.h5", "-c", "mv x time; set note new; save")
    with h5py.File("a.h5") as file:
        assert (file["values"].dims[0][0].name, file["note"][()]) == ("/time", b"new")


def test_edits_that_keras_would_misread_are_refused_or_told(daemon, tensorflow):
    tensorflow(keras_outputs, "tf_keras", "write", "model.h5", ["a", "b", "c"])
    message = daemon.error("model.h5", "-c", "cd model_weights; cp a a2; save")
    assert "rm /optimizer_weights" in message
    tensorflow(keras_outputs, "keras", "write", "model.keras", ["a", "b", "c"])
    assert "looks for layers" in daemon.run("model.keras", "-c", "mv layers blocks; save").stderr


def language_model(tf, package, is_written):
    keras = __import__(package)
    if is_written:
        inner = [keras.layers.Dense(4, name=name) for name in ("i1", "i2")]
        body = keras.Sequential([keras.Input((5, 4)), *inner], name="body")
        ends = keras.layers.Embedding(10, 4, name="emb"), keras.layers.Dense(10, name="out")
        keras.Sequential([keras.Input((5,)), ends[0], body, ends[1]]).save("lm.h5")
    model = keras.models.load_model("lm.h5")
    return model(np.zeros((1, 5))).shape[-1], [layer.name for layer in model.layers[1].layers]


@pytest.mark.parametrize("package", ["tf_keras", "keras"])
def test_a_kernel_follows_new_tokens_and_a_nested_model_loses_a_layer(daemon, tensorflow, package):
    tensorflow(language_model, package, True)
    daemon.run("lm.h5", "-c", "resize **/embeddings* 12; rm **/i1; save")
    assert tensorflow(language_model, package, False) == (12, ["i2"])


def test_weights_that_keras_cannot_read_are_told(daemon, tensorflow):
    tensorflow(keras_outputs, "tf_keras", "write", "m.h5", ["a", "b", "c"])
    assert "cannot load bfloat16" in daemon.run("m.h5", "-c", "cast / bfloat16; save").stderr


def test_creation_order_survives_a_save(daemon):
    with h5py.File("m.h5", "w", track_order=True) as file:
        group = file.create_group("layer", track_order=True)
        for name in "zam":
            group.create_dataset(name, data=[1.0], track_order=True).attrs.update(y=1, b=2)
            group.attrs[name] = 0
        file["bias"] = [2.0]
    daemon.run("m.h5", "save", "o.h5")
    with h5py.File("o.h5") as file:
        assert list(file["/"]) == ["layer", "bias"]  # before h5py 3.12, the file itself sorts
        assert list(file["layer"]) == list(file["layer"].attrs) == list("zam")
        assert list(file["layer/a"].attrs) == ["y", "b"]


@pytest.mark.parametrize("dtype", ["f4", "S4"])
def test_a_missing_filter_is_no_damage(daemon, dtype):
    with h5py.File("m.h5", "w") as file:
        options = {"chunks": (2,), "compression": 300, "allow_unknown_filter": True}
        file.create_dataset("w", (2,), dtype, **options).id.write_direct_chunk((0,), bytes(8))
    for command in (["check"], ["salvage", "o.h5"]):
        message = daemon.error("m.h5", *command)
        assert "filter 300" in message
        assert "damage" not in message
