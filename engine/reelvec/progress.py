"""Progress bars on stderr, with a rate and the time left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress as Display

Advance = Callable[[float], None]  # moves a bar on by a number of units, whole or not


class Progress:
    """The progress bars of a run, one for each stage. Unless it is `visible`, it shows nothing.

    Stages may nest: an export can start inside an indexing run.
    """

    def __init__(self, visible: bool = False) -> None:
        self._visible = visible
        self._display: Display | None = None

    @contextmanager
    def stage(self, title: str, total: int, unit: str) -> Iterator[Advance]:
        """Show a bar for `total` units of work, and yield the function that moves it on."""
        if not self._visible:
            yield lambda _: None
            return
        with self._shared_display() as display:
            task_id = display.add_task(title, total=total, unit=unit, rate="")
            task = display.tasks[-1]

            def advance(amount: float) -> None:
                display.advance(task_id, amount)
                if task.elapsed:
                    rate = task.completed / task.elapsed
                    display.update(task_id, rate=f"{rate:.3g} {unit}/s")

            yield advance

    @contextmanager
    def _shared_display(self) -> Iterator["Display"]:
        """Yield the display that holds the bars. The outermost stage starts it and stops it."""
        if self._display is not None:
            yield self._display
            return
        from rich import progress as bars
        from rich.console import Console

        display = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.completed:.0f}/{task.total} {task.fields[unit]}"),
            bars.TextColumn("{task.fields[rate]}"),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._display = display
        try:
            with display:
                yield display
        finally:
            self._display = None
