"""What a report says of which model is better."""

import shutil
import string

import pytest

from reelvec.evals.statistics import share_interval
from reelvec.evals.video.report_tables import verdicts

OPTIONS = [f"{letter * 3} {letter}" for letter in string.ascii_lowercase]


@pytest.fixture
def write_table(known, tmp_path):
    """A function that writes a multiple-choice table over copies of one clip, with one answer."""

    def write_table(name, answer, video_count):
        table = tmp_path / f"{name}.csv"
        table.parent.mkdir(exist_ok=True)
        rows = [["video", "answer", *(f"option{n}" for n in range(1, len(OPTIONS) + 1))]]
        for number in range(video_count):
            shutil.copy(known.clips[0], table.parent / f"{number}.mp4")
            rows.append([f"{number}.mp4", answer, *OPTIONS])
        table.write_text("\n".join(",".join(row) for row in rows))
        return table

    return write_table


@pytest.fixture
def compare(run_user_datasets, tiny, other_tiny):
    settings = {"models": [tiny, other_tiny], "frames": [1], "runtime": "onnxruntime"}
    return lambda *tables: run_user_datasets(*tables, **settings)


@pytest.fixture
def answers(compare, write_table):
    """The answer of each of the two models for the tables' clip. The two differ."""
    result = compare(write_table("probe", OPTIONS[0], 1))
    return result.column("probe", "prediction")


def test_the_report_says_which_model_is_better(compare, write_table, answers, tiny, other_tiny):
    ours, theirs = answers
    result = compare(
        write_table("won", ours, 9), write_table("lost", theirs, 9), write_table("few", ours, 4)
    )

    comparisons = result.report.comparisons
    assert [each.task for each in comparisons] == ["the mean of 3 rows", "won", "lost", "few"]
    assert [each.videos for each in comparisons] == [9, 9, 9, 4]
    assert [each.difference for each in comparisons] == [pytest.approx(1 / 3), 1, -1, 1]
    assert [each.is_clear for each in comparisons] == [False, True, True, False]
    assert verdicts(result.returned) == [
        f"{tiny} is better than {other_tiny} on won. {other_tiny} is better than {tiny} on lost. "
        "There is no clear difference on the mean of 3 rows, few."
    ]
    our_short_name, their_short_name = dict.fromkeys(result.column("won", "model"))
    shared_verdict = f"{our_short_name} is better than {their_short_name} on won."
    assert shared_verdict in result.read("report.html")
    assert shared_verdict in result.read("results.md")


def test_two_tasks_prove_together_what_neither_does_unless_they_share_their_videos(
    compare, write_table, answers
):
    ours, _ = answers
    apart = compare(write_table("one/one", ours, 4), write_table("two/two", ours, 4))
    assert [each.is_clear for each in apart.report.comparisons] == [True, False, False]
    shared = compare(write_table("one", ours, 4), write_table("two", ours, 4))
    assert [each.is_clear for each in shared.report.comparisons] == [False, False, False]


def test_clips_of_one_recording_count_as_one_video(run, known, tiny, other_tiny, tmp_path):
    names = []
    for class_name in ("Swing", "Punch"):
        (tmp_path / "ucf101" / class_name).mkdir(parents=True)
        names += [f"{class_name}/v_{class_name}_g01_c0{clip}.avi" for clip in range(4)]
    for name in names:
        shutil.copy(known.clips[0], tmp_path / "ucf101" / name)
    (tmp_path / "ucf101/testlist01.txt").write_text("\n".join(names))

    models = [tiny, other_tiny]
    result = run("ucf101", data=tmp_path, models=models, frames=[1], runtime="onnxruntime")
    [comparison] = result.report.comparisons
    assert comparison.items == 8
    assert comparison.videos == 2
    assert result.rows[0].intervals["accuracy"] == share_interval([0, 1], ["a", "b"])


def test_an_option_is_compared_with_its_own_model(run, tiny):
    [comparison] = run("ucf101", options=["frame-norm"], frames=[1]).report.comparisons
    assert comparison.option == "frame-norm"
    assert comparison.rival == tiny
    assert comparison.difference == 0
