"""From what was asked for to rows, each with its items and its models."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from reelvec.captioners.captioner import Captioner, is_captioner
from reelvec.errors import InputError, ModelError
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.datasets.catalogue import Catalogue, Found
from reelvec.evals.video.datasets.own import read_own
from reelvec.evals.video.encoder import Encoder
from reelvec.evals.video.options import OPTIONS, describe, read_descriptions
from reelvec.evals.video.row import Row, sample_order
from reelvec.evals.video.settings import Suite
from reelvec.evals.video.tasks import TASKS
from reelvec.memo import Memo
from reelvec.models import names
from reelvec.models.sources import find_configuration
from reelvec.progress import Progress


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
    return rows


def _find(suite: Suite) -> Iterator[Found]:
    if suite.data:
        catalogue = Catalogue(suite.data, suite.split, suite.encoding)
        yield from (catalogue.find(TASKS[name]) for name in dict.fromkeys(suite.tasks or TASKS))
    for path in suite.datasets:
        yield from read_own(path, suite.encoding)


def add_models(
    suite: Suite,
    rows: list[Row],
    folder: Path,
    memo: Memo,
    clock: Clock,
    progress: Progress,
    stack: ExitStack,
) -> list[Encoder]:
    """Open the models that have something to do. One that cannot be had costs its own lines."""
    captioning = {label: _writes_captions(label) for label in suite.models}
    opened: dict[str, Encoder | Captioner | str] = {}

    def open_model(label: str, captions: bool) -> Encoder | Captioner | str:
        try:
            name = _with_checkpoint(label, suite.data)
            if captions:
                return Captioner(name, suite.request, progress)
            with clock.loading():
                encoder = Encoder(name, suite.request, memo, clock, progress)
            twins = (e for e in opened.values() if isinstance(e, Encoder))
            if twin := next((e for e in twins if e.card.recipe == encoder.card.recipe), None):
                return twin  # one model under two names
            encoder.open_store(folder, stack)
        except ModelError as error:
            return str(error)
        return encoder

    for row in rows:
        captions = row.task.kind == "caption"
        labels = [label for label, writes in captioning.items() if writes == captions]
        # Nobody who names one kind of model, or brings captions for retrieval, expects a download.
        is_asked = row.task.name in suite.tasks or not suite.models
        if not labels and (suite.models or (captions and row.task.name not in TASKS)):
            row.found.notes.append(f"no {'captioner' if captions else 'dual encoder'} was named")
        if not labels and is_asked and not (captions and row.task.name not in TASKS):
            labels = [names.DEFAULT_CAPTIONER if captions else names.DEFAULT_MODEL]
        for label in labels:
            if row.items and label not in opened:
                opened[label] = open_model(label, captions)
            model = opened[label] if row.items else ""
            if isinstance(model, Encoder):
                row.encoders[label] = model
            elif isinstance(model, Captioner):
                row.captioners[label] = model
            else:
                row.problems[label] = model
    return list(dict.fromkeys(model for model in opened.values() if isinstance(model, Encoder)))


def _writes_captions(label: str) -> bool:
    """A model that cannot be looked up counts as a dual encoder, whose lines then say why."""
    if paper_name := names.paper_name(label):
        return paper_name in names.PAPER_CAPTIONERS
    with suppress(ModelError):
        if label != names.DEFAULT_MODEL:
            return is_captioner(find_configuration(names.canonical_name(label))[2])
    return False


def _with_checkpoint(label: str, data: Path | None) -> str:
    """Find the authors' file for a bare name such as slip, in DATA/models."""
    pattern = names.CHECKPOINTS.get(label.lower(), ("",))[0]
    found = sorted((data / "models").glob(pattern)) if data and pattern else []
    return f"{label}:{found[0]}" if len(found) == 1 else label
