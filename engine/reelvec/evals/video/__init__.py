"""The zero-shot video suite."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelvec.evals.video.evaluation import evaluate
    from reelvec.evals.video.suite import Suite

__all__ = ["Suite", "evaluate"]


def __getattr__(name: str) -> Any:
    """Loaded on first use, so that the command line can read the tasks' names for nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from reelvec.evals.video import evaluation

    return getattr(evaluation, name)
