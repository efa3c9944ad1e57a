"""From a command's words to its parameters, as the command table describes them."""

from graftd.language import grammar
from graftd_protocol import paths
from graftd_protocol.errors import UsageError
from graftd_protocol.table import Command, Parameter


def is_flag(word: str) -> bool:
    is_number = word[1:2].isdigit() or word[1:2] == "." or word[1:].lower() in ("inf", "infinity")
    return (
        word.startswith("-") and word != "-" and not is_number and " " not in word.partition("=")[0]
    )


def _value(parameter: Parameter, word: str) -> object:
    label = parameter.flags[0] if parameter.flags else parameter.metavar
    if "string" not in parameter.types:
        try:
            number = float(word) if "number" in parameter.types else int(word)
        except ValueError:
            kind = "a number" if "number" in parameter.types else "a whole number"
            raise UsageError(f"{label} takes {kind}, not {word!r}") from None
        if parameter.minimum is not None and number < parameter.minimum:
            raise UsageError(f"{label} takes {parameter.minimum:g} or more, not {word}")
        return number
    if parameter.choices and word not in parameter.choices:
        raise UsageError(f"{label} takes one of {', '.join(parameter.choices)}, not {word!r}")
    if parameter.word == "text" and not parameter.is_list:
        return grammar.text(word)
    return word if parameter.word in ("path", "checkpoint", "raw", "code") else paths.unescape(word)


def _take_flags(command: Command, words: list[str], params: dict[str, object]) -> list[str]:
    flags = {flag: parameter for parameter in command.parameters for flag in parameter.flags}
    rest: list[str] = []
    while words:
        word = words.pop(0)
        if word == "--":
            return rest + words
        if not is_flag(word):
            rest.append(word)
            continue
        name, attached, text = word.partition("=")
        if name not in flags and word[1] != "-" and word[:2] in flags:  # -la, or -L2
            name, attached, text = word[:2], "=", word[2:]
            if not flags[name].metavar:
                words.insert(0, "-" + text)
                attached = ""
        parameter = flags.get(name)
        if parameter is None or (attached and not parameter.metavar):
            raise UsageError(f"{command.name} has no flag {word}; usage: {command.usage}")
        if parameter.metavar and not attached:
            if not words:
                raise UsageError(f"{name} needs a value: {name} {parameter.metavar}")
            text = words.pop(0)
        if not parameter.metavar:
            params[parameter.name] = True
        elif parameter.is_list:
            earlier = params.get(parameter.name)
            items = [_value(parameter, item.strip()) for item in paths.split(text, ",")]
            params[parameter.name] = earlier + items if isinstance(earlier, list) else items
        else:
            params[parameter.name] = _value(parameter, text)
    return rest


def parse(command: Command, words: list[str]) -> dict[str, object]:
    params: dict[str, object] = {}
    rest = _take_flags(command, grammar.rejoin_brackets(words), params)
    positionals = [parameter for parameter in command.parameters if parameter.is_positional]
    for index, parameter in enumerate(positionals):
        spare = len(rest) - sum(later.required for later in positionals[index + 1 :])
        count = min(
            max(spare if parameter.is_list else min(spare, 1), parameter.required), len(rest)
        )
        taken, rest = [_value(parameter, word) for word in rest[:count]], rest[count:]
        if taken:
            params[parameter.name] = taken if parameter.is_list else taken[0]
    if rest:
        raise UsageError(f"{command.name} does not expect {rest[0]!r}; usage: {command.usage}")
    for parameter in command.parameters:
        if parameter.required and parameter.word and parameter.name not in params:
            missing = " ".join([*parameter.flags[:1], parameter.metavar])
            raise UsageError(f"{command.name} needs {missing}; usage: {command.usage}")
    return params
