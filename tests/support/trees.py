"""Random literals and trees, for property tests."""

import random

from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.data import inline
from graftd_daemon.core.tensor.tensor import dense
from graftd_daemon.core.tree.build import build, leaf
from graftd_daemon.core.values import new_dict

_AWKWARD = [*"ab1.-_/\\*?[]{},'\";#:~ \n\t\0éx٣", "\U0001f600", "\U000e0001", "\udc80", "::", ".."]
_NUMBERS = [0, -1, 2**53 + 1, 2**62, -(2**63), 2**64, 3**200, 0.1, -0.0, float("inf"), float("nan")]


def seeded(test):
    """Make one test that calls this function with each of 40 seeded generators."""

    def with_each_seed():
        for seed in range(40):
            try:
                test(random.Random(seed))
            except BaseException as error:
                error.add_note(f"the seed was {seed}")
                raise

    return with_each_seed


def awkward_name(chance):
    return "".join(chance.choices(_AWKWARD, k=chance.randint(1, 6)))


def awkward_key(chance):
    """Dotted keys that are prefixes of each other, and keys whose names collide."""
    dotted = ".".join(chance.choices(["a", "b", "1", ""], [4, 4, 2, 1], k=chance.randint(1, 3)))
    return chance.choice([dotted, dotted, dotted, awkward_name(chance), 1, None, "None", (1, "a")])


def literal(chance, depth=3):
    kind = chance.choice([dict, dict, list, tuple, None, None] if depth else [None])
    if kind is None:
        others = [None, True, 1 - 2j, chance.randbytes(3), awkward_name(chance)]
        return chance.choice(_NUMBERS + others * 2)
    items = [literal(chance, depth - 1) for _ in range(chance.randint(0, 6))]
    return {awkward_key(chance): item for item in items} if kind is dict else kind(items)


def state_dict(chance):
    """A flat dict of small tensors in no particular order, and its tree."""
    keys = [f"{s}.{n}.{end}" for s in ("enc", "dec") for n in (0, 1, 2, 10) for end in ("w", "b")]
    tensors = {
        key: dense(inline(chance.randbytes(6)), "uint8", (2, 3))
        for key in chance.sample(keys, chance.randint(6, len(keys)))
    }
    return tensors, build(new_dict(), (leaf(*item) for item in tensors.items()))


def new_name():
    return f"new{fresh()}"
