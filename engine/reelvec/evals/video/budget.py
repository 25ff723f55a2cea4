"""Spread a budget evenly over the rows, in steps that are sized from the ones before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reelvec.evals.video.clock import OutOfTime
from reelvec.evals.video.row import Row
from reelvec.evals.video.runner import Runner
from reelvec.progress import Progress

_GROWTH = 4
_FIRST_REACH = 16
_LEAST_SECONDS = 1e-3


@dataclass
class _Pace:
    count: int = 0  # of the last step
    item_seconds: float = 0.0


def run_within_budget(runner: Runner, rows: Sequence[Row]) -> None:
    """Show one bar, of the time: bars for each of the many steps would fill the terminal."""
    progress, runner.progress, shown = runner.progress, Progress(), 0.0
    with progress.stage("Scoring", round(runner.clock.budget_seconds), "s") as advance:
        for _ in _steps(runner, rows):
            advance((elapsed := runner.clock.elapsed) - shown)
            shown = elapsed


def _steps(runner: Runner, rows: Sequence[Row]) -> Iterator[None]:
    """What an earlier run did costs almost nothing, so a later one goes on past it."""
    clock, paces = runner.clock, {row: _Pace() for row in rows}

    def least(row: Row) -> float:
        return paces[row].item_seconds + _scoring_seconds(row, 1)

    def is_waiting(row: Row) -> bool:
        return row.can_run and row.taken < len(row.items) and least(row) < clock.left

    while waiting := list(filter(is_waiting, rows)):
        row = min(waiting, key=lambda row: row.seconds + least(row))
        pace, share, before = paces[row], clock.left / len(waiting), row.seconds
        # Half the share, so that a wrong guess can be mended; more where scoring is dear.
        spare = min(max(share / 2, 4 * row.scoring_seconds), 0.9 * share) - row.scoring_seconds
        per_item = row.scoring_seconds / max(row.taken, 1)
        affordable = int(spare / max(pace.item_seconds + per_item, 1e-6))
        count = max(1, min(_GROWTH * pace.count, affordable, len(row.items) - row.taken))
        # Items that are done already come along, and say nothing of the pace.
        reach = max(
            1, min(max(_FIRST_REACH, _GROWTH * row.taken), int(spare / max(per_item, 1e-6)))
        )
        done = runner.count_done(row, reach)
        step = min(done if done == reach else done + count, len(row.items) - row.taken)
        clock.allow(
            min(max(share, 2 * pace.item_seconds), clock.left - _scoring_seconds(row, step))
        )
        try:
            runner.advance(row, step)
            if done < step:
                seconds = (row.seconds - before - row.scoring_seconds) / count
                paces[row] = _Pace(count, max(seconds, pace.item_seconds / _GROWTH))
        except OutOfTime:
            # Part of the step is stored now. Go on in smaller ones, or in a longer one.
            # A row's start goes on its classes' texts, which say nothing of an item's cost.
            is_starting = row.task.kind == "recognition" and not row.taken
            seconds = 0 if is_starting else (row.seconds - before) / count
            paces[row] = _Pace(
                count // _GROWTH**2, max(seconds, 2 * pace.item_seconds, _LEAST_SECONDS)
            )
        yield


def _scoring_seconds(row: Row, more: int) -> float:
    """Each step scores the whole sample again, and that cannot be cut short."""
    return row.scoring_seconds * (row.taken + more) / max(row.taken, 1)
