"""Run a benchmark's scenarios, in a folder that goes afterwards."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from reelvec.progress import Progress
from reelvec.provenance import describe_machine
from reelvec.runtimes.request import check_option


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
