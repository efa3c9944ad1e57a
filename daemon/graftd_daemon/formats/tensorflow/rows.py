"""How these formats are recognised. Every open imports this, so it must stay light."""

from graftd_daemon.formats.api import Format
from graftd_daemon.formats.tensorflow import prefix

ROWS = [
    Format(
        "saved-model",
        "a SavedModel",
        "tensorflow.saved_model",
        prefix.claims_saved_model,
        locate=prefix.saved_model,
        writes_folders=True,
    ),
    Format(
        "tensorflow",
        "a TensorFlow checkpoint",
        "tensorflow.checkpoints",
        prefix.claims,
        (".ckpt",),
        prefix.prefix,
    ),
]
