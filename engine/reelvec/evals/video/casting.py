"""Which of the named models takes which row. None is left out, and none is stood in for."""

from collections.abc import Sequence

from reelvec.errors import InputError, ModelError
from reelvec.evals.video.row import Row
from reelvec.evals.video.suite import Suite
from reelvec.evals.video.tasks import TASKS
from reelvec.models import names
from reelvec.models.names import find_configuration
from reelvec.runtimes.captioner import is_captioner


def cast_models(suite: Suite, rows: Sequence[Row]) -> dict[Row, list[str]]:
    """Return each row's models, as the user named them.

    Raises `InputError` for a named model that has no row, and for a named row that has no model.
    """
    if not suite.models:
        return {row: _default_models(row) for row in rows}
    writes = {label: _writes_captions(label) for label in suite.models}
    cast = {row: [label for label in writes if _takes(row, writes[label])] for row in rows}
    for label in writes:
        if not any(label in labels for labels in cast.values()):
            raise InputError(_mismatch(rows[0], [label]))
    served_datasets = {row.task.dataset for row in rows if cast[row]}
    for row in rows:
        is_idle_dataset = _is_users(row) and row.task.dataset not in served_datasets
        if is_idle_dataset or (row.task.name in suite.tasks and not cast[row]):
            raise InputError(_mismatch(row, suite.models))
    return cast


def _is_users(row: Row) -> bool:
    return row.task not in TASKS.values()


def _default_models(row: Row) -> list[str]:
    if row.task.kind != "caption":
        return [names.DEFAULT_MODEL]
    # Nobody who brings captions for retrieval expects a captioner's download.
    return [] if _is_users(row) else [names.DEFAULT_CAPTIONER]


def _takes(row: Row, writes_captions: bool | None) -> bool:
    """A model of unknown kind takes the rows that a default would, whose lines then say why."""
    if writes_captions is None:
        return bool(_default_models(row))
    return writes_captions == (row.task.kind == "caption")


def _writes_captions(label: str) -> bool | None:
    """Return None for a model that cannot be looked up."""
    if paper_name := names.paper_name(label):
        return paper_name in names.PAPER_CAPTIONERS
    if label == names.DEFAULT_MODEL:
        return False
    try:
        return is_captioner(find_configuration(names.canonical_name(label))[2])
    except ModelError:
        return None


def _mismatch(row: Row, labels: Sequence[str]) -> str:
    if row.task.kind == "caption":
        needed = f"a captioner, such as {names.DEFAULT_CAPTIONER} or a chat model that takes images"
    else:
        needed = (
            f"a dual encoder, such as {names.DEFAULT_MODEL}; "
            "captioners and chat models take the caption rows only"
        )
    return f"{' and '.join(labels)} cannot do {row.task.name}, which needs {needed}"
