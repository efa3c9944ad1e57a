"""`browse` in a real terminal, from a key to the bytes that draw its result."""

import statistics
import time

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import row
from support.terminals import Terminal


@row
def key_press(bench):
    file, values = bench.file("flat.safetensors"), np.ones(16, np.float32)
    save_file({f"t{number}": values for number in range(100_000)}, file)
    screen = Terminal(bench.daemon, file, "browse", columns=80, rows=24)
    try:
        screen.wait_until(lambda: "[histogram]" in screen.text and "listing" not in screen.text)
        screen.type("G")
        screen.wait_for("/t99999")
        seconds = []
        for number in range(99_998, 99_898, -1):
            screen.wait_for("[histogram]")
            seen, start = len(screen.raw), time.perf_counter()
            screen.type("k")
            while b"\x1b[0;7m" not in screen.raw[seen:]:  # the cursor's row, in reverse video
                screen.read()
            seconds.append(time.perf_counter() - start)
            screen.wait_for(f"/t{number}")
    finally:
        screen.close()
    bench.remove("flat.safetensors")
    job = "A key press in `browse`, in a directory of 100,000"
    bench.limit(job, statistics.median(seconds) * 1000, 30, "ms")
    bench.figure("The slowest of those 100", f"{max(seconds) * 1000:.0f} ms")
