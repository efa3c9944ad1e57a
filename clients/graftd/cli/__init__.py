"""The `graftd` command. A one-shot call must stay fast, so everything is imported at first need."""

from __future__ import annotations

import io
import os
import sys

import graftd_protocol
from graftd.language import grammar
from graftd.language.interpreter import Interpreter
from graftd.render.console import Console
from graftd.transport.attachment import Attachment, disk_path
from graftd_protocol.errors import Error, UsageError, from_os_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

USAGE = """\
usage: graftd FILE                                   the shell; with piped input, a script
       graftd [--json] [--private] [--whole] FILE COMMAND ARG...
       graftd [--json] [--private] [--whole] FILE -c 'COMMAND; COMMAND'
       graftd [--json] RUN table|timeline|each ...   a folder of checkpoints, a glob, or files
       graftd demo                                   a tour of a small checkpoint, in the shell
       graftd daemon start|stop [-f]|status|run|stdio
       graftd daemon cluster start|attach|stop       run large scans and saves on Dask workers
       graftd daemon worker --scheduler-file F       work for such a cluster
       graftd compat tf|distiller|h5 ...             stand-ins for three inspectors
       graftd completion bash|zsh                    print a completion script
       graftd help [COMMAND]

  --json      print each result as one line of JSON
  --private   work on a throwaway session of the file as it is on disk
  --whole     if FILE is one shard or one rank's file, open all that it is a part of

Exit status: 0 fine, 1 a finding, 2 an error."""

_SWITCHES = ("--json", "--private", "--whole")


def _piped_bytes() -> io.BufferedReader:
    assert isinstance(sys.stdin.buffer, io.BufferedReader)
    return sys.stdin.buffer


def _piped_lines() -> Iterator[str]:
    """Read lines from standard input: UTF-8 or UTF-16, with any line ending or byte order mark."""
    source = _piped_bytes()
    is_wide = source.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
    yield from io.TextIOWrapper(source, "utf-16" if is_wide else "utf-8-sig", "surrogateescape")


def _work_on(
    file: str, words: list[str], switches: set[str], tour: Sequence[tuple[str, str]] = ()
) -> int:
    is_shell = not words and sys.stdin.isatty()
    program = "shell" if is_shell else "command line"
    private, whole = "--private" in switches, "--whole" in switches
    is_live = is_shell or words[:1] == ["browse"]  # it hears of others' edits as they come
    attachment = Attachment(file, program, private, shared=is_live, whole=whole)
    interpreter = Interpreter(attachment, "--json" in switches)
    if words and words[0] != "-c" and words[0] not in interpreter.table.commands:
        from graftd.cli import several_files

        more = several_files.more_files(words, interpreter.table)
        attachment.more_files, words = list(map(disk_path, more)), words[len(more) :]
        if more and words[:1] == ["--json"]:
            interpreter.as_json, words = True, words[1:]
    try:
        if attachment.more_files and not words:
            attachment.open()
        if is_shell:
            from graftd.shell.loop import Shell

            Shell(interpreter, tour).run()
            return 0
        if not words:
            interpreter.run_script(_piped_lines())
            if attachment.connection is None:  # an empty script still says if the file is bad
                attachment.open()
        elif words[0] == "-c":
            if len(words) != 2:
                raise UsageError("-c takes one argument: graftd FILE -c 'COMMAND; COMMAND'")
            interpreter.run_script(io.StringIO(words[1], newline=None))
        else:
            interpreter.execute(grammar.from_arguments(words, interpreter.table.commands))
    except Error as error:
        from graftd.cli import several_files

        interpreter.console.error(str(several_files.explained(error, attachment, words)))
        return 2
    finally:
        interpreter.mention_unsaved()
    return int(interpreter.found_something)


def _run(words: list[str]) -> int:
    switches: set[str] = set()
    for position in (0, 1):  # before FILE, or just after it
        while words[position : position + 1] and words[position] in _SWITCHES:
            switches.add(words.pop(position))
    if not words or words[0] in ("-h", "--help", "help"):
        from graftd_protocol.table import Table

        table = Table.load()
        Console().write(table.help(words[1]) if words[1:] else f"{USAGE}\n\n{table.help()}")
        return 0 if words else 2
    first, *rest = words
    if first in ("-V", "--version"):
        print(f"graftd {graftd_protocol.__version__}")
        return 0
    if first == "daemon":
        from graftd.cli import daemon

        return daemon.run(rest, "--json" in switches)
    if first == "compat":
        from graftd import compat

        return compat.run(rest)
    if first == "completion":
        from graftd.cli import completion

        return completion.run(rest)
    if first == "demo":
        from graftd.cli import demo

        file = demo.write()
        if rest or switches or sys.stdin.isatty() or _piped_bytes().peek(1):
            return _work_on(file, rest, switches, demo.TOUR)
        demo.play(Interpreter(Attachment(file, "demo", private=True)))
        return 0
    if first.startswith("-"):
        raise UsageError(f"unknown option {first}; the checkpoint comes first. See `graftd --help`")
    return _work_on(first, rest, switches)


def main() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (Error, OSError) as error:
        Console().error(str(from_os_error(error) if isinstance(error, OSError) else error))
    except KeyboardInterrupt:
        Console().error("interrupted")
    return 2
