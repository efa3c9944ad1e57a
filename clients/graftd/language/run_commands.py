"""The commands for a run that take more than one call: `each`, and `timeline --follow`."""

import json
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from graftd.render import runs
from graftd.render.console import Console, width_of
from graftd_protocol.errors import CancelledError

if TYPE_CHECKING:
    from graftd.language.interpreter import Interpreter

Json = dict[str, Any]

_POLL_SECONDS = 1


def timelines(ask: Callable[[Json], Json]) -> Iterator[Json]:
    """Yield a run's timeline, and again whenever it differs. `ask` adds parameters to the call."""
    extra: Json = {"follow": True}
    shown = None
    while True:
        result = ask(extra)
        if result["version"] != extra.get("unless"):
            extra["unless"] = result["version"]
            if result["picture"]:
                extra["force"] = True  # the picture is now its own
            if result["rows"] and (result["checkpoints"], result["rows"]) != shown:
                shown = result["checkpoints"], result["rows"]
                yield result
        time.sleep(_POLL_SECONDS)


def _show_news(console: Console, before: Json, result: Json) -> None:
    def identity(timeline: Json, column: int) -> object:
        return timeline["checkpoints"][column], [row["norms"][column] for row in timeline["rows"]]

    old = {each["file"]: column for column, each in enumerate(before["checkpoints"])}
    for column, each in enumerate(result["checkpoints"]):
        if each["file"] not in old or identity(before, old[each["file"]]) != identity(
            result, column
        ):
            runs.show_arrival(console, result, column)
    if result["suspect"] and any(result[k] != before[k] for k in ("suspect", "firstNotFinite")):
        runs.show_suspects(console, result)


def follow(interpreter: "Interpreter", ask: Callable[[Json], Json], as_json: bool) -> None:
    """Print the timeline, and then a line for each new checkpoint, until Ctrl-C."""
    console, attachment, before = interpreter.console, interpreter.attachment, None
    said = {"following the run; Ctrl-C stops"}

    def note_once(text: str) -> None:
        if text not in said:
            said.add(text)
            console.note(text)

    console.note(*said)
    attachment.on_notice, usual = note_once, attachment.on_notice
    try:
        for result in timelines(ask):
            console.end_progress()
            interpreter.found_something |= not result["ok"]
            if as_json:
                console.write(json.dumps(result, separators=(",", ":")))
            elif before is None:
                runs.show_timeline(console, {}, result)
            else:
                _show_news(console, before, result)
            before = result
    except (KeyboardInterrupt, CancelledError):
        return
    finally:
        attachment.on_notice = usual


def each(interpreter: "Interpreter", params: Json, as_json: bool) -> Json:
    from graftd.language.each import run

    def report(row: Json, rows: list[Json]) -> None:
        interpreter.console.end_progress()
        if not as_json:
            width = max(width_of(other["name"]) for other in rows)
            runs.show_outcome(interpreter.console, row, width)

    return run(interpreter.attachment, params, report)
