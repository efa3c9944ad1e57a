"""Promises as lines of text, and the rules by which a later version keeps them.

A line is `SUBJECT VERB: NAME=FORM|FORM NAME ...`, and its verb says what may change.

    has     names may be added
    lists   the same, but the old names keep their order
    starts  the same, but new names come last
    takes   a name may accept more forms, and a new name has a default
    gives   names may be added, and an old one comes in no new form
"""

from pathlib import Path

RELEASES = sorted(folder.parent for folder in Path(__file__).parent.glob("*/protocol.txt"))


def line(subject, verb, names):
    """`names` is a list, or maps each name to its forms."""
    if isinstance(names, dict):
        names = [f"{name}={'|'.join(sorted(forms))}" for name, forms in names.items()]
    return " ".join([f"{subject} {verb}:", *(name.replace(" ", "") for name in names)])


def _parse(lines):
    promises = {}
    for text in lines:
        heading, _, rest = f"{text} ".partition(": ")
        pairs = (word.partition("=") for word in rest.split())
        promises[heading] = {name: set(forms.split("|")) for name, _, forms in pairs}
    return promises


def _covers(wide, form):
    """Whether one of the forms in `wide` includes `form`. `[]string` is a list of strings."""
    inner = form.lstrip("[]{}")
    outer = form.removesuffix(inner)
    wider = {"integer": "number", "'": "string"}.get("'" if inner.startswith("'") else inner, inner)
    is_value = not inner.startswith(("default:", "absent"))
    return form in wide or outer + wider in wide or (is_value and f"{outer}any" in wide)


def _changes(verb, old, new):
    yield from (f"{name} is gone" for name in old if name not in new)
    kept = [name for name in old if name in new]
    if verb == "lists" and [name for name in new if name in old] != kept:
        yield "the order has changed"
    if verb == "starts" and list(new)[: len(kept)] != kept:
        yield "the positions have changed"
    if verb == "takes":
        for name in kept:
            lost = [form for form in sorted(old[name]) if not _covers(new[name], form)]
            yield from (f"{name} no longer takes {form}" for form in lost)
        for name, forms in new.items():
            if name not in old and not any(form.startswith("default:") for form in forms):
                yield f"{name} is new, and has no default"
    if verb == "gives":
        for name in kept:
            added = [form for form in sorted(new[name]) if not _covers(old[name], form)]
            yield from (f"{name} may now be {form}" for form in added)


def broken(released, today):
    """Each way in which the lines of `today` fall short of those that were `released`."""
    found, current = [], _parse(today)
    for heading, old in _parse(released).items():
        if heading in current:
            changes = _changes(heading.split()[-1], old, current[heading])
            found += [f"{heading}: {change}" for change in changes]
        else:
            found.append(f"{heading}: it is gone")
    return found
