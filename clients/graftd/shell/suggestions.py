"""Which kind of word fits at the cursor. Finding the candidates is the job of `candidates`."""

from typing import NamedTuple

from graftd.language import arguments, grammar
from graftd_protocol.table import Command, Parameter, Table


class Suggestion(NamedTuple):
    kind: str  # command, flag, choice, none, or a parameter's kind of word
    word: str  # what has been typed of it, without quotes
    typed: int  # how many characters that took
    command: Command | None = None
    parameter: Parameter | None = None


def _parameter_at(command: Command, before: list[str]) -> Parameter | None:
    takes_value = {flag: p for p in command.parameters for flag in p.flags if p.metavar}
    if before and before[-1] in takes_value:
        return takes_value[before[-1]]
    given = sum(
        not arguments.is_flag(word) and previous not in takes_value
        for previous, word in zip(["", *before], before, strict=False)
    )
    positionals = [parameter for parameter in command.parameters if parameter.is_positional]
    return next((p for index, p in enumerate(positionals) if index == given or p.is_list), None)


def suggest(line: str, table: Table) -> Suggestion:
    words, end, quote = grammar.scan(line)
    while line[end : end + 1] == ";":
        words, end, quote = grammar.scan(line, end + 1)
    if end < len(line):
        return Suggestion("none", "", 0)
    if not words or (
        line[-1].isspace() and not quote and not words[-1][1].endswith("\\" + line[-1])
    ):
        words.append((len(line), ""))
    *before, (start, word) = words
    typed = len(line) - start
    if line.lstrip().startswith("!") or grammar.operator_at(line, before) is not None:
        return Suggestion("file" if before and word else "none", word, typed)
    if not before or [text for _, text in before] == ["help"]:
        return Suggestion("command", word, typed)
    command = table.commands.get(before[0][1])
    if command is None:
        return Suggestion("none", word, typed)
    if word.startswith("-"):
        return Suggestion("flag", word, typed, command)
    parameter = _parameter_at(command, [text for _, text in before[1:]])
    kind = "none" if parameter is None else "choice" if parameter.choices else parameter.word
    return Suggestion(kind, word, typed, command, parameter)
