"""Budgets and estimates, on a clock that moves only when a test says that work takes time."""

from types import SimpleNamespace

import pytest

from reelvec.evals.video import scheduler
from reelvec.evals.video.models import SuiteModel
from reelvec.evals.video.video_cache import VideoCache
from reelvec.runtimes.captioner import Captioner
from reelvec.runtimes.text import TextEncoder
from support.clips import write_clip


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def spend_on(clock, monkeypatch):
    """A function that makes each call of a method take `seconds(its first argument)`."""

    def spend_on(owner, name, seconds):
        method = getattr(owner, name)

        def timed(self, argument, *rest):
            clock.now += seconds(argument)
            return method(self, argument, *rest)

        monkeypatch.setattr(owner, name, timed)

    return spend_on


@pytest.fixture
def quick_and_slow(spend_on, tmp_path):
    """Two datasets of 30 videos. A video of the first takes 1 s, and one of the second 4 s."""
    datasets = tmp_path / "quick", tmp_path / "slow"
    for seed in range(60):
        class_name = "ab"[seed // 2 % 2]
        write_clip(datasets[seed % 2] / class_name / f"{seed}.mp4", seed, frames=2)

    def seconds(update):
        return sum(4 if "/slow/" in file.path else 1 for file in update.finished)

    spend_on(VideoCache, "_record", seconds)
    return datasets


@pytest.mark.slow
def test_a_budget_is_shared_out_and_a_later_run_goes_further(run_user_datasets, quick_and_slow):
    first = run_user_datasets(*quick_and_slow, frames=[1], budget_seconds=40)
    slow_items = first.line("slow").scored
    assert 30 <= first.work.seconds <= 44
    assert slow_items >= 3
    assert first.line("quick").scored >= 2.5 * slow_items

    second = run_user_datasets(*quick_and_slow, frames=[1], budget_seconds=40)
    assert second.line("slow").scored >= 2 * slow_items - 1
    assert second.column("slow", "video")[:slow_items] == first.column("slow", "video")


@pytest.mark.slow
def test_a_dry_run_estimates_the_time_that_is_left(run_user_datasets, quick_and_slow):
    estimate = run_user_datasets(*quick_and_slow, frames=[1], dry_run=True)
    real = run_user_datasets(*quick_and_slow, frames=[1])
    assert [line.estimated_seconds for line in estimate.rows] == [n.seconds for n in real.rows]


def test_a_task_goes_on_after_its_classes_have_used_up_its_first_share(run, clock, spend_on):
    """A class takes 1 s. The six classes are more than a share, and within the budget."""
    spend_on(TextEncoder, "embed", lambda texts: sum("person doing" in text for text in texts))
    result = run("ucf101", "msrvtt-mc", frames=[1], budget_seconds=10)
    assert [line.scored for line in result.rows] == [4, 4]
    assert clock.now == 6


def test_a_budget_stops_in_the_middle_of_a_questions_answers(run, clock, spend_on, monkeypatch):
    """A text takes 1 s on a padded tower, so a question's six answers do not fit."""

    def padded_tower(model):
        tower = model.encoder.text_encoder()
        tower.batch_size = 1
        return tower

    monkeypatch.setattr(SuiteModel, "text_tower", property(padded_tower))
    spend_on(TextEncoder, "embed", lambda texts: sum("Answer:" in text for text in texts))
    run("msvd-qa", frames=[1], budget_seconds=3)
    assert clock.now == 3


def test_loading_counts_for_the_run_and_for_no_task(run, spend_on):
    spend_on(TextEncoder, "embed", lambda texts: 5 if texts == [""] else 1)
    result = run("ucf101", frames=[1])
    assert result.work.loading_seconds == 5
    assert result.work.seconds == 6
    assert result.line("ucf101").seconds == 1


def test_captions_count_for_their_own_task_whichever_decodes_the_videos(
    run, tiny, blip2, spend_on, without_java
):
    spend_on(Captioner, "write", len)
    result = run("msrvtt-mc", "msrvtt-caption", models=[tiny, blip2], frames=[1])
    assert result.line("msrvtt-mc").seconds == 0
    assert result.line("msrvtt-caption").seconds == 4
