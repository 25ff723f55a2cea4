"""Estimate each row's time by doing a little of its work, which is kept."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from reelvec.evals.video.clock import Clock
from reelvec.evals.video.faults import on_model_fault
from reelvec.evals.video.predict import Predictor
from reelvec.evals.video.row import Row
from reelvec.evals.video.runner import Runner
from reelvec.evals.video.tasks import TaskItem
from reelvec.runtimes.text import PackedTextEncoder
from reelvec.system import usable_cores

T = TypeVar("T")
_VIDEO_SECONDS, _TEXT_SECONDS = 2.0, 0.5  # a timed batch takes at least this
_SCORED_SAMPLE, _REPEATS = 32, 9


def estimate(runner: Runner, rows: Sequence[Row]) -> None:
    """Set `estimated_seconds`. A video's frames count for the first row that wants them."""
    runner.look_ahead([row for row in rows if row.encoders])
    counted: set[str] = set()
    for row in rows:
        with runner.recording_faults(row):
            seconds = (
                _caption_seconds(runner, row)
                if row.captioners
                else _video_seconds(runner, row, counted)
            )
            for predictor in runner.predictors(row):
                with on_model_fault(partial(row.drop, predictor.model)):
                    seconds += _text_seconds(runner, row, predictor)
            row.estimated_seconds = seconds + _scoring_seconds(runner, row)


def _video_seconds(runner: Runner, row: Row, counted: set[str]) -> float:
    bank, first = runner.bank, usable_cores()
    due = [pair for pair in runner.due(row, row.items).items() if pair[0] not in counted]
    counted.update(path for path, _ in due)
    if due and not bank.videos_decoded:  # untimed, since it starts the decoder processes
        bank.fill(dict(due[:first]), lambda _: None)
        due = due[first:]
    return _remaining_seconds(
        runner.clock,
        due,
        lambda batch: bank.fill(dict(batch), lambda _: None),
        first,
        _VIDEO_SECONDS,
    )


def _caption_seconds(runner: Runner, row: Row) -> float:
    bank, first = runner.bank, max(each.batch_size for each in row.captioners.values())
    due = [path for path in row.paths(row.items) if bank.is_due(path, [row])]

    def write(paths: Sequence[str]) -> None:
        bank.fill({path: [row] for path in paths}, lambda _: None)

    return _remaining_seconds(runner.clock, due, write, first, _VIDEO_SECONDS)


def _text_seconds(runner: Runner, row: Row, predictor: Predictor) -> float:
    encoder, answers = predictor.encoder, row.found.split.answers
    if row.task.kind != "qa":
        texts = encoder.missing_texts(predictor.texts(row.items))
        return _remaining_seconds(
            runner.clock, texts, lambda batch: encoder.text_vectors(batch, runner.progress), 16
        )
    leads = list(predictor.open_questions(row.items))
    if not leads:
        return 0.0
    # These vectors are not kept. A padded tower takes too long over all of a question's answers.
    some = (
        answers
        if isinstance(encoder.text_encoder, PackedTextEncoder)
        else answers[: encoder.text_encoder.batch_size]
    )
    stand_ins = _ready(runner, row, [])[:1]

    def answer(batch: Sequence[str]) -> None:
        for texts in encoder.text_encoder.embed_answers(batch, some):
            if stand_ins:
                predictor.rank_answers(stand_ins, texts)

    return _time_batches(runner.clock, leads, answer, 1)[0] * len(leads) * len(answers) / len(some)


def _scoring_seconds(runner: Runner, row: Row) -> float:
    def seconds(items: Sequence[TaskItem]) -> float:
        start = runner.clock.worked
        runner.try_scoring(row, items)
        return runner.clock.worked - start

    if not (items := _ready(runner, row, runner.predictors(row))):
        return 0.0
    first = seconds(items)  # in which METEOR does the work that it then remembers
    once, many = seconds(items), seconds(items * _REPEATS)
    each = max(many - once, 0) / (_REPEATS - 1) + (max(first - once, 0) if row.captioners else 0)
    return once + each / len(items) * (len(row.items) - len(items))


def _ready(runner: Runner, row: Row, predictors: Sequence[Predictor]) -> list[TaskItem]:
    """Return some items whose videos have been read, and whose texts these predictors have."""
    return [
        item
        for item in filter(row.is_answerable, row.items[:_SCORED_SAMPLE])
        if not runner.bank.is_due(row.path(item), [row])
        and row.path(item) not in runner.bank.failed
        and all(each.is_ready(item) for each in predictors)
    ]


def _remaining_seconds(
    clock: Clock,
    units: Sequence[T],
    work: Callable[[Sequence[T]], object],
    first: int,
    enough_seconds: float = _TEXT_SECONDS,
) -> float:
    rate, done = _time_batches(clock, units, work, first, enough_seconds)
    return rate * (len(units) - done)


def _time_batches(
    clock: Clock,
    units: Sequence[T],
    work: Callable[[Sequence[T]], object],
    count: int,
    enough_seconds: float = _TEXT_SECONDS,
) -> tuple[float, int]:
    """Double the batch until it is long enough. Return its time a unit, and the units done."""
    done, seconds, batch = 0, 0.0, units[:1]
    while done < len(units) and seconds < enough_seconds:
        batch, start = units[done : done + count], clock.worked
        work(batch)
        done, count, seconds = done + len(batch), 2 * count, clock.worked - start
    return seconds / max(len(batch), 1), done
