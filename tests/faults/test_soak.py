import os
import random
import time

from support import specimens
from support.daemons import status_bytes, wait_until
from support.wire import RpcError

CALLS = int(os.environ.get("GRAFTD_SOAK_CALLS", "5000"))
NAMES = ["zip.pt", "m.safetensors", "folder", "m.ckpt", "m.h5", "m.onnx", "m.npz"]


def _visit(daemon, chance):
    """One client's life. Returns how many calls it made."""
    client, name = daemon.connect("soak", packed=chance.random() < 0.5), chance.choice(NAMES)
    client.open(os.path.abspath(name), private=chance.random() < 0.3)
    tensors = [tensor["path"] for tensor in client.do("hash")["tensors"]]
    count = chance.randrange(5, 60)
    for _ in range(count):
        path = chance.choice(tensors)
        name, params = chance.choice(
            [(query, {"path": path}) for query in ("ls", "cat", "stats", "fetch", "read")]
            + [(simple, {}) for simple in ("tree", "undo", "redo", "status", "diff", "check")]
            + [("load", {}), ("unload", {}), ("rm", {"paths": [path]})]
            + [("mv", {"sources": [path], "destination": path + "x"})]
        )
        try:
            client.do(name, **params)
        except RpcError as error:
            assert error.code != -32603, daemon.log()
    client.do("close", force=True)
    client.close()
    return count + 4


def test_memory_and_descriptors_stay_flat(new_daemon):
    daemon, chance = new_daemon(), random.Random(0)
    for name in NAMES:
        specimens.write(name)
    pid, levels = daemon.pid, []

    def descriptors():
        return len(os.listdir(f"/proc/{pid}/fd"))

    for calls in (2500, CALLS):
        while calls > 0:
            calls -= _visit(daemon, chance)
        time.sleep(2.5)  # garbage is collected when the daemon is idle
        levels.append((status_bytes(pid, "VmRSS"), descriptors()))
    print("resident bytes and descriptors, after warming up and at the end:", levels)
    wait_until(lambda: descriptors() <= levels[0][1] + 2)
    assert levels[1][0] < levels[0][0] + 25e6
