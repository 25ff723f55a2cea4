"""Run a benchmark's scenarios, in a folder that goes afterwards."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from reelvec.media import check_frame_count
from reelvec.progress import Progress
from reelvec.runtimes.selection import check_option
from reelvec.system import describe_machine
from reelvec_bench.settings import Settings


class Table(NamedTuple):
    title: str
    grid: list[list[str]]  # the header first
    notes: Sequence[str] = ()


def run_scenarios(
    known: tuple[str, ...], names: Sequence[str], make_bench: Callable[[Path], object]
) -> dict[str, Any]:
    """Each scenario is a method of the bench. With no `names`, run them all."""
    for name in names:
        check_option("scenario", name, known)
    report = describe_machine()
    with (
        TemporaryDirectory(prefix="reelvec-bench-") as scratch,
        Progress(visible=True).stage("Measuring", len(names or known), "scenarios") as advance,
    ):
        bench = make_bench(Path(scratch))
        for name in names or known:
            report[name] = getattr(bench, name)()
            advance(1)
    return report


def run_on_clips(
    benchmark: str,
    known: tuple[str, ...],
    names: Sequence[str],
    settings: Settings,
    more_settings: dict[str, Any],
    make_bench: Callable[[list[str], Path], object],
) -> dict[str, Any]:
    """Results get shared, so they name files and not the folders that they were in."""
    check_frame_count(settings.frames)
    clips: list[str] = []

    def make(scratch: Path) -> object:
        from reelvec_bench.fixtures.footage import short_clips
        from reelvec_bench.fixtures.models import quieten_transformers

        quieten_transformers()
        clips.extend(short_clips(settings.paths, settings.clips, scratch))
        return make_bench(clips, scratch)

    report = run_scenarios(known, names, make)
    asked = {key: value for key, value in asdict(settings).items() if key != "paths"}
    return {
        "benchmark": benchmark,
        "settings": asked | {"model": shown_name(settings.model)} | more_settings,
        "clips": [Path(clip).name for clip in clips] if settings.paths else "generated",
    } | report


def shown_name(model: str) -> str:
    return Path(model).resolve().name if Path(model).is_dir() else model
