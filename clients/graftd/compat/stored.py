"""A file as it is on disk, whatever edits its shared session holds."""

from __future__ import annotations

import os
import sys

from graftd.transport.attachment import Attachment
from graftd_protocol import paths, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from graftd.transport.connection import Json


def shown(text: object) -> str:
    """Make a name from a file safe for a terminal. A pipe gets it unchanged."""
    return paths.printable(str(text)) if sys.stdout.isatty() else str(text)


def truth(word: str) -> bool:
    if word.lower() not in ("true", "t", "1", "yes", "false", "f", "0", "no"):
        raise ValueError(word)
    return word[0].lower() in "t1y"


class StoredFile:
    def __init__(self, file: str | os.PathLike[str]) -> None:
        self.attachment = Attachment(os.fspath(file), "compat", private=True)
        self.format = ""

    def __enter__(self) -> StoredFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.attachment.disconnect()

    def items(self, path: str = "/", hidden: bool = False) -> dict[Any, Json]:
        listing = self.attachment.ask("storedItems", {"path": path})
        self.format = listing["format"]
        wanted = (item for item in listing["items"] if hidden or not item.get("hidden"))
        return {wire.decode(item["key"]): item for item in wanted}

    def array(self, item: Json) -> Any:
        """A tensor's values, or None if NumPy has no form for them."""
        import binascii

        import numpy as np

        raw, piece = bytearray(), {"next": 0}
        while piece["next"] is not None:
            params = {"path": item["path"], "offset": piece["next"]}
            piece = last = self.attachment.ask("storedPiece", params)
            raw += binascii.a2b_base64(last["data"] or "")
        if last["items"] is not None:
            elements = list(map(_as_h5py_gives, wire.decode(last["items"])))
            return np.fromiter(elements, object, len(elements)).reshape(item["shape"])
        if last["data"] is None:
            return None
        return np.frombuffer(raw, _dtype(item["dtype"], last["layout"])).reshape(item["shape"])


def _as_h5py_gives(element: Any) -> Any:
    import numpy as np

    if isinstance(element, dict):
        return "<HDF5 object reference>"
    is_row = isinstance(element, list) and all(isinstance(x, int | float) for x in element)
    return np.array(element) if is_row else element


def _dtype(name: str, layout: str | None) -> Any:
    import numpy as np

    if layout is not None:
        import ast

        return np.lib.format.descr_to_dtype(ast.literal_eval(layout))
    name = name.removeprefix("q")
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (teaches NumPy the names of the narrow types)
    return np.dtype(name)
