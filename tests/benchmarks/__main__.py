import argparse
import importlib
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import benchmarks
from benchmarks import harness, workloads


def main():
    parser = argparse.ArgumentParser(description=benchmarks.__doc__)
    parser.add_argument(
        "only", nargs="*", help="run the rows whose module or function has this name in it"
    )
    parser.add_argument("--folder", type=Path, help="where the workloads are, or will be written")
    parser.add_argument("--scale", type=float, default=1, help="of the layers and the tensors")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    folder = options.folder or Path(tempfile.gettempdir()) / f"graftd-bench-{options.scale:g}"
    if not all((folder / name).exists() for name in workloads.NAMES):
        print(f"writing the workloads to {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, workloads.__file__, folder, str(options.scale)], check=True)
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name.startswith("rows_"):
            importlib.import_module(f"benchmarks.{module.name}")
    bench = harness.Bench(folder.resolve(), options.runs)
    print("| Job | graftd | Peer | Ratio | Target | |\n|---|---|---|---|---|---|")
    try:
        for measure in harness.ROWS:
            name = f"{measure.__module__}.{measure.__name__}"
            if not options.only or any(part in name for part in options.only):
                bench.restart()
                measure(bench)
    finally:
        bench.daemon.stop()
    return 1 if bench.missed else 0


sys.exit(main())
