"""A Keras model with new shapes loads, or its save says why it will not. Keras is the judge."""

import pytest


def convolution(tf, package, file, is_written):
    keras = __import__(package)
    if is_written:
        layers = [keras.layers.Conv2D(4, 3, name="a"), keras.layers.ReLU()]
        layers += [keras.layers.Conv2D(2, 3, name="b"), keras.layers.Flatten()]
        keras.Sequential([keras.Input((8, 8, 3)), *layers, keras.layers.Dense(2)]).save(file)
    try:
        return tuple(keras.models.load_model(file).input_shape)
    except ValueError:
        return None


@pytest.mark.parametrize(
    ("package", "file", "first", "second"),
    [
        ("keras", "m.keras", "layers/conv2d/vars/0", "layers/conv2d_1/vars/0"),
        ("tf_keras", "m.h5", "model_weights/a/a/kernel:0", "model_weights/b/b/kernel:0"),
    ],
)
def test_sliced_input_channels(daemon, tensorflow, package, file, first, second):
    tensorflow(convolution, package, file, True)
    notes = daemon.run(file, "-c", f"slice {first} :,:,:1; save").stderr
    assert "will not load" not in notes and "cannot tell" not in notes
    assert tensorflow(convolution, package, file, False) == (None, 8, 8, 1)
    notes = daemon.run(file, "-c", f"slice {second} :,:,:,:1; save other.{file}").stderr
    assert "cannot tell whether dense" in notes
    notes = daemon.run(file, "-c", f"slice {second} :,:,:3; save").stderr
    assert "b takes a width of 3, and a gives 4, so Keras will not load" in notes
    assert tensorflow(convolution, package, file, False) is None
