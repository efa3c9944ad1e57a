"""Where a checkpoint keeps its learning rates: in an optimizer's groups, and in schedulers.

Every schedule of torch and transformers is proportional to the rates that it stores, so scaling
all of them by one factor scales the whole schedule.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from graftd_daemon.core import tree
from graftd_daemon.core.tree.node import Located, Node, is_kind
from graftd_daemon.models import anatomy
from graftd_protocol import paths
from graftd_protocol.paths import Path
from graftd_protocol.units import listed

_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "scheduled_lr")
_TORCH_RATES = (
    *("base_lrs", "_last_lr", "max_lrs", "min_lrs", "default_min_lr", "eta_min", "_init_lrs"),
    "eps",  # the smallest change that a plateau scheduler makes
)
_TIMM_RATES = ("base_values", "lr_min", "warmup_lr_init", "warmup_steps")
# The rest of what torch's and transformers' schedulers store. None of it is a rate.
_SETTINGS = re.compile(
    r"last_epoch|_step_count|_get_lr_called_within_step|_is_initial|verbose|optimizer|lr_lambdas"
    r"|gamma|step_size|_?milestones|(start_|end_)?factor|total_(iters|size|steps)|_schedulers|power"
    r"|T_(max|0|cur|i|mult)|best|(cooldown|warmup)(_counter)?|mode(_worse)?|num_(bad|good)_epochs"
    r"|patience|threshold(_mode)?|_?scale_(fn\w*|mode)|(base|max)_momentums|cycle_momentum"
    r"|step_ratio|use_beta1|_?anneal_(func|func_type|strategy|epochs)|_schedule_phases|smooth"
    r"|window_size|reset_start(_original)?|_streaming_avg"
)
# A scheduler with one of these multiplies the rate that it finds, and does not work it out anew.
_MULTIPLIERS = ("step_size", "milestones", "gamma", "factor", "end_factor", "power")
_SCHEDULER_NAME = re.compile(r"(?i)(?!.*(noise|progress))(\w+_)?sched(uler)?s?(_\w*)?")
_DEEPEST = 6
_MOST_ENTRIES = 256


class Schedule(NamedTuple):
    path: Path
    rates: list[Located]
    doubt: str | None  # why scaling its rates may not be enough
    keeps_a_new_rate: bool  # it goes on from whatever rate the optimizer has


class Rates(NamedTuple):
    groups: list[Located]  # of every optimizer, in stored order
    schedules: list[Schedule]

    @property
    def places(self) -> list[Located]:
        found = [place for group in self.groups for place in _values(*group, _GROUP_RATES)]
        return found + [place for schedule in self.schedules for place in schedule.rates]


def _values(at: Path, node: Node, names: tuple[str, ...]) -> list[Located]:
    """The leaves at or below those of these entries that the node has."""
    entries = (((*at, name), node.children[name]) for name in names if name in node.children)
    return [
        found for path, entry in entries for found in tree.walk(entry, path) if found[1].is_leaf
    ]


def _directories(root: Node) -> Iterator[Located]:
    """The directories near the top, without settings and without an optimizer's own tables."""
    found: list[Located] = [((), root), *anatomy.training_parts(root)]
    for path, node in found:
        yield path, node
        if len(path) < _DEEPEST and (not path or len(node.children) <= _MOST_ENTRIES):
            own = ("state", "param_groups") if "param_groups" in node.children else ()
            found += [
                ((*path, name), child)
                for name, child in node.children.items()
                if child.children and child.is_directory and not child.slot.hidden
                if name not in own and name not in anatomy.HYPERPARAMETERS
            ]


def _schedule(at: Path, node: Node) -> Schedule | None:
    names, label = node.children.keys(), paths.spell(at)
    if "base_values" in names and "param_group_field" in names:
        return Schedule(at, _values(at, node, _TIMM_RATES), None, False)
    if not names.isdisjoint(("base_lrs", "min_lrs", "_schedulers")):
        own = [name for name in names if name not in _TORCH_RATES and not _SETTINGS.fullmatch(name)]
        doubt = f"{label} has settings of its own, which are left as they are: {listed(own)}"
        multiplies = not names.isdisjoint(_MULTIPLIERS) and "total_size" not in names
        is_chain = "_schedulers" in names and "_milestones" not in names
        keeps = not own and (multiplies or is_chain)
        return Schedule(at, _values(at, node, _TORCH_RATES), doubt if own else None, keeps)
    name = next((name for name in reversed(at) if not name.isdecimal()), "").strip("_")
    has_values = any(child.is_leaf for child in node.children.values())
    if _SCHEDULER_NAME.fullmatch(name) and has_values and not is_kind(node, "list", "tuple"):
        return Schedule(at, [], f"{label} is a scheduler that graftd does not know", False)
    return None


def rates_in(root: Node) -> Rates:
    found = Rates([], [])
    for at, node in _directories(root):
        if table := node.children.get("param_groups"):
            groups = ((name, table.children[name]) for name in tree.listing(table))
            found.groups.extend(
                ((*at, "param_groups", name), group)
                for name, group in groups
                if "lr" in group.children
            )
        elif schedule := _schedule(at, node):
            found.schedules.append(schedule)
    return found


def doubts(rates: Rates) -> list[str]:
    """The reasons for which scaled rates may not last."""
    found = [schedule.doubt for schedule in rates.schedules if schedule.doubt]
    if not rates.schedules and any("initial_lr" in group.children for _, group in rates.groups):
        found.append("the optimizer had a scheduler, whose state is not in this checkpoint")
    if any("step_sizes" in group.children for _, group in rates.groups):
        found.append("Rprop keeps a step size for each weight, and uses the rate only at first")
    return found


def overriders(root: Node, touched: list[Path]) -> list[str]:
    """What may put a rate back, after an edit that set a group's rate and nothing else."""
    if not touched or any(path[-1:] != ("lr",) or "param_groups" not in path for path in touched):
        return []
    rates = rates_in(root)
    if not rates.schedules and any("initial_lr" in group.children for _, group in rates.groups):
        return ["the optimizer's scheduler"]
    return [paths.spell(each.path) for each in rates.schedules if not each.keeps_a_new_rate]
