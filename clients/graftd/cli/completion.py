"""Completion for bash and zsh. Their scripts only pass the line here, and offer what comes back."""

import os
import shlex

from graftd import compat
from graftd.cli.several_files import more_files
from graftd.language import grammar
from graftd.shell import candidates
from graftd.shell.suggestions import suggest
from graftd.transport.attachment import Attachment
from graftd_protocol import paths
from graftd_protocol.errors import Error, UsageError
from graftd_protocol.table import Table

_SCRIPTS = {
    "bash": """\
_graftd() {
  local word
  COMPREPLY=()
  while IFS= read -r word; do
    COMPREPLY+=("$word")
  done < <("$1" completion --quoted "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
  [[ ${COMPREPLY[0]} == *[/.] ]] && compopt -o nospace
  return 0
}
complete -F _graftd graftd""",
    "zsh": """\
#compdef graftd
_graftd() {
  local -a found
  found=(${(f)"$("$words[1]" completion --plain "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
  compadd -S '' -- ${(M)found:#*[/.]}
  compadd -- ${found:#*[/.]}
}
compdef _graftd graftd""",
}

_SUBCOMMANDS = {
    "daemon": ("start", "stop", "status", "run", "stdio", "cluster", "worker"),
    "compat": compat.TOOLS,
    "completion": tuple(_SCRIPTS),
}
_SWITCHES = ("--json", "--private", "--whole", "--help", "--version")


def _on_disk(word: str) -> list[str]:
    return [paths.unescape(text) for text, _, _ in candidates.on_disk(word)]


def _after_file(file: str, line: str, table: Table) -> list[str]:
    suggestion, attachment = suggest(line, table), Attachment(paths.unescape(file), "completion")
    if suggestion.kind == "path" or suggestion.word.startswith("::"):
        try:
            if suggestion.command and suggestion.command.takes_run:
                run = attachment.call("graftd/checkpoints", {"run": attachment.files})
                whole = [each["file"] for each in run["checkpoints"] if not each["problem"]]
                attachment = Attachment(whole[-1] if whole else file, "completion", private=True)
            attachment.open()
        except Error:
            return []
    found = [text for text, _, _ in candidates.Candidates(attachment, table).of(suggestion)]
    # A node's path keeps its backslashes, since graftd reads patterns in it.
    if other := paths.split_file(suggestion.word)[0]:
        return [paths.unescape(other) + text.removeprefix(other) for text in found]
    return found if suggestion.kind == "path" else list(map(paths.unescape, found))


def complete(line: str) -> list[str]:
    """What the last word of a system shell's line could become."""
    words = grammar.scan(line + "\0")[0][1:]
    if not words:
        return []
    table, word = Table.load(), words[-1][1].removesuffix("\0")
    before = [(start, text) for start, text in words[:-1] if text not in _SWITCHES]
    if not before:
        own = _SWITCHES if word.startswith("-") else (*_SUBCOMMANDS, "demo", "help")
        return [name for name in own if name.startswith(word)] + _on_disk(word)
    first = before[0][1]
    if [text for _, text in before] == ["daemon", "cluster"]:
        return [name for name in ("start", "attach", "stop") if name.startswith(word)]
    if first == "help" or first in _SUBCOMMANDS:
        names = _SUBCOMMANDS.get(first, table.commands)
        return _on_disk(word) if before[1:] else [name for name in names if name.startswith(word)]
    rest = before[1 + len(more_files([text for _, text in before[1:]], table)) :]
    return _after_file(first, line[(rest or words[-1:])[0][0] :], table)


def run(words: list[str]) -> int:
    match words:
        case [shell] if shell in _SCRIPTS:
            print(_SCRIPTS[shell])
        case ["--plain", line]:
            print(*complete(line), sep="\n")
        case ["--quoted", line, part]:
            # bash replaces only `part`, which starts after the last : or = of the word.
            found, _, quote = grammar.scan(line + "\0")
            word = found[-1][1].removesuffix("\0") if found else ""
            kept = len(paths.unescape(word.removesuffix(part)))
            for text in complete(line):
                print(text[kept:] if quote else _escaped(text[kept:]))
        case _:
            raise UsageError("usage: graftd completion bash|zsh")
    return 0


def _escaped(text: str) -> str:
    home, rest = ("~", text[1:]) if text.startswith("~" + os.sep) else ("", text)
    return home + "".join("\\" + c if c.isascii() and shlex.quote(c) != c else c for c in rest)
