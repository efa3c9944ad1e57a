"""How these formats are recognised. Every open imports this, so it must stay light."""

from graftd_daemon.formats.format import Format
from graftd_daemon.formats.tf import locating

ROWS = [
    Format(
        "saved-model",
        "a SavedModel",
        "tf.saved_model",
        lambda candidate: candidate.is_folder and locating.is_saved_model(candidate.path),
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
