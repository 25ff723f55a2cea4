import itertools
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

from reelvec.evals.statistics import AdditiveMetric, holm, paired_test, share_interval
from reelvec.evals.video.report_tables import verdicts


def compared(ours, theirs, videos=None):
    videos = list(map(str, range(len(ours)) if videos is None else videos))
    return paired_test(AdditiveMetric.of_hits(ours, videos), AdditiveMetric.of_hits(theirs, videos))


@pytest.mark.parametrize(("won", "lost"), [(0, 0), (3, 0), (9, 2), (20, 35)])
def test_with_one_item_a_video_the_test_is_mcnemars(won, lost):
    ours, theirs = [1] * won + [0] * lost + [0, 1] * 20, [0] * won + [1] * lost + [0, 1] * 20
    difference, (low, high), p_value = compared(ours, theirs)
    tail = sum(math.comb(won + lost, n) for n in range(min(won, lost) + 1)) / 2 ** (won + lost)
    assert p_value == pytest.approx(min(2 * tail, 1), rel=0.1)
    assert low < difference == pytest.approx((won - lost) / len(ours))
    assert difference < high


def test_with_several_items_a_video_it_is_the_exact_permutation_test():
    random = np.random.default_rng(1)
    videos = np.repeat(np.arange(12), random.integers(1, 20, 12))
    ours, theirs = (random.random(len(videos)) < share for share in (0.6, 0.45))
    leads = np.bincount(videos, ours * 1.0 - theirs)
    swapped = np.array(list(itertools.product([1, -1], repeat=12))) @ leads
    want = np.mean(abs(swapped) >= abs(leads.sum()))
    assert compared(ours, theirs, videos)[2] == pytest.approx(want, rel=0.1)


@pytest.mark.parametrize("lead", [0.012, 0.025, 0.06, 0.97])
def test_the_interval_covers_a_lead_that_few_videos_show(lead):
    covered = 0
    for won in range(81):
        if (chance := math.comb(80, won) * lead**won * (1 - lead) ** (80 - won)) > 1e-3:
            low, high = compared(np.arange(80) < won, [0] * 80)[1]
            covered += chance * (low <= lead <= high)
    assert covered >= 0.95


def test_a_small_row_leaves_the_mean_of_the_rows_unsure():
    counts = np.vstack([np.ones((5, 2)) / 5, np.ones((500, 2)) / 500])
    rows = replace(AdditiveMetric.of_hits([], list(map(str, range(505)))), counts=counts)
    assert paired_test(rows, rows)[1][1] > 0.1  # one video of the five is that much of the mean


def test_clips_of_one_recording_count_as_one_video(run, made, tiny, other_tiny, tmp_path):
    names = [f"{name}/v_{name}_g01_c0{n}.avi" for name in ("Swing", "Punch") for n in range(4)]
    for name in names:
        (tmp_path / "ucf101" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(made.sample[0], tmp_path / "ucf101" / name)
    (tmp_path / "ucf101/testlist01.txt").write_text("\n".join(names))
    asked = {"data": tmp_path, "frames": [1], "runtime": "onnxruntime"}
    result = run("ucf101", models=[tiny, other_tiny], **asked)
    assert [(line["items"], line["videos"]) for line in result.comparisons] == [(8, 2)]
    assert result.rows[0]["intervals"]["accuracy"] == share_interval([0, 1], ["a", "b"])


def test_many_items_of_a_few_videos_prove_nothing():
    ours, theirs = [1] * 300, [0] * 300
    assert compared(ours, theirs)[2] < 0.001
    _, interval, p_value = compared(ours, theirs, np.arange(300) % 3)
    assert (interval, p_value) == ((-1, 1), pytest.approx(0.25, rel=0.1))


def test_equal_models_are_told_apart_one_time_in_twenty(monkeypatch):
    monkeypatch.setattr("reelvec.evals.statistics._HALVES", 500)
    random, videos = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    results = [
        compared(*(random.random(300) < random.beta(1, 1, 30)[videos] for _ in "ab"), videos)
        for _ in range(400)
    ]
    assert 0.02 <= np.mean([p_value < 0.05 for *_, p_value in results]) <= 0.07
    assert np.mean([low <= 0 <= high for _, (low, high), _ in results]) >= 0.95


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_the_report_says_which_model_is_better(run, made, tiny, other_tiny, tmp_path):
    """The tables' answers are one model's own, on a video where the other disagrees."""
    options = [f"{letter * 3} {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    header = ",".join(["video", "answer", *(f"option{n}" for n in range(1, 27))])

    def table(name, answer, count):
        copies = (shutil.copy(made.sample[0], tmp_path / f"{n}.mp4").name for n in range(count))
        rows = (",".join([video, answer, *options]) for video in copies)
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *rows]))
        return tmp_path / f"{name}.csv"

    asked = {"data": None, "models": [tiny, other_tiny], "frames": [1]}
    asked["runtime"] = "onnxruntime"
    first = run(datasets=[table("probe", options[0], 1)], **asked)
    ours, theirs = (each["prediction"] for each in first.predictions)
    tables = [table("won", ours, 9), table("lost", theirs, 9), table("few", ours, 4)]
    result = run(datasets=tables, **asked)
    found = [(n["task"], n["videos"], n["difference"], n["is_clear"]) for n in result.comparisons]
    assert found[0] == ("the mean of 3 rows", 9, pytest.approx(1 / 3), False)
    assert found[1:] == [("won", 9, 1, True), ("lost", 9, -1, True), ("few", 4, 1, False)]
    assert verdicts(vars(result)) == [
        f"{tiny} is better than {other_tiny} on won. {other_tiny} is better than {tiny} on lost. "
        "There is no clear difference on the mean of 3 rows, few."
    ]
    for name in ("report.html", "results.md"):
        assert "tiny0 is better than other0 on won." in (result.out / name).read_text()

    # Two rows that prove nothing on their own do so together, unless their videos are the same.
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        for name in ("few.csv", *(f"{n}.mp4" for n in range(4))):
            shutil.copy(tmp_path / name, tmp_path / folder / name.replace("few", folder))
    apart = run(datasets=[tmp_path / "one/one.csv", tmp_path / "two/two.csv"], **asked)
    assert [line["is_clear"] for line in apart.comparisons] == [True, False, False]
    same = run(datasets=[tmp_path / "few.csv", table("again", ours, 4)], **asked)
    assert not any(line["is_clear"] for line in same.comparisons)


def test_an_option_is_compared_with_its_own_model(run, tiny):
    result = run("ucf101", options=["frame-norm"], frames=[1])
    [line] = result.comparisons
    assert (line["option"], line["rival"], line["difference"]) == ("frame-norm", tiny, 0)
