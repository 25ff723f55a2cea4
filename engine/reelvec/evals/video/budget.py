"""Spread a budget evenly over the rows, in steps that are sized from the ones before."""

from collections.abc import Sequence
from dataclasses import dataclass

from reelvec.evals.video.clock import OutOfTime
from reelvec.evals.video.row import Row
from reelvec.evals.video.runner import Runner

_GROWTH = 4
_FIRST_REACH = 256


@dataclass
class _Pace:
    count: int = 0  # of the last step
    item_seconds: float = 0.0


def run_within_budget(runner: Runner, rows: Sequence[Row]) -> None:
    """What an earlier run did costs almost nothing, so a later one goes on past it."""
    clock, paces = runner.clock, {row: _Pace() for row in rows}

    def least(row: Row) -> float:
        return paces[row].item_seconds + row.scoring_seconds

    while waiting := [r for r in rows if r.taken < len(r.items) and least(r) < clock.left]:
        row = min(waiting, key=lambda row: row.seconds + least(row))
        pace, share, before = paces[row], clock.left / len(waiting), row.seconds
        affordable = (share / 2 - row.scoring_seconds) / max(pace.item_seconds, 1e-6)
        count = max(1, min(_GROWTH * pace.count, int(affordable), len(row.items) - row.taken))
        # Items that are done already come along, and say nothing of the pace.
        reach = max(_FIRST_REACH, _GROWTH * row.taken)
        done = runner.count_done(row, reach)
        clock.allow(min(max(share, 2 * pace.item_seconds), clock.left - row.scoring_seconds))
        try:
            runner.advance(row, done if done == reach else done + count)
            if done < reach:
                seconds = (row.seconds - before - row.scoring_seconds) / count
                paces[row] = _Pace(count, max(seconds, pace.item_seconds / _GROWTH))
        except OutOfTime:
            # Part of the step is stored now. Go on in smaller ones, or in a longer one.
            paces[row] = _Pace(count // _GROWTH**2, (row.seconds - before) / count)
