"""All that decides what a built model computes, apart from its weights' values.

Layers can differ with the same keys and shapes, and some differ only once they run. So the traits
include what the model's own source works out from a layer's number, evaluated for each layer.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from graftd_daemon.models.hf.helper.description import is_plain

Traits = dict[str, dict[str, Any]]  # by module, then by name

CLASS = "class"
_OWN_NUMBER = re.compile(r"(layer|block)_?(idx|id|index|number|num)|idx")
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers")
_ONLY_IN_TRAINING = re.compile(r"drop|^training$|gradient_checkpointing|^init")
_ARITHMETIC = (ast.Mod, ast.Div, ast.FloorDiv, ast.Mult, ast.Pow)
_PURE = {"len": len, "range": range, "int": int, "float": float, "min": min, "max": max}


class Weight(NamedTuple):
    shape: tuple[int, ...]
    is_stored: bool


class _Formula(NamedTuple):
    """An expression in a method that depends on a layer's number, or on how many there are."""

    text: str
    counter: str | None  # the variable of the loop over layers that it lies in
    loop: str  # what that loop goes through
    guards: tuple[str, ...]  # the conditions under which it is reached
    is_lookup: bool


def _mentions(node: ast.AST, counter: str | None) -> bool:
    return any(
        each.id == counter
        if isinstance(each, ast.Name)
        else isinstance(each, ast.Attribute)
        and bool(_OWN_NUMBER.fullmatch(each.attr) or _DEPTH.fullmatch(each.attr))
        for each in ast.walk(node)
    )


def _is_about_a_number(node: ast.AST, counter: str | None) -> bool:
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    elif isinstance(node, ast.BinOp) and isinstance(node.op, _ARITHMETIC):
        operands = [node.left, node.right]
    else:
        return isinstance(node, ast.Subscript) and _mentions(node.slice, counter)
    is_plumbing = re.search(r"cache|past|None|\[", ast.unparse(node))
    return not is_plumbing and any(_mentions(operand, counter) for operand in operands)


def _search(node: ast.AST, within: _Formula) -> Iterator[_Formula]:
    if _is_about_a_number(node, within.counter):
        yield within._replace(text=ast.unparse(node), is_lookup=isinstance(node, ast.Subscript))
        return
    inner = within
    if isinstance(node, ast.For) and re.match(r"enumerate|range", loop := ast.unparse(node.iter)):
        first = node.target.elts[0] if isinstance(node.target, ast.Tuple) else node.target
        inner = within if within.counter else within._replace(counter=ast.unparse(first), loop=loop)
    elif isinstance(node, ast.If):
        if isinstance(node.body[0], ast.Raise):
            return
        inner = within._replace(guards=(*within.guards, ast.unparse(node.test)))
    body = getattr(node, "body", ())
    for child in ast.iter_child_nodes(node):
        yield from _search(child, inner if isinstance(body, list) and child in body else within)


@cache
def _formulas(kind: type) -> list[_Formula]:
    found: list[_Formula] = []
    if not kind.__module__.startswith("transformers.models."):
        return found
    for name, method in vars(kind).items():
        if inspect.isfunction(method) and not re.search(r"init|generat|cache", name):
            source = ast.parse(textwrap.dedent(inspect.getsource(method)))
            found += _search(source, _Formula("", None, "", (), False))
    return found + [formula for base in kind.__bases__ for formula in _formulas(base)]


@cache
def _compiled(text: str) -> Any:
    """Compile an expression from transformers' source, unless it calls anything with effects."""
    calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
    is_pure = all(ast.unparse(call.func) in _PURE for call in calls)
    return compile(text, "<formula>", "eval") if is_pure else None


def _evaluated(text: str, names: dict[str, Any], unknown: object) -> Any:
    try:
        value = eval(_compiled(text), {"__builtins__": _PURE}, names)
    except IndexError:
        return "out of range"
    except Exception:  # it needs a value that exists only in a run
        return unknown
    return value if is_plain(value) else unknown


def _outcomes(path: str, module: torch.nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Evaluate a module's formulas. One that cannot be evaluated stands for the number in it."""
    kind: type = type(module)
    for formula in _formulas(kind):
        if not all(_evaluated(guard, {"self": module}, True) for guard in formula.guards):
            continue
        cases: list[tuple[str, int | None]] = [(path, None)]
        if formula.counter and re.search(rf"\b{re.escape(formula.counter)}\b", formula.text):
            cases = [
                (f"{path}.{name}.{number}".lstrip("."), number)
                for name, stack in module.named_children()
                if isinstance(stack, torch.nn.ModuleList)
                if re.search(rf"self\.{name}\b|^range.*layers", formula.loop)
                for number in range(len(stack))
            ]
        for home, number in cases:
            names = {"self": module, formula.counter or "_": number}
            numbers = [number] if number is not None else []
            for text in re.findall(r"self[\w.]+", formula.text):
                last = text.rpartition(".")[2]
                if _OWN_NUMBER.fullmatch(last) or _DEPTH.fullmatch(last):
                    numbers.append(_evaluated(text, names, None))
            unknown = None if formula.is_lookup else f"worked out from {numbers}"
            yield home, f"`{formula.text}`", _evaluated(formula.text, names, unknown)


def of(model: Any) -> Traits:
    traits: Traits = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if re.search(r"drop_?path|dropout|stochastic_depth", path):
            continue
        own = traits.setdefault(path, {})
        own[CLASS] = type(module).__name__
        for name, value in vars(module).items():
            is_noise = _ONLY_IN_TRAINING.search(name) or _OWN_NUMBER.fullmatch(name)
            if not name.startswith("_") and not is_noise and is_plain(value):
                own[name] = list(value) if isinstance(value, tuple) else value
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                is_tied = f"{path}.{name}".lstrip(".") in model.all_tied_weights_keys
                own[name] = Weight(tuple(tensor.shape), not is_tied)
        for home, name, value in _outcomes(path, module):
            traits.setdefault(home, {})[name] = value
    return traits
