"""Stand-ins for three inspectors: their flags and their output, read through the daemon."""

from graftd_protocol.errors import UsageError

TOOLS = ("tf", "distiller", "h5")


def run(words: list[str]) -> int:
    match words[:1]:
        case ["tf"]:
            from graftd.compat.tf import main
        case ["distiller"]:
            from graftd.compat.distiller import main
        case ["h5"]:
            from graftd.compat.h5 import main
        case _:
            tools = "|".join(TOOLS)
            raise UsageError(f"usage: graftd compat {tools} ...; add --help after one of them")
    return main(words[1:])
