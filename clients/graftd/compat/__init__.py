"""Stand-ins for three inspectors: their flags and their output, read through the daemon."""

import importlib

from graftd_protocol.errors import UsageError

TOOLS = ("tf", "distiller", "h5")


def run(words: list[str]) -> int:
    if not words or words[0] not in TOOLS:
        raise UsageError(
            f"usage: graftd compat {'|'.join(TOOLS)} ...; add --help after one of them"
        )
    status: int = importlib.import_module(f"{__name__}.{words[0]}").main(words[1:])
    return status
