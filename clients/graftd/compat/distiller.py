"""Distiller's `inspect_ckpt.py`. It needs neither Distiller nor a GPU."""

import argparse
from typing import Any

from tabulate import tabulate

from graftd.api import values
from graftd.compat.stored import StoredFile, shown
from graftd_protocol import wire
from graftd_protocol.errors import FormatError

Json = dict[str, Any]
Items = dict[Any, Json]

_SHOWN_TYPES = ("int", "float", "float64", "bool", "str", "type")
_RECIPE_FIELDS = ("modules", "parameters")


def _below(file: StoredFile, items: Items, key: str) -> Items | None:
    return file.items(items[key]["path"]) if items.get(key, {}).get("directory") else None


def _value(item: Json) -> object:
    value = wire.decode(item.get("value")) if item["type"] in _SHOWN_TYPES else None
    return shown(value) if isinstance(value, str) else value


def _print_contents(items: Items) -> None:
    rows = [(shown(key), shown(item["type"]), _value(item)) for key, item in items.items()]
    print(tabulate(sorted(rows, key=lambda row: row[0]), ("Key", "Type", "Value"), "psql"))


def _print_model(file: StoredFile, weights: Items, with_values: bool) -> None:
    print("\nModel keys (state_dict):", ", ".join(map(shown, weights)), sep="\n")
    if with_values:
        import torch

        torch.set_printoptions(profile="full", linewidth=190)  # type: ignore[no-untyped-call]
        for key, item in weights.items():
            print(shown(key), "-" * 42)
            print(values.fetch(file.attachment, item["path"]))


def _print_sparsities(file: StoredFile, masks: Items) -> None:
    rows = []
    for key, item in masks.items():
        if "dtype" in item:
            total = file.attachment.ask("stats", {"path": item["path"]})["total"]
            rows.append((shown(key), total["zeros"] / max(total["count"], 1)))
    print(tabulate(rows, ("Module", "Mask Sparsity"), "fancy_grid"))


def _print_schedule(file: StoredFile, schedule: Items) -> None:
    print("\nSchedule keys (compression_sched):", "\n\t".join(map(shown, schedule)), "", sep="\n")
    rows = [(shown(key), shown(item["type"])) for key, item in schedule.items()]
    print(tabulate(rows, ("Key", "Type"), "fancy_grid"))
    if (masks := _below(file, schedule, "masks_dict")) is not None:
        print('compression_sched["masks_dict"] keys:', ", ".join(map(shown, masks)), sep="\n")
        _print_sparsities(file, masks)


def _recipe(file: StoredFile, item: Json) -> str:
    """Format a thinning recipe, restoring the field names that its pickle lacks."""
    recipe = values.fetch(file.attachment, item["path"])
    if item["type"] != "ThinningRecipe" or not isinstance(recipe, tuple) or len(recipe) != 2:
        return repr(recipe)
    fields = (f"{name}={field!r}" for name, field in zip(_RECIPE_FIELDS, recipe, strict=True))
    return f"ThinningRecipe({', '.join(fields)})"


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "graftd compat distiller", description="Summarise a Distiller checkpoint."
    )
    parser.add_argument("file", metavar="FILE")
    for name, text in {
        "model": "list the keys of state_dict",
        "dump": "with -m, print every tensor whole",
        "schedule": "list the compression schedule and its masks",
        "thinning": "print the thinning recipes",
    }.items():
        parser.add_argument(f"-{name[0]}", f"--{name}", action="store_true", help=text)
    given = parser.parse_args(words)
    with StoredFile(given.file) as file:
        top = file.items()
        if file.attachment.ask("ls", {"itself": True})["entries"][0]["kind"] != "directory":
            raise FormatError(
                f"{given.file} holds one value, not a dict; `graftd FILE cat` shows it"
            )
        print("Inspecting checkpoint file: ", given.file)
        _print_contents(top)
        if extras := _below(file, top, "extras"):
            print("\nContents of Checkpoint['extras']:")
            _print_contents(extras)
            if masks := _below(file, extras, "creation_masks"):
                _print_sparsities(file, masks)
        if given.model and (weights := _below(file, top, "state_dict")) is not None:
            _print_model(file, weights, given.dump)
        if given.schedule and (schedule := _below(file, top, "compression_sched")) is not None:
            _print_schedule(file, schedule)
        if given.thinning:
            for item in (_below(file, top, "thinning_recipes") or {}).values():
                print(_recipe(file, item))
    return 0
