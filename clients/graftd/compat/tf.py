"""TensorFlow's `inspect_checkpoint`."""

from __future__ import annotations

import argparse
import os
import re
from math import prod

from graftd.compat.stored import StoredFile, shown, truth
from graftd_protocol.errors import FormatError, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.transport.connection import Json

_ENUM_NAMES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF"}


def _listing_line(name: str, item: Json) -> str:
    dtype = _ENUM_NAMES.get(item["dtype"], item["dtype"].upper())
    return f"{shown(name)} (DT_{dtype}) [{','.join(map(str, item['shape']))}]"


def _print_tensor(file: StoredFile, name: str, item: Json, with_values: bool) -> None:
    print(f"tensor: {shown(name)} ({item['dtype']}) {item['shape']}")
    if with_values:
        values = file.array(item)
        print("<not convertible to a numpy dtype>" if values is None else values[()])


def _print_total(variables: dict[str, Json], excluded: re.Pattern[str] | None) -> None:
    sizes = {name: prod(item["shape"]) for name, item in variables.items()}
    if excluded:
        left_out = [sizes.pop(name) for name in variables if excluded.search(name)]
        print(
            f"# Excluding {len(left_out)} tensors ({sum(left_out)} params) "
            f"that match {excluded.pattern} when counting."
        )
    print(f"# Total number of params: {sum(sizes.values())}")


def _inspect(
    file_name: str | os.PathLike[str], name: str | None, values: bool, names: bool, pattern: str
) -> bool:
    """Print a checkpoint's tensors. Return False if the one asked for is not there."""
    try:
        excluded = re.compile(pattern) if pattern else None
    except re.error as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
    with StoredFile(file_name) as file:
        stored = file.items(hidden=True)
        if file.format not in ("tensorflow", "saved-model"):
            raise FormatError(
                f"{file_name} is not a TensorFlow checkpoint: its format is {file.format}. "
                "`graftd FILE tree` shows it"
            )
        variables = dict(sorted(stored.items()))
        if values or names:
            for key, item in variables.items():
                _print_tensor(file, key, item, values)
        elif not name:
            print("".join(_listing_line(*variable) + "\n" for variable in variables.items()))
        elif name in variables:
            _print_tensor(file, name, variables[name], with_values=True)
        else:
            print(f"Tensor {name} not found in checkpoint")
            return False
    _print_total(variables, excluded)
    return True


def print_tensors_in_checkpoint_file(
    file_name: str | os.PathLike[str],
    tensor_name: str | None,
    all_tensors: bool,
    all_tensor_names: bool = False,
    count_exclude_pattern: str = "",
) -> None:
    """Print as TensorFlow's function of this name does. A bad file raises a `graftd.Error`."""
    _inspect(file_name, tensor_name, all_tensors, all_tensor_names, count_exclude_pattern)


def _set_print_option(setting: str) -> None:
    import numpy as np

    key, equals, text = setting.partition("=")
    current = {k: v for k, v in np.get_printoptions().items() if v is not None}
    if not equals or key not in current:
        raise UsageError(f"--printoptions takes KEY=VALUE, and the keys are {', '.join(current)}")
    kind = type(current[key])
    try:
        np.set_printoptions(**{key: truth(text) if kind is bool else kind(text)})  # type: ignore[arg-type,call-arg]
    except (ValueError, TypeError):
        raise UsageError(f"the print option {key} cannot be {text!r}") from None


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "graftd compat tf", description="List or print the tensors of a TensorFlow checkpoint."
    )
    option = parser.add_argument
    option("--file_name", required=True, help="its prefix, any one of its files, or its folder")
    option("--tensor_name", default="", help="print this tensor")
    option("--count_exclude_pattern", default="", help="leave matching names out of the total")
    for flag, text in (("--all_tensors", "print every tensor"), ("--all_tensor_names", "list all")):
        option(flag, nargs="?", const=True, default=False, type=truth, help=text)
    option("--printoptions", nargs="*", action="extend", metavar="KEY=VALUE", help="NumPy's")
    given = parser.parse_args(words)
    for setting in given.printoptions or ():
        _set_print_option(setting)
    selection = given.tensor_name, given.all_tensors, given.all_tensor_names
    return 0 if _inspect(given.file_name, *selection, given.count_exclude_pattern) else 2
