"""`graftd daemon cluster ...` and `graftd daemon worker`."""

import argparse
import contextlib
import json
import os
import sys
from typing import Any, NoReturn

from graftd.render.console import Console
from graftd.transport import launch
from graftd.transport.connection import Connection
from graftd_protocol.errors import UsageError
from graftd_protocol.units import counted


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def _file(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _parser() -> _Parser:
    top = _Parser(prog="graftd daemon")
    kinds = top.add_subparsers(dest="kind", required=True)
    worker = kinds.add_parser("worker", description="Work for a cluster until it stops.")
    worker.add_argument("--scheduler-file", metavar="F", type=_file, required=True)
    worker.add_argument("--threads", metavar="N", type=_count, default=1, help="tasks at once")
    actions = kinds.add_parser("cluster").add_subparsers(dest="action", required=True)
    start = actions.add_parser("start", help="start a scheduler and workers, and use them")
    start.add_argument("--workers", metavar="N", type=int, help="on this machine; one a core")
    start.add_argument("--listen", metavar="ADDRESS", default="127.0.0.1", help="HOST[:PORT]")
    start.add_argument("--scheduler-file", metavar="F", type=_file, help="for workers elsewhere")
    actions.add_parser("attach", help="use a running one").add_argument("at", metavar="ADDRESS|F")
    actions.add_parser("stop", help="let it go, and end it if this daemon started it")
    return top


def show(console: Console, cluster: dict[str, Any]) -> None:
    if cluster["lost"]:
        console.write(f"cluster: {cluster['lost']}; `graftd daemon cluster stop` lets it go")
        return
    console.write(f"cluster at {cluster['address']}: {counted(len(cluster['workers']), 'worker')}")
    for worker in cluster["workers"]:
        done = console.paint(f"{counted(worker['tasks'], 'task')} done", "dim")
        console.write(f"  {worker['host']}  pid {worker['pid']}  {done}")


def run(words: list[str], as_json: bool) -> int:
    given = _parser().parse_args(words)
    if given.kind == "worker":
        command = [*launch.WORKER_COMMAND, given.scheduler_file, str(given.threads)]
        os.execv(command[0], command)
    params: dict[str, object] = {}
    if given.action == "start":
        params = {"workers": given.workers, "listen": given.listen}
        params["schedulerFile"] = given.scheduler_file
    elif given.action == "attach":
        is_address = ":" in given.at and not os.path.exists(given.at)
        params = {"scheduler": given.at if is_address else _file(given.at)}
    answer: dict[str, Any] = {"cluster": None}
    if peer := launch.try_connect() if given.action == "stop" else launch.connect():
        with contextlib.closing(Connection(peer)) as connection:
            answer = connection.call(f"graftd/cluster{given.action.title()}", params)
    for notice in answer.get("notices", ()):
        print(f"note: {notice}", file=sys.stderr)
    console, cluster = Console(), answer["cluster"]
    if as_json:
        print(json.dumps(answer))
    elif given.action == "stop":
        console.write(f"left the cluster at {cluster['address']}" if cluster else "no cluster")
    else:
        show(console, cluster)
        if given.action == "start":
            file = console.disk_path(cluster["schedulerFile"])
            console.write(f"more can join with: graftd daemon worker --scheduler-file {file}")
    return 0
