"""From what was asked for to rows, each with its items and its models."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from reelvec.errors import InputError, ModelError
from reelvec.evals.video.casting import cast_models
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue, TaskData
from reelvec.evals.video.datasets.user import read_user_dataset
from reelvec.evals.video.encoder import SuiteModel
from reelvec.evals.video.options import OPTIONS, describe, read_descriptions
from reelvec.evals.video.row import Row, sample_order
from reelvec.evals.video.suite import Suite
from reelvec.evals.video.tasks import TASKS
from reelvec.io.cache import ResultCache
from reelvec.models import names
from reelvec.progress import Progress
from reelvec.runtimes.captioner import Captioner

_WITH_SPLITS = (TASKS["ucf101"], TASKS["hmdb51"])


def make_rows(suite: Suite) -> list[Row]:
    known = read_descriptions(suite.descriptions, suite.encoding)
    asked = [*suite.options, *(["descriptions"] if suite.descriptions else [])]
    rows = []
    for found in _find(suite):
        task, split = found.task, found.split
        if task.kind == "qa" and suite.answers and suite.answers < len(split.answers):
            split.answers = split.answers[: suite.answers]
            split.changes.append(f"only {suite.answers} answers")
        options = [option for option in dict.fromkeys(asked) if task.kind in OPTIONS[option]]
        descriptions = {}
        if "descriptions" in options:
            descriptions = describe(split.answers, known, strict=suite.descriptions is not None)
            if not descriptions and found.paths:
                found.notes.append("its classes have no descriptions; see --descriptions")
            options = [option for option in options if descriptions or option != "descriptions"]
        items, counts = sample_order(found, suite.seed), sorted(set(suite.frames)) or [task.frames]
        rows.append(Row(found, items[: suite.limit], counts, [None, *options], descriptions))
    if len({row.task.name for row in rows}) < len(rows):
        raise InputError("two of the rows have the same name: rename your dataset")
    _refuse_idle_options(suite, asked, rows)
    return rows


def _refuse_idle_options(suite: Suite, options: Sequence[str], rows: Sequence[Row]) -> None:
    """Raise for what was asked for and would change no row."""
    kinds = {row.task.kind for row in rows}
    for option in options:
        if kinds.isdisjoint(OPTIONS[option]):
            takers = ", ".join(OPTIONS[option])
            raise InputError(f"the option {option} is for {takers} rows, and this run has none")
    if suite.answers and "qa" not in kinds:
        raise InputError("--answers is for open QA, and this run has no such row")
    if suite.split != "1" and not any(row.task in _WITH_SPLITS for row in rows):
        raise InputError("--split is for ucf101 and hmdb51, and this run has neither")


def _find(suite: Suite) -> Iterator[TaskData]:
    if suite.data:
        catalogue = DatasetCatalogue(suite.data, suite.split, suite.encoding)
        yield from (catalogue.find(TASKS[name]) for name in dict.fromkeys(suite.tasks or TASKS))
    for path in suite.datasets:
        yield from read_user_dataset(path, suite.encoding)


def add_models(
    suite: Suite,
    rows: list[Row],
    folder: Path,
    memo: ResultCache,
    clock: Clock,
    progress: Progress,
    stack: ExitStack,
) -> list[SuiteModel]:
    """Open the models that have something to do. One that cannot be had costs its own lines."""
    opened: dict[str, SuiteModel | Captioner | str] = {}

    def open_model(label: str, captions: bool) -> SuiteModel | Captioner | str:
        try:
            name = _with_checkpoint(label, suite.data)
            if captions:
                return Captioner(name, suite.request, progress)
            with clock.loading():
                encoder = SuiteModel(name, suite.request, memo, clock, progress)
            twins = (e for e in opened.values() if isinstance(e, SuiteModel))
            if twin := next((e for e in twins if e.card.recipe == encoder.card.recipe), None):
                return twin  # one model under two names
            encoder.open_store(folder, stack)
        except ModelError as error:
            return str(error)
        return encoder

    for row, labels in cast_models(suite, rows).items():
        captions = row.task.kind == "caption"
        if not labels:
            row.found.notes.append(f"no {'captioner' if captions else 'dual encoder'} was named")
        for label in labels:
            if row.items and label not in opened:
                opened[label] = open_model(label, captions)
            model = opened[label] if row.items else ""
            if isinstance(model, SuiteModel):
                row.encoders[label] = model
            elif isinstance(model, Captioner):
                row.captioners[label] = model
            else:
                row.problems[label] = model
    return list(dict.fromkeys(model for model in opened.values() if isinstance(model, SuiteModel)))


def _with_checkpoint(label: str, data: Path | None) -> str:
    """Find the authors' file for a bare name such as slip, in DATA/models."""
    pattern = names.CHECKPOINTS.get(label.lower(), ("",))[0]
    found = sorted((data / "models").glob(pattern)) if data and pattern else []
    return f"{label}:{found[0]}" if len(found) == 1 else label
