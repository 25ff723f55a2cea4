"""One run of the suite, from what was asked for to its report."""

import math
import os
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reelvec.cluster import Cluster
from reelvec.errors import StoreError
from reelvec.evals.video.bank import Bank
from reelvec.evals.video.budget import run_within_budget
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.estimate import estimate
from reelvec.evals.video.lineup import add_models, make_rows
from reelvec.evals.video.reports.files import check_folder, write_reports
from reelvec.evals.video.row import Row
from reelvec.evals.video.runner import Runner
from reelvec.evals.video.settings import Suite
from reelvec.evals.video.summary import lines_of
from reelvec.machine import cache_folder
from reelvec.memo import Memo
from reelvec.progress import Progress
from reelvec.provenance import describe_machine
from reelvec.runtimes.request import Request
from reelvec.store.database import store_errors

__all__ = ["Suite", "evaluate"]


def evaluate(suite: Suite, out: Path | None = None, progress: bool = False) -> dict[str, Any]:
    """Return the report as plain data, and write it in every form to the folder `out`.

    Ctrl-C gives a report of the finished rows, with `interrupted` set.
    """
    clock, bars = Clock(math.inf if suite.dry_run else suite.budget_seconds), Progress(progress)
    if out:
        check_folder(out)
    folder = Path(os.path.abspath(suite.store or cache_folder() / "suite"))
    rows, interrupted = make_rows(suite), False
    with store_errors(folder), ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"cannot write to the store {folder}: {error.strerror}") from error
        memo = stack.enter_context(closing(Memo(folder)))
        encoders = add_models(suite, rows, folder, memo, clock, bars, stack)
        cluster = None
        if suite.ray and not suite.dry_run:
            request = Request(suite.device, suite.runtime, decoder="pyav")
            cards = [encoder.card for encoder in encoders]
            cluster = stack.enter_context(closing(Cluster(suite.ray, cards, request)))
        bank = stack.enter_context(closing(Bank(encoders, memo, clock, cluster)))
        try:
            _run(
                suite, Runner(bank, clock, memo, bars, stack), [row for row in rows if row.can_run]
            )
        except KeyboardInterrupt:
            interrupted = True
        report = {
            "rows": [asdict(line) for row in rows for line in lines_of(row)],
            "failed": [{"path": path, "reason": why} for path, why in sorted(bank.failed.items())],
            "missing": {row.task.name: row.found.missing for row in rows if row.found.paths},
            "damaged": list(dict.fromkeys(r.found.problem for r in rows if r.found.damaged)),
            "dry_run": suite.dry_run,
            "interrupted": interrupted,
            "work": {
                "videos_decoded": bank.videos_decoded,
                "frames_encoded": bank.frames_encoded,
                "texts_encoded": sum(encoder.texts_encoded for encoder in encoders),
                "captions_written": bank.captions_written,
                "loading_seconds": round(clock.loading_seconds, 2),
                "seconds": round(clock.elapsed, 2),
            },
            "models": _describe_models(rows),
            "prompts": {row.task.name: row.task.prompt for row in rows if row.task.prompt},
            "seed": suite.seed,
            **describe_machine(),
        }
        if out:
            report["saved"] = write_reports(out, report, rows, clock)
    return report


def _run(suite: Suite, runner: Runner, rows: list[Row]) -> None:
    if math.isfinite(runner.clock.budget_seconds):
        return run_within_budget(runner, rows)
    if suite.dry_run:
        return estimate(runner, rows)
    runner.look_ahead(rows)
    for row in rows:
        runner.advance(row, len(row.items))
    return None


def _describe_models(rows: list[Row]) -> dict[str, dict[str, Any]]:
    models: dict[str, dict[str, Any]] = {}
    for row in rows:
        for label, encoder in row.encoders.items():
            backends = sorted({backend.name for backend in encoder.runtimes.plan.backends})
            card = encoder.card
            models[label] = {"name": card.pinned_name, "recipe": card.recipe, "backends": backends}
        for label, captioner in row.captioners.items():
            described = {"name": captioner.name, "recipe": captioner.recipe}
            models[label] = described | {"backends": [f"transformers/{captioner.device}"]}
    return models
