"""What a run of the suite is asked to do."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from reelvec.errors import InputError
from reelvec.evals.video.options import OPTIONS
from reelvec.evals.video.tasks import TASKS, SplitName
from reelvec.io.reading import path_list, text_list
from reelvec.media import check_frame_count
from reelvec.runtimes.selection import Request, RuntimeName, check_option

_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d{1,9}(?:\.\d+)?)\s*(h|m|s)(?:ours?|rs?|inutes?|ins?|econds?|ecs?)?\s*"


@dataclass(frozen=True)
class Suite:
    """With `data` and no `tasks`, every row runs. `datasets` are the user's own."""

    data: Path | None = None
    tasks: Sequence[str] = ()
    datasets: Sequence[Path] = ()
    models: Sequence[str] = ()
    frames: Sequence[int] = ()
    options: Sequence[str] = ()
    descriptions: Path | None = None
    split: SplitName = "1"
    limit: int | None = None
    answers: int | None = None
    budget_seconds: float = math.inf
    seed: int = 0
    dry_run: bool = False
    store: Path | None = None
    device: str = "auto"
    runtime: RuntimeName = "auto"
    encoding: str = "utf-8-sig"
    ray: str | None = None

    def __post_init__(self) -> None:
        self._take_texts_and_paths()
        if self.data is None and (self.tasks or not self.datasets):
            raise InputError(
                "name the folder of the datasets with --data, or your own with --dataset"
            )
        for task in self.tasks:
            check_option("task", task, tuple(TASKS))
        for option in self.options:
            check_option("option", option, tuple(OPTIONS))
        check_option("split", self.split, get_args(SplitName))
        for count in self.frames:
            check_frame_count(count)
        for name, value in (("limit", self.limit), ("answers", self.answers)):
            if value is not None and value < 1:
                raise InputError(f"--{name} must be at least 1, not {value}")
        if self.ray and math.isfinite(self.budget_seconds):
            raise InputError("a budget is planned from one machine's rates: use --limit with --ray")
        if not self.budget_seconds > 0:
            raise InputError("the budget must be more than nothing")

    def _take_texts_and_paths(self) -> None:
        """As `Engine` does, take a text for a path, and one name for a list of them."""
        for name in ("data", "descriptions", "store"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, Path(path))
        object.__setattr__(self, "tasks", text_list(self.tasks))
        object.__setattr__(self, "options", text_list(self.options))
        object.__setattr__(self, "models", path_list(self.models))
        object.__setattr__(self, "datasets", list(map(Path, path_list(self.datasets))))
        if not isinstance(self.frames, Iterable):
            object.__setattr__(self, "frames", [self.frames])

    @property
    def request(self) -> Request:
        return Request(self.device, self.runtime, decoder="pyav")


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as 2h, 90m or 1h30m."""
    plain = text.strip().lower()
    if not re.fullmatch(f"(?:{_SPAN})+", plain):
        raise InputError(f"cannot read the budget {text!r}: give it units, as in 2h, 90m or 1h30m")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_SPAN, plain))
