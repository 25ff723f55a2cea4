"""Estimate each row's time by doing a little of its work, which is kept."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from reelvec.evals.video.clock import Clock
from reelvec.evals.video.predict import Predictor
from reelvec.evals.video.row import Row
from reelvec.evals.video.runner import Runner
from reelvec.machine import usable_cores

T = TypeVar("T")
_VIDEO_SECONDS, _TEXT_SECONDS = 2.0, 0.5  # a timed batch takes at least this
_SCORED_SAMPLE = 64


def estimate(runner: Runner, rows: Sequence[Row]) -> None:
    """Set `estimated_seconds`. A video counts for the first row that wants it, as in a real run."""
    counted: set[str] = set()
    for row in rows:
        due = [pair for pair in runner.due(row, row.items).items() if pair[0] not in counted]
        counted.update(path for path, _ in due)
        first, warm_up = usable_cores(), not runner.bank.videos_decoded
        if due and warm_up:  # which starts the decoder processes
            runner.bank.fill(dict(due[:first]), lambda _: None)
            due = due[first:] or due
        row.estimated_seconds = _remaining_seconds(
            runner.clock,
            [pair for pair in due if runner.bank.is_due(*pair)],
            lambda batch: runner.bank.fill(dict(batch), lambda _: None),
            first,
            _VIDEO_SECONDS,
        )
        for predictor in runner.predictors(row):
            row.estimated_seconds += _text_seconds(runner, row, predictor)
            row.estimated_seconds += _scoring_seconds(runner, row, predictor)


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
    some = answers if encoder.text_encoder.causal else answers[: encoder.text_encoder.batch_size]
    rate, _ = _time_batches(
        runner.clock,
        leads,
        lambda batch: all(1 for _ in encoder.text_encoder.embed_answers(batch, some)),
        1,
    )
    return rate * len(leads) * len(answers) / len(some)


def _scoring_seconds(runner: Runner, row: Row, predictor: Predictor) -> float:
    """Reading the frame vectors back is most of it."""
    bank, paths = runner.bank, row.paths(row.items)
    ready = [path for path in paths[:_SCORED_SAMPLE] if path not in bank.failed]
    ready = [path for path in ready if not bank.is_due(path, [row])]
    start = runner.clock.worked
    for path in ready:
        for sampling in row.samplings:
            bank.frames(predictor.encoder, path, sampling).astype("f4").mean(axis=0)
    reads = len(paths) if row.task.kind == "retrieval" else len(row.items)
    return (runner.clock.worked - start) / max(len(ready), 1) * reads * len(row.options)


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
