"""Casting and averaging, saved and synced."""

from benchmarks.harness import row

_SAVE = """
torch.save(result, sys.argv[1])
os.fsync(os.open(sys.argv[1], os.O_RDONLY))
"""
CAST = f"""
import os, sys, torch
result = {{key: tensor.half() for key, tensor in torch.load(sys.argv[2]).items()}}
{_SAVE}"""
AVERAGE = f"""
import os, sys, torch
ours, theirs = map(torch.load, sys.argv[2:])
result = {{key: ((t.float() + theirs[key]) / 2).to(t.dtype) for key, t in ours.items()}}
{_SAVE}"""


@row
def cast_and_average(bench):
    dense, tuned, out = map(bench.file, ("dense.pt", "tuned.pt", "out.pt"))
    bench.warm("dense.pt", "tuned.pt")
    for title, edit, code in (
        ("`cast` dense.pt to float16", "cast / float16", CAST),
        ("`avg` dense.pt with tuned.pt", f"avg '{tuned}'", AVERAGE),
    ):

        def ours(edit=edit):
            bench.graftd("--private", dense, "-c", f"{edit}; save '{out}'")

        bench.restart(worker=True)
        bench.remove("out.pt")
        added, _ = bench.memory(ours)
        bench.compare(
            f"{title} and save",
            ours,
            "a torch script",
            lambda code=code: bench.script(code, out, dense, tuned),
            1,
            before=lambda: bench.remove("out.pt"),
        )
        bench.limit(f"memory added by {title}", added, 150, "MB")
    bench.remove("out.pt")
