"""A program's handle on all the checkpoints of a training run."""

import os
import weakref
from collections.abc import Iterator
from typing import Any, cast

from graftd.api import results
from graftd.api.methods import DiskPath, RunMethods
from graftd.api.result import Result
from graftd.api.warning import PendingWarnings
from graftd.language import run_commands
from graftd.transport.attachment import Attachment, disk_path
from graftd_protocol.errors import CancelledError
from graftd_protocol.table import Table


class Run(RunMethods):
    """A folder of checkpoints, a glob, or several files. Each call looks at the disk anew."""

    def __init__(self, file: DiskPath, *more: DiskPath) -> None:
        self._attachment = Attachment(os.fspath(file), "python", shared=True)
        self._attachment.more_files = list(map(disk_path, more))
        self._warnings = PendingWarnings()
        self._attachment.on_warning = self._warnings.add
        weakref.finalize(self, self._attachment.disconnect)

    def __repr__(self) -> str:
        return f"<graftd.Run {self._attachment.file}>"

    def _call(self, name: str, params: dict[str, Any]) -> Any:
        given = {key: value for key, value in params.items() if value is not None}
        command = Table.load().commands[name]
        try:
            if name == "each" and "calls" not in given:
                from graftd.language import each

                fields = each.run(self._attachment, given, lambda row, rows: None)
            else:
                fields = self._attachment.run(command, given)
            return Result.of(command, given, fields)
        except CancelledError:
            raise KeyboardInterrupt from None
        finally:
            self._warnings.issue()

    def follow(self, path: str | None = None) -> Iterator[results.Timeline]:
        """Yield the timeline now, and again each time that a whole checkpoint appears."""
        found = run_commands.timelines(
            lambda extra: self._call("timeline", {"path": path, **extra})
        )
        return cast("Iterator[results.Timeline]", found)
