"""TIES: keep each model's largest differences from the base, and average those that agree."""

from graftd_daemon.compute.expression import agreed
from graftd_daemon.compute.merges import task
from graftd_daemon.compute.merges.inputs import Inputs, Plan
from graftd_daemon.compute.scans.threshold import threshold_of
from graftd_daemon.core.tensor.context import ReadContext


def plan(inputs: Inputs, context: ReadContext) -> Plan:
    dtype, count = task.difference_dtype(inputs), inputs.models[0].count
    terms, kept = task.differences(inputs, dtype), max(int(inputs.density * count), 1)
    if not inputs.density:
        return Plan(task.on_base(inputs, [], []))
    if kept < count:
        for number, term in enumerate(terms):
            data = task.difference_data(inputs, number, dtype)
            terms[number] = term.trimmed(*threshold_of(data, dtype, kept, context))
    return Plan(task.on_base(inputs, [agreed(terms, inputs.weights, as_mean=True)], [1]))
