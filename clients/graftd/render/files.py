"""What was written, and where."""

from __future__ import annotations

from graftd_protocol.paths import printable
from graftd_protocol.units import format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.connection import Json
    from graftd.render.console import Console


def show_save(console: Console, params: Json, result: Json) -> None:
    written = f"{result['format']}, {format_size(result['bytes'])} written"
    console.write(f"saved {console.disk_path(result['file'])} ({written})")


show_export = show_save


def show_where(console: Console, params: Json, result: Json) -> None:
    console.write(printable(result["file"]))
