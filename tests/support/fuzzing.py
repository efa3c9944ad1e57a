"""Seeded damage, and the only outcomes that it may have."""

import contextlib
import os

import graftd

ROUNDS = int(os.environ.get("GRAFTD_FUZZ_ROUNDS", "100"))


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 4])):
        # Headers are at either end.
        near = chance.randrange(min(len(content), chance.choice([200, 2000, len(content)])))
        at = chance.choice([near, len(content) - 1 - near])
        nearby = bytes([(content[at] + chance.choice([1, 255])) % 256])
        fillers = [chance.randbytes(1), bytes([chance.choice(content)]), nearby, b"\0", b"\xff" * 4]
        filler = chance.choice([*fillers, b"9"])
        content[at : at + len(filler) * (chance.random() < 0.9)] = filler
    return content[: chance.randrange(len(content))] if chance.random() < 0.1 else content


class Refusals:
    """Counts clear errors, and lets no other through."""

    def __init__(self, daemon):
        self.count = 0
        self._daemon = daemon

    @contextlib.contextmanager
    def allowed(self, case=""):
        try:
            yield
        except (graftd.InternalError, graftd.DaemonError) as error:
            raise AssertionError(f"{case}: {error}\n{self._daemon.log()[-3000:]}") from None
        except graftd.Error:
            self.count += 1
