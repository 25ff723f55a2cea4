"""Run the suite's scenarios, and put their results into words."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from reelvec.progress import Progress
from reelvec.runtimes.selection import check_option
from reelvec.system import describe_machine
from reelvec_bench.fixtures.models import quieten_transformers
from reelvec_bench.run import check_baseline_tools
from reelvec_bench.suite import scenarios

SCENARIOS = ("questions", "sharing", "memory", "timing")


def run_suite(data: Path | None, model: str, names: Sequence[str], **sizes: Any) -> dict[str, Any]:
    """With no `names`, run every scenario. `model` is for the timing one."""
    for name in names:
        check_option("scenario", name, SCENARIOS)
    check_baseline_tools()
    quieten_transformers()
    report = describe_machine() | {"model": Path(model).name if Path(model).is_dir() else model}
    with (
        TemporaryDirectory(prefix="reelvec-bench-") as scratch,
        Progress(visible=True).stage("Measuring", len(names or SCENARIOS), "scenarios") as advance,
    ):
        bench = scenarios.Bench(data, model, Path(scratch), **sizes)
        for name in names or SCENARIOS:
            report[name] = getattr(scenarios, name)(bench)
            advance(1)
    return report


def summary(report: dict[str, Any]) -> Iterator[str]:
    if result := report.get("questions"):
        yield (
            f"{result['questions']} questions over {result['answers']} answers: "
            f"{result['speedup_over_script']:.1f}x the plain script, "
            f"{result['speedup_without_padding']:.1f}x one that drops padding; "
            f"{'the same' if result['same_answers'] else 'OTHER'} answers"
        )
    if result := report.get("sharing"):
        second = result["second_run"]
        yield (
            f"three models on {result['clips']} clips: {result['first_run']['videos_decoded']} "
            f"decodes to the script's {result['script']['videos_decoded']}; a second run encodes "
            f"{second['frames_encoded']} frames and {second['texts_encoded']} texts"
        )
    if result := report.get("memory"):
        yield f"peak memory: {result['growth']:+.1%} for ten times the questions"
    if result := report.get("timing"):
        yield (
            f"the estimate is off by {result['estimate_error']:+.1%}; "
            f"a budget of {result['budget_seconds']} s is used to {result['budget_used']:.1%}"
        )
