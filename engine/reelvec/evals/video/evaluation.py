"""One run of the suite, from what was asked for to its report."""

import math
import os
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reelvec.errors import StoreError
from reelvec.evals.video.bank import Bank
from reelvec.evals.video.budget import run_within_budget
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.comparison import compare
from reelvec.evals.video.estimate import estimate
from reelvec.evals.video.faults import mend_store
from reelvec.evals.video.lineup import add_models, make_rows
from reelvec.evals.video.reports.files import write_reports
from reelvec.evals.video.reports.folder import check_folder
from reelvec.evals.video.reports.names import Names
from reelvec.evals.video.row import Row
from reelvec.evals.video.runner import Runner
from reelvec.evals.video.suite import Suite
from reelvec.evals.video.summary import lines_of
from reelvec.io.cache import ResultCache
from reelvec.pipeline.cluster import Cluster
from reelvec.progress import Progress
from reelvec.store.database import DamagedStore, store_errors
from reelvec.system import cache_folder, describe_machine

__all__ = ["Suite", "evaluate"]


def evaluate(suite: Suite, out: Path | str | None = None, progress: bool = False) -> dict[str, Any]:
    """Return the report as plain data, and write it in every form to the folder `out`.

    Ctrl-C gives a report of the finished rows, with `interrupted` set.
    """
    clock = Clock(math.inf if suite.dry_run else suite.budget_seconds)
    folder, rows = Path(os.path.abspath(suite.store or cache_folder() / "suite")), make_rows(suite)
    out = Path(out) if out else None
    if out:
        check_folder(out)
    mended: set[Path] = set()
    while True:
        try:
            report = _score(suite, rows, folder, clock, Progress(progress))
            break
        except DamagedStore as error:
            if (store := error.args[0]) in mended or store.parent != folder:
                raise
            mend_store(*error.args)
            mended.add(store)
            rows = make_rows(suite)
    return report | (write_reports(out, report, rows, Names(suite, rows), clock) if out else {})


def _score(
    suite: Suite, rows: list[Row], folder: Path, clock: Clock, progress: Progress
) -> dict[str, Any]:
    with store_errors(folder), ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            memo = stack.enter_context(closing(ResultCache(folder)))
        except OSError as error:
            raise StoreError(f"cannot write to the store {folder}: {error.strerror}") from error
        encoders = add_models(suite, rows, folder, memo, clock, progress, stack)
        stack.enter_context(store_errors(folder))  # or the last model's store would take the blame
        cluster, interrupted = None, False
        if suite.ray and not suite.dry_run:
            cards = {encoder.name: encoder.card for encoder in encoders}
            cluster = stack.enter_context(closing(Cluster(suite.ray, cards, suite.request)))
        bank = stack.enter_context(closing(Bank(encoders, memo, clock, progress, cluster)))
        try:
            _run(suite, Runner(bank, clock, memo, progress, stack), [r for r in rows if r.can_run])
        except KeyboardInterrupt:
            interrupted = True
        return {
            "rows": [asdict(line) for row in rows for line in lines_of(row)],
            "comparisons": list(map(asdict, compare(rows))),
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
            "budget_seconds": clock.budget_seconds if math.isfinite(clock.budget_seconds) else None,
            **describe_machine(),
        }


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
    for row in sorted(rows, key=lambda row: bool(row.scores)):  # a plan may take a trial
        for label, encoder in row.encoders.items():
            card, backends = encoder.card, encoder.planned_backends if row.scores else []
            models[label] = {"name": card.pinned_name, "recipe": card.recipe, "backends": backends}
        for label, captioner in row.captioners.items():
            described = {"name": captioner.name, "recipe": captioner.recipe}
            models[label] = described | {"backends": [f"transformers/{captioner.device}"]}
    return models
