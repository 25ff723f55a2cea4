"""The zero-shot video suite, which scores models on video benchmarks and compares them.

A run goes through these modules, in this order. `evaluation` calls them.

    suite       turns the user's `Suite` into an immutable `TaskSpec` for each task
    models      opens the models
    scheduler   owns the clock, and decides which task takes how many items next
    runner      takes one task through its items, and returns its `TaskResult`
      video_cache   decodes each video once, and keeps its frame vectors and captions
      predict       makes one model's predictions from what is kept
      metrics       scores the predictions
    report      turns the results into a `SuiteReport`, which the `report_*` modules render
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelvec.evals.video.evaluation import evaluate
    from reelvec.evals.video.suite import Suite

__all__ = ["Suite", "evaluate"]


def __getattr__(name: str) -> Any:
    """Import the suite on first use, so that the command line can list the tasks without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from reelvec.evals.video import evaluation

    return getattr(evaluation, name)
