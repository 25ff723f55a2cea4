"""What a benchmark run is asked to measure."""

from dataclasses import dataclass
from typing import Literal

from reelvec.runtimes.selection import RuntimeName

Language = Literal["zh", "en", "both"]
SPEED_SCENARIOS = ("files", "stages", "images", "texts", "start")
PEER_SCENARIOS = ("reading", "files", "fast", "accuracy", "talk", "scaling")
SCENARIOS = ("throughput", "reading", "search", "memory")


@dataclass(frozen=True)
class Settings:
    paths: list[str]  # empty for generated clips
    clips: int
    repeats: int
    model: str
    frames: int
    runtime: RuntimeName
