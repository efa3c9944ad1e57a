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
    # Only the weights' ratios count, and float16 cannot vote with counts of samples, or with 1e-6.
    weights, largest = list(inputs.weights), max(map(abs, inputs.weights))
    if largest and not 0.01 <= largest <= 100:
        weights = [weight / largest for weight in weights]
    return Plan(task.on_base(inputs, [agreed(terms, weights, as_mean=True)], [1]))
