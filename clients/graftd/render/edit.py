"""Most edits print nothing."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.connection import Json
    from graftd.render.console import Console


def show_device(console: Console, params: Json, result: Json) -> None:
    sign = "->" if "device" in params else ":"
    console.lines(f"{tensor['path']} {sign} {tensor['device']}" for tensor in result["tensors"])
