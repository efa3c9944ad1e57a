"""Clients, residency and help."""

from __future__ import annotations

from graftd_protocol.units import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graftd.render import Renderer
    from graftd.render.console import Console
    from graftd.transport.connection import Json


def show_help(console: Console, params: Json, result: Json) -> None:
    console.write(result["text"])


def show_who(console: Console, params: Json, result: Json) -> None:
    console.table(
        [
            [
                (client["author"], "cyan"),
                client["program"],
                (f"pid {client['pid']}" if client["pid"] else "", "dim"),
                "you" if client["you"] else "editing" if client["editing"] else "",
            ]
            for client in result["clients"]
        ]
    )


def show_reload(console: Console, params: Json, result: Json) -> None:
    replayed = f", with {counted(result['unsaved'], 'edit')} replayed" if result["unsaved"] else ""
    console.write("reloaded" + replayed)


def show_recover(console: Console, params: Json, result: Json) -> None:
    console.lines(result["effects"])


def show_load(console: Console, params: Json, result: Json) -> None:
    held = [f"{format_size(each['bytes'])} on {each['device']}" for each in result["resident"]]
    console.write(f"resident: {', '.join(held) or 'nothing'}")


RENDERERS: dict[str, Renderer] = {
    "help": show_help,
    "who": show_who,
    "reload": show_reload,
    "recover": show_recover,
    "load": show_load,
    "unload": show_load,
}
