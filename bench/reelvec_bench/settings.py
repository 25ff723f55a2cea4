"""What a benchmark run is asked to measure."""

from dataclasses import dataclass
from typing import Literal

from reelvec.runtimes.request import RuntimeName

Language = Literal["zh", "en", "both"]
SCENARIOS = ("throughput", "reading", "search", "memory")


@dataclass(frozen=True)
class Settings:
    paths: list[str]  # empty for generated clips
    clips: int
    repeats: int
    model: str
    frames: int
    runtime: RuntimeName
