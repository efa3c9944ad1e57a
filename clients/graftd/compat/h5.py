"""Graphcore's `inspect_h5_checkpoint.py`."""

from __future__ import annotations

import argparse
import os

from graftd.compat.stored import StoredFile, shown, truth
from graftd.transport.attachment import disk_path
from graftd_protocol import paths, wire
from graftd_protocol.errors import NotFoundError, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any


def _names(file: StoredFile, file_name: str | os.PathLike[str]) -> list[str]:
    listing = file.attachment.call("graftd/hdf5Names", {"file": disk_path(file_name)})
    return [str(wire.decode(name)) for name in listing["names"]]


def _selected(
    file_name: str | os.PathLike[str], wanted: Sequence[str], all_tensors: bool, only_names: bool
) -> Iterator[tuple[str, Any]]:
    if not (wanted or all_tensors or only_names):
        raise UsageError("give --tensor-names, --all-tensors or --all-tensor-names")
    with StoredFile(file_name) as file:
        names = _names(file, file_name)
        if only_names:
            yield from ((name, None) for name in names)
            return
        # By path, so that a second link to a dataset is found although `visit` skips it.
        items = {"/".join(paths.parse(item["path"])): item for item in file.items().values()}
        known = {*names, *items}
        if not all_tensors and (unknown := [n for n in wanted if n.strip("/") not in known]):
            raise NotFoundError(
                f"{file_name} has no {', '.join(unknown)}; --all-tensor-names lists what it has"
            )
        for name in names if all_tensors else wanted:
            item = items.get(name.strip("/"), {})
            yield name, file.array(item) if "dtype" in item else None


def inspect_checkpoint(
    file_name: str | os.PathLike[str],
    tensor_names: Sequence[str] | None = None,
    all_tensors: bool = False,
    all_tensor_names: bool = False,
) -> dict[str, Any]:
    """Map each name to its array, or to None for a group or with `all_tensor_names`."""
    wanted = [tensor_names] if isinstance(tensor_names, str) else tensor_names or ()
    return dict(_selected(file_name, wanted, all_tensors, all_tensor_names))


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "graftd compat h5", description="List or print the datasets of an HDF5 file."
    )
    option = parser.add_argument
    option("--file-name", required=True, help="an HDF5 or .keras file")
    option("--tensor-names", nargs="*", default=[], metavar="NAME", help="print these")
    for flag, text in (("--all-tensors", "print every value"), ("--all-tensor-names", "list all")):
        option(flag, nargs="?", const=True, default=False, type=truth, help=text)
    given = parser.parse_args(words)
    only_names = given.all_tensor_names
    found = _selected(given.file_name, given.tensor_names, given.all_tensors, only_names)
    if only_names:
        print("".join(shown(name) + "\n" for name, _ in found), end="")
    else:
        for name, value in found:
            print(shown(name), value, sep="\n")
    return 0
