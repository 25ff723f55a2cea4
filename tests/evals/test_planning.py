"""From a `Suite` to its tasks' specs. What the user names is either used or refused."""

import numpy as np
import pytest

from reelvec import InputError
from reelvec.evals.video.suite import Suite, parse_duration, plan_tasks
from reelvec.media.sampling import MICROSECONDS, Timeline


def test_no_default_stands_in_for_a_captioner_on_a_qa_task(run, blip2):
    with pytest.raises(InputError, match="cannot do msvd-qa, which needs a dual encoder"):
        run("msvd-qa", models=[blip2])


def test_no_default_stands_in_for_a_dual_encoder_on_a_caption_task(run):
    with pytest.raises(InputError, match="cannot do msvd-caption, which needs a captioner"):
        run("msvd-qa", "msvd-caption")


def test_a_second_model_with_no_task_is_not_dropped(run, tiny, blip2):
    with pytest.raises(InputError, match=f"{blip2} cannot do msvd-qa"):
        run("msvd-qa", models=[tiny, blip2])


def test_an_unknown_model_on_a_caption_task_is_called_unknown(run):
    [line] = run("msvd-caption", models=["nonsense"]).rows
    assert "unknown model 'nonsense'" in line.problem


def test_a_model_of_another_family_is_not_replaced_by_the_default(run, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "siglip2"}')
    [line] = run("ucf101", models=[str(tmp_path)]).rows
    assert line.scored == 0
    assert "of type siglip2" in line.problem


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"options": ["dual-softmax"]}, "dual-softmax is for retrieval rows"),
        ({"answers": 2}, "--answers is for open QA"),
        ({"split": "2"}, "--split is for ucf101 and hmdb51"),
    ],
)
def test_a_setting_that_changes_no_task_is_refused(run, settings, cause):
    with pytest.raises(InputError, match=cause):
        run("msrvtt-mc", **settings)


def test_the_seed_decides_the_order_of_the_items(known):
    def order(seed):
        [spec] = plan_tasks(Suite(known.root, "ucf101", seed=seed))
        return spec.items

    assert order(0) == order(0)
    assert len({order(seed) for seed in range(3)}) > 1


def test_didemo_samples_only_what_was_described(known):
    [spec] = plan_tasks(Suite(known.root, "didemo-retrieval", frames=3))
    [sampling] = spec.samplings
    ninety_seconds = Timeline(np.arange(90) * MICROSECONDS, 90 * MICROSECONDS)
    [window] = sampling.windows(ninety_seconds)
    assert [time_us / MICROSECONDS for time_us in window.times_us] == [5, 15, 25]


@pytest.mark.parametrize(
    ("text", "seconds"), [("2h", 7200), ("1H 30min", 5400), ("90 s", 90), ("0.5 hours", 1800)]
)
def test_a_budget_is_read_in_its_units(text, seconds):
    assert parse_duration(text) == seconds


def test_a_budget_needs_units():
    with pytest.raises(InputError, match="give it units"):
        parse_duration("2")
