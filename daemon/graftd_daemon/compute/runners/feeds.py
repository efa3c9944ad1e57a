"""A value for each input: from a file, as typed, or random."""

import os
import zlib
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names of the narrow floats)
import numpy as np

from graftd_daemon.compute.runners.engines import Array
from graftd_daemon.compute.runners.messages import Feed, Trial
from graftd_protocol.errors import UsageError

_OPEN_SIZE, _OPEN_IMAGE_SIZE = 8, 64
_IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_CAFFE_MEAN = np.array([103.939, 116.779, 123.68])


def _channel_axis(shape: tuple[Any, ...]) -> int | None:
    if len(shape) in (3, 4):
        return -1 if shape[-1] in (1, 3) else -3 if shape[-3] in (1, 3) else None
    return None


def _sizes(shape: tuple[Any, ...]) -> list[int]:
    usual = _OPEN_IMAGE_SIZE if len(shape) == 4 and _channel_axis(shape) else _OPEN_SIZE
    return [n if isinstance(n, int) else usual if axis else 1 for axis, n in enumerate(shape)]


def _random(name: str, shape: list[int], dtype: "np.dtype[Any]", seed: int) -> tuple[Array, str]:
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    lowered = name.lower()
    if dtype.kind == "O":
        raise UsageError(f"{name} takes strings; give one with --input {name}=TEXT")
    # These would hide the model's work, or make it differ from run to run.
    if "mask" in lowered or (not shape and "keep" in lowered):
        return np.ones(shape, dtype), "ones"
    if dtype.kind == "b" or (not shape and ("rate" in lowered or "drop" in lowered)):
        return np.zeros(shape, dtype), "false" if dtype.kind == "b" else "zeros"
    if dtype.kind in "iu":
        is_token = "ids" in lowered and "type" not in lowered and "position" not in lowered
        end = 256 if dtype == np.uint8 else 100 if is_token else 2
        return generator.integers(0, end, shape, dtype), f"random below {end}, seed {seed}"
    return np.asarray(generator.random(shape)).astype(dtype), f"random in [0, 1), seed {seed}"


def _image(file: str, name: str, shape: tuple[Any, ...] | None, pixels: str) -> Array:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise UsageError("reading an image needs Pillow: pip install pillow") from None
    shape = (1, None, None, 3) if shape is None else shape
    if (axis := _channel_axis(shape)) is None:
        raise UsageError(f"{name} has shape {list(shape)}, which is not an image's")
    try:
        picture = ImageOps.exif_transpose(Image.open(file))
        picture = picture.convert("RGB" if shape[axis] == 3 else "L")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"{file} is neither a .npy file nor an image: {error}") from None
    height, width = shape[-3:-1] if axis == -1 else shape[-2:]
    width = width if isinstance(width, int) else picture.width
    height = height if isinstance(height, int) else picture.height
    picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    values = np.asarray(picture, np.float64).reshape(height, width, -1)
    if pixels in ("imagenet", "caffe") and shape[axis] != 3:
        raise UsageError(f"--pixels {pixels} is for colour images, and {name} has one channel")
    if pixels == "caffe":
        values = values[..., ::-1] - _CAFFE_MEAN
    elif pixels == "imagenet":
        values = (values / 255 - _IMAGENET[0]) / _IMAGENET[1]
    elif pixels != "byte":
        values = values / 127.5 - 1 if pixels == "signed" else values / 255
    values = np.moveaxis(values, -1, axis)
    return np.repeat(values[None], _sizes(shape)[0], 0) if len(shape) == 4 else values


def _from_file(feed: Feed, file: str, name: str, pixels: str) -> tuple[Array, str]:
    with open(file, "rb") as opened:
        is_array = opened.read(6) == b"\x93NUMPY"
    if not is_array:
        pixels = "byte" if feed.dtype == "uint8" else pixels
        return _image(file, name, feed.shape, pixels), f"{os.path.basename(file)}, {pixels} pixels"
    try:
        values = np.load(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None
    lacks_batch = feed.shape is not None and values.ndim == len(feed.shape) - 1
    return values[None] if lacks_batch else values, os.path.basename(file)


def value_for(feed: Feed, trial: Trial) -> tuple[Array, str]:
    """Return an input's value, and a few words on where it came from."""
    name = str(feed.names[0] or feed.names[1])
    dtype = np.dtype(object if feed.dtype == "string" else feed.dtype or "float32")
    if feed.file is not None:
        values, source = _from_file(feed, feed.file, name, trial.pixels)
    elif feed.shape is None and feed.literal is None:
        raise UsageError(f"the shape of {name} is unknown; give --input {name}=FILE.npy or a value")
    elif feed.literal is None:
        values, source = _random(name, _sizes(feed.shape or ()), dtype, trial.seed)
    else:
        values, source = np.full(_sizes(feed.shape or ()), feed.literal), "as given"
    if feed.shape is not None and (
        values.ndim != len(feed.shape)
        or any(isinstance(a, int) and a != b for a, b in zip(feed.shape, values.shape, strict=True))
    ):
        wanted = ", ".join("?" if size is None else str(size) for size in feed.shape)
        raise UsageError(f"{name} takes shape [{wanted}], and {source} has {list(values.shape)}")
    try:
        converted = values.astype(dtype)
    except (ValueError, TypeError, OverflowError):
        raise UsageError(f"{name} takes {dtype}, not {values.dtype}") from None
    if dtype.kind in "iub" and not np.array_equal(converted, values):
        raise UsageError(f"{name} takes {dtype}, which cannot hold the values that were given")
    return converted, source
