"""`evaluate`, which takes one run of the suite from its settings to its report."""

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from reelvec.errors import StoreError
from reelvec.evals.video.models import ModelPool, SuiteModel
from reelvec.evals.video.report import SuiteReport, WorkDone, build_report
from reelvec.evals.video.report_files import check_report_folder, save_report
from reelvec.evals.video.runner import PredictionScorer, RunResources, TaskResult, TaskRunner
from reelvec.evals.video.scheduler import RunClock, SuiteScheduler
from reelvec.evals.video.suite import Suite, TaskSpec, plan_tasks
from reelvec.evals.video.video_cache import VideoCache
from reelvec.io.cache import ResultCache
from reelvec.pipeline.cluster import Cluster
from reelvec.progress import Progress
from reelvec.store.database import FILE_NAME, DamagedStore, store_errors
from reelvec.store.integrity import rebuild
from reelvec.store.writer import writer_lock
from reelvec.system import cache_folder

__all__ = ["Suite", "evaluate"]


def evaluate(suite: Suite, out: Path | str | None = None, progress: bool = False) -> dict[str, Any]:
    """Score models on video tasks, and return the report.

    Finished work is kept in the suite's store, so a later run encodes only what is new. Ctrl-C
    does not raise: it gives a report of what was scored by then, with `interrupted` set.

    Args:
        suite: What to run.
        out: A folder to write the report to, as HTML, Markdown, CSV and JSON. A report that is
            there already moves to `earlier/N`. By default nothing is written.
        progress: Whether to show progress bars on stderr.

    Returns:
        The report as plain data, as in `results.json` but with full paths. `rows` has the scores,
        `comparisons` says which model is better, and `failed` lists the bad videos. With `out`,
        `saved` says whether the files were written, and `earlier` where the last report went.

    Raises:
        InputError: If a dataset of your own is unreadable, if something that you named has no part
            in the run, or if `out` holds files of the same names that are not a report.
        StoreError: If the store is in use or cannot be written.
    """
    bars = Progress(progress)
    scheduler = SuiteScheduler(suite.budget_seconds, suite.dry_run, bars)
    specs = plan_tasks(suite)
    if out:
        check_report_folder(Path(out))
    report, results = _run_mending_stores(suite, specs, scheduler, bars)
    if not out:
        return report.to_dict()
    saving = save_report(Path(out), report, results, suite, scheduler.while_budget_lasts)
    return report.to_dict() | saving._asdict()


def _run_mending_stores(
    suite: Suite, specs: Sequence[TaskSpec], scheduler: SuiteScheduler, progress: Progress
) -> tuple[SuiteReport, list[TaskResult]]:
    """Run the tasks. If a model's frame store proves damaged, mend it once and start again."""
    folder = Path(os.path.abspath(suite.store or cache_folder() / "suite"))
    mended: set[Path] = set()
    while True:
        try:
            return _run(suite, specs, folder, scheduler, progress)
        except DamagedStore as error:
            store, cause = error.args
            if store in mended or store.parent != folder:
                raise
            _mend_store(store, cause)
            mended.add(store)


def _run(
    suite: Suite,
    specs: Sequence[TaskSpec],
    folder: Path,
    scheduler: SuiteScheduler,
    progress: Progress,
) -> tuple[SuiteReport, list[TaskResult]]:
    """Open the store and the models, run the tasks, and close everything again."""
    with store_errors(folder), ExitStack() as stack:
        cache = stack.enter_context(closing(_open_cache(folder)))
        pool = ModelPool(suite, folder, cache, progress, stack)
        with scheduler.clock.loading():
            task_models = [pool.open_for(spec) for spec in specs]
        stack.enter_context(store_errors(folder))  # or the last model's store would take the blame

        cluster = None
        if suite.ray and not suite.dry_run:
            cards = {model.name: model.card for model in pool.dual_encoders}
            cluster = stack.enter_context(closing(Cluster(suite.ray, cards, suite.request)))
        videos = VideoCache(pool.dual_encoders, cache, progress, cluster)
        stack.callback(videos.close)
        scorer = PredictionScorer(cache)
        stack.callback(scorer.close)

        resources = RunResources(videos, cache, scorer, scheduler.task_progress)
        runners = [
            TaskRunner(spec, models, resources)
            for spec, models in zip(specs, task_models, strict=True)
        ]
        results, interrupted = scheduler.run(runners, cache)
        work = _work_done(videos, pool.dual_encoders, scheduler.clock)
        return build_report(suite, results, videos.failed_videos, work, interrupted), results


def _open_cache(folder: Path) -> ResultCache:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return ResultCache(folder)
    except OSError as error:
        raise StoreError(f"cannot write to the store {folder}: {error.strerror}") from error


def _work_done(videos: VideoCache, models: Sequence[SuiteModel], clock: RunClock) -> WorkDone:
    return WorkDone(
        videos_decoded=videos.videos_decoded,
        frames_encoded=videos.frames_encoded,
        texts_encoded=sum(model.texts_encoded for model in models),
        captions_written=videos.captions_written,
        loading_seconds=round(clock.loading_seconds, 2),
        seconds=round(clock.elapsed, 2),
    )


def _mend_store(folder: Path, cause: object) -> None:
    """Keep what is sound in a damaged frame store, or else empty it.

    Unlike a library's store, this one holds nothing that cannot be made again.
    """
    message = "%s is damaged (%s); the work that it has lost is done again"
    logging.getLogger(__name__).warning(message, folder, cause)
    try:
        damaged_copy, _ = rebuild(folder)
        shutil.rmtree(damaged_copy)
    except StoreError as error:
        if error.__cause__:  # the disk's fault; with no cause, the store is past repair
            raise
        with writer_lock(folder):
            for file in folder.glob(f"{FILE_NAME}*"):
                file.unlink()
