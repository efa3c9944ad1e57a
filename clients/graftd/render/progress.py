"""The progress bar. rich is imported only once work has gone on long enough to need one."""

from rich import progress
from rich.console import Console


class Bar:
    def __init__(self) -> None:
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._display.add_task("", total=None)
        self._display.start()

    def update(self, title: str, done: int | None, total: int | None) -> None:
        self._display.update(self._task, description=title, completed=done, total=total)

    def close(self) -> None:
        self._display.stop()
