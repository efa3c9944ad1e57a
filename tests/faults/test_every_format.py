"""Every command that only looks works on every kind of checkpoint."""

import pytest

from support import specimens

# Each reaches a tensor's bytes, or the files behind them, in a way of its own.
LOOKS = (
    "tree; info; ls -l --sort std; du --kinds; parameters; stats; hist /; hash; diff; "
    "diff {name} --map; check; where; load; stats --raw; unload"
)
WITH_NUMBERS = [name for name in specimens.WRITERS | specimens.COMPOSITES if name != "records.npy"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_looking(daemon, name):
    specimens.write(name)
    done = daemon.run("--private", name, "-c", LOOKS.format(name=name), status=None)
    assert done.returncode in (0, 1) and "error" not in done.stderr, done.stderr
