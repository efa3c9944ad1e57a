"""How these formats are recognised. Every open imports this, so it must stay light."""

from graftd_daemon.formats.format import Format
from graftd_daemon.formats.tf import locating

ROWS = [
    Format(
        "saved-model",
        "a SavedModel",
        "tf.saved_model",
        locating.claims_saved_model,
        locate=locating.saved_model,
        writes_folders=True,
    ),
    Format(
        "tensorflow",
        "a TensorFlow checkpoint",
        "tf.checkpoints",
        locating.claims,
        (".ckpt",),
        locating.prefix,
    ),
]
