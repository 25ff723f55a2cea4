"""A run's time: what is left of its budget, and what went on loading models."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(Exception):
    """The step is given up. What it finished is stored."""


class Clock:
    def __init__(self, budget_seconds: float = math.inf) -> None:
        self.budget_seconds, self.loading_seconds = budget_seconds, 0.0
        self._start, self._step_end = time.monotonic(), math.inf
        # Kept back for writing the reports.
        self._end = budget_seconds - min(budget_seconds / 10, 3 + budget_seconds / 200)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def worked(self) -> float:
        """Loading is left out, since it says nothing of what an item costs."""
        return self.elapsed - self.loading_seconds

    @property
    def left(self) -> float:
        return math.inf if math.isinf(self.budget_seconds) else self._end - self.elapsed

    def allow(self, seconds: float) -> None:
        self._step_end = self.worked + seconds

    def check(self) -> None:
        if self.left <= 0 or self.worked > self._step_end:
            raise OutOfTime

    @contextmanager
    def loading(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.loading_seconds += time.monotonic() - start
