"""A model's inputs from files: an image, a WAV recording, or NumPy arrays."""

import inspect
import json
import os
from typing import Any

import numpy as np
import torch
import transformers

from graftd_daemon.compute.runners.models.helper.loader import Loaded, explained
from graftd_daemon.core import progress
from graftd_protocol.errors import UsageError

_RANKS = {"pixel_values": 4, "input_features": 3, "input_values": 2, "input_ids": 2}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def _processor(models: list[Loaded], kind: str, file: str) -> Any:
    """The preprocessing of the first model that has any. Both get the same input."""
    for model in models:
        folder = model.spec.folder
        if any(os.path.isfile(os.path.join(folder, name)) for name in _PROCESSOR_FILES):
            with explained(f"{model.spec.title} has no way to prepare {file}"):
                return getattr(transformers, kind).from_pretrained(folder, trust_remote_code=False)
    raise UsageError(
        f"{models[0].spec.folder} has no {_PROCESSOR_FILES[0]} to say how {file} is prepared; "
        "give the prepared input as a .npy file"
    )


def _image(models: list[Loaded], file: str) -> dict[str, Any]:
    with explained(f"{file} is not an image, a WAV file, a .npy or a .npz"):
        from PIL import Image, ImageOps

        with Image.open(file) as opened:
            if opened.mode.startswith(("I", "F")):
                raise UsageError(f"{file} has over 8 bits a pixel; give it as a .npy file")
            picture = ImageOps.exif_transpose(opened).convert("RGB")
    processor = _processor(models, "AutoImageProcessor", file)
    with explained(f"{file} cannot be prepared"):
        return dict(processor(images=picture, return_tensors="pt"))


def _recording(models: list[Loaded], file: str) -> dict[str, Any]:
    extractor = _processor(models, "AutoFeatureExtractor", file)
    with explained(f"{file} cannot be prepared as a recording"):
        from scipy import signal
        from scipy.io import wavfile

        rate, samples = wavfile.read(file)
        sound = samples.astype(np.float64)
        if samples.dtype.kind != "f":
            half = 2.0 ** (8 * samples.itemsize - 1)
            sound = sound / half - 1 if samples.dtype.kind == "u" else sound / half
        sound = sound.mean(axis=1) if sound.ndim > 1 else sound
        if rate != (wanted := extractor.sampling_rate):
            progress.notice(f"{os.path.basename(file)} is resampled from {rate} to {wanted} Hz")
            sound = signal.resample_poly(sound, wanted, rate)
        if len(sound) > (most := getattr(extractor, "n_samples", len(sound))):
            progress.notice(f"the model hears only the first {most / wanted:g} seconds")
        return dict(extractor(sound.astype(np.float32), sampling_rate=wanted, return_tensors="pt"))


def _arrays(model: Loaded, name: str | None, file: str) -> dict[str, Any]:
    with explained(f"{file} cannot be read"):
        found = np.load(file, allow_pickle=False)
        main = name or model.module.main_input_name
        arrays = {main: found} if isinstance(found, np.ndarray) else dict(found)
        if list(arrays) == ["arr_0"]:  # from `numpy.savez`, without a name
            arrays = {main: arrays["arr_0"]}
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    # A model takes any keyword, and would drop a misspelt input in silence.
    parameters = inspect.signature(model.module.forward).parameters
    for key, tensor in tensors.items():
        if key not in parameters or key == "kwargs":
            raise UsageError(
                f"{model.spec.title} has no input {json.dumps(key)}; its main is {main}"
            )
        if key != "input_ids" and key in _RANKS and not tensor.is_floating_point():
            raise UsageError(f"{key} takes prepared floats, and {file} holds {arrays[key].dtype}")
    if any(tensor.ndim + 1 == _RANKS.get(key) for key, tensor in tensors.items()):
        return {key: tensor[None] for key, tensor in tensors.items()}  # it lacks the batch
    return tensors


def read(models: list[Loaded], name: str | None, file: str) -> dict[str, Any]:
    """The inputs that a file gives, by name. Its first bytes say what it is."""
    with open(file, "rb") as opened:
        head = opened.read(12)
    if head.startswith((b"\x93NUMPY", b"PK")):
        return _arrays(models[0], name, file)
    return _recording(models, file) if head[8:] == b"WAVE" else _image(models, file)
