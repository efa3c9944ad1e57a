"""Strict comparison of what real loaders return: values, order, classes and sharing."""

import collections
import pickle
import types
import warnings

import numpy as np
import torch

_stand_ins = {"ThinningRecipe": collections.namedtuple("ThinningRecipe", "modules parameters")}


class _StandIns(pickle.Unpickler):
    def find_class(self, module, name):
        try:
            return super().find_class(module, name)
        except ImportError:
            return _stand_ins.setdefault(name, type(name, (), {"__module__": module}))


def load_trusted(path, **options):
    """torch.load, with empty classes in the place of those that are not installed."""
    module = types.SimpleNamespace(__name__="pickle", Unpickler=_StandIns, load=pickle.load)
    with warnings.catch_warnings(action="ignore"):
        options = {"map_location": "cpu", **options}
        return torch.load(path, pickle_module=module, weights_only=False, **options)


def raw_bytes(tensor):
    tensor = tensor.detach()
    if tensor.is_quantized or tensor.layout != torch.strided:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, path="", seen=None):
    """Objects and storages that are one in `expected` must be one in `actual`, and no others."""
    seen = {} if seen is None else seen
    assert type(actual) is type(expected), (path, type(actual), type(expected))
    if isinstance(expected, torch.Tensor | np.ndarray | dict | list) or hasattr(
        expected, "__dict__"
    ):
        was_seen = ("object", id(expected)) in seen
        _assert_paired(seen, "object", id(actual), id(expected), path)
        if was_seen:
            return
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual, expected, path, seen)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.flags.f_contiguous == expected.flags.f_contiguous, path
        assert repr(actual.tolist()) == repr(expected.tolist()), path
    elif isinstance(expected, dict):
        assert len(actual) == len(expected), (path, list(actual), list(expected))
        for (key, item), (wanted_key, wanted) in zip(actual.items(), expected.items(), strict=True):
            assert_same(key, wanted_key, f"{path}/{wanted_key} (key)", seen)
            assert_same(item, wanted, f"{path}/{wanted_key}", seen)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}/{index}", seen)
    elif isinstance(expected, type | set | frozenset):
        assert actual == expected, path
    elif not hasattr(expected, "__dict__"):
        assert repr(actual) == repr(expected), path
    if hasattr(expected, "__dict__") and not isinstance(expected, type):
        assert_same(vars(actual), vars(expected), f"{path}/__dict__", seen)


def _assert_paired(seen, kind, actual, expected, path):
    assert seen.setdefault((kind, expected), actual) == actual, f"{path} is no longer shared"
    assert seen.setdefault((kind, "reverse", actual), expected) == expected, f"{path} became shared"


def _assert_same_tensor(actual, expected, path, seen):
    for fact in ("dtype", "shape", "layout", "requires_grad", "device"):
        assert getattr(actual, fact) == getattr(expected, fact), (path, fact)
    if expected.is_meta:
        return
    assert raw_bytes(actual) == raw_bytes(expected), path
    if expected.layout == torch.strided and expected.numel():
        pointers = (tensor.untyped_storage().data_ptr() for tensor in (actual, expected))
        _assert_paired(seen, "storage", *pointers, path)


def assert_same_weights(actual, expected):
    """The same names and bits, whatever the order, the classes and the sharing."""
    assert sorted(actual) == sorted(expected)
    for key, wanted in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (wanted.dtype, wanted.shape), key
        assert raw_bytes(actual[key]) == raw_bytes(wanted), key
