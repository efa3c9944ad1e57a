"""A Keras layer's bias follows its kernel, under each version's names. Keras is the judge."""

import h5py
import numpy as np
import pytest


def _save(tf, inputs):
    tf.keras.utils.set_random_seed(0)
    layer = tf.keras.layers.Conv2DTranspose(3, 2, bias_initializer="random_normal")
    model = tf.keras.Sequential([tf.keras.Input([4, 4, 3]), tf.keras.layers.Conv2D(3, 1), layer])
    model.save("m.keras")
    return model(inputs).numpy()


def _outputs(tf, file, inputs):
    return tf.keras.models.load_model(file)(inputs).numpy()


def _save_dense(tf):
    tf.keras.Sequential([tf.keras.Input([4]), tf.keras.layers.Dense(3)]).save("m.keras")


def test_a_square_transposed_convolution_has_its_outputs_second_to_last(opened, tensorflow):
    old = tensorflow(_save, inputs := np.ones((1, 4, 4, 3), "float32"))
    checkpoint = opened("m.keras")
    checkpoint.slice("layers/conv2d_transpose[:, :, [2,0,1]]")
    checkpoint.save()
    np.testing.assert_allclose(tensorflow(_outputs, "m.keras", inputs), old[..., [2, 0, 1]], 1e-5)


def test_keras_3_resizes_and_warns_of_a_bias_that_was_left(daemon, tensorflow):
    tensorflow(_save_dense)
    daemon.run("m.keras", "-c", "resize layers/dense 5 --dim 1; save wide.keras")
    assert tensorflow(_outputs, "wide.keras", np.ones((1, 4), "float32")).shape == (1, 5)
    told = daemon.run("m.keras", "-c", "slice layers/dense/vars/0[:, :2]; save cut.keras").stderr
    assert "has 2 outputs and a bias of [3], so Keras will not load this model" in told
    with pytest.raises(AssertionError, match="could not be loaded"):
        tensorflow(_outputs, "cut.keras", np.ones((1, 4), "float32"))


@pytest.mark.parametrize(
    ("kernel", "bias", "kept"),
    [("dense/kernel:0", "dense/bias:0", [2, 0]), ("lstm/vars/0", "lstm/vars/1", [0, 1, 2])],
)
def test_only_a_known_bias_follows(opened, kernel, bias, kept):
    with h5py.File("m.h5", "w") as file:
        file[kernel], file[bias] = np.ones((4, 3)), np.arange(3.0)
    checkpoint = opened("m.h5")
    checkpoint.slice(f"{kernel}[:, [2,0]]")
    assert checkpoint[bias].tolist() == kept
