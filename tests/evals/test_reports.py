"""A report's files: what they show, what they hide, and how they replace earlier ones."""

import csv
import json
import os
import shutil
from base64 import b64decode
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

import pytest

from reelvec import InputError, ReelvecError
from reelvec.evals.video import Suite, report_files
from reelvec.evals.video.report_files import (
    REPORT_FILES,
    PathHider,
    check_report_folder,
    publish_files,
)
from reelvec.evals.video.report_tables import remarks


def read_files(out):
    return {name: (out / name).read_bytes() for name in REPORT_FILES if (out / name).exists()}


def spoilt_copy(root, folder):
    """Copy the datasets, with a fault of each kind whose message names a path."""
    data = shutil.copytree(root, folder)
    shutil.copy(next(data.rglob("v_1.avi")), data / "UCF-101/v_2.avi")
    next(data.rglob("v_0.avi")).write_text("not a video")
    (data / "msvd/test_qa.json").write_text("[{")
    shutil.rmtree(data / "hmdb51")
    return data


def models_named_by_path(model, home):
    """Return a sound model, a damaged one, a missing folder and a missing checkpoint."""
    damaged = shutil.copytree(model, home / "runs/2/best")
    (damaged / "model.safetensors").write_text("cut short")
    sound = home / "runs/1/best"
    sound.parent.mkdir()
    sound.symlink_to(model)
    return [str(sound), str(damaged), str(home / "gone"), f"slip:{home}/a b.pt"]


def tables_of_paths(clips, home):
    """Return a table of absolute paths and URLs, and one whose only video is missing."""
    videos = [
        *clips,
        home / "my clips/x.mp4",
        f"file://{home}/y.mp4",
        "https://smith:key@host.invalid/my clips/z.mp4",
    ]
    rows = [f"{video},text {number}" for number, video in enumerate(videos)]
    (home / "mine.csv").write_text("\n".join(["video,caption", *rows]))
    (home / "lost.csv").write_text("video,caption\nx.mp4,a")
    return [home / "mine.csv", home / "lost.csv"]


@pytest.mark.slow
def test_no_file_of_a_report_says_where_anything_lies(run, known, tiny, tmp_path):
    home = tmp_path / "ann smith"
    data = spoilt_copy(known.root, home / "our sets")
    result = run(
        "ucf101",
        "hmdb51",
        "msvd-qa",
        data=data,
        datasets=tables_of_paths(known.clips, home),
        models=models_named_by_path(tiny, home),
        frames=[1],
        with_pictures=True,
    )

    assert result.report.failed[0].path.startswith(str(data))  # Python gets the full paths
    for name in REPORT_FILES:
        for word in ("smith", "our sets", "my clips", "pytest"):
            assert word not in result.read(name), name
    shared = json.loads(result.read("results.json"))
    assert [line["model"] for line in shared["rows"][:4]] == ["1/best", "2/best", "gone", "a b.pt"]
    assert shared["damaged"][0].startswith("cannot read DATA/msvd/test_qa.json")

    page = result.read("report.html")
    assert "/v_0: " in page
    assert "image/jpeg" not in page
    assert "text 1" not in page
    assert "href=" not in page
    assert page.count("src=") == 1
    assert page.count('src="data:') == 1


def test_a_path_that_a_library_quotes_keeps_only_its_last_part():
    error = FileNotFoundError(2, "No such file", "/Volumes/Ann Smith/hub/config.json")
    hider = PathHider(Suite(data=Path("data")), results=[])
    assert hider.hide_in_text(str(error)).endswith(": 'config.json'")


def test_datasets_that_are_not_there_share_one_remark(run, known, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(known.root / "UCF-101", data / "UCF-101")
    (data / "didemo").mkdir()
    (data / "didemo/test_data.json").write_text("[{")
    tasks = "ucf101", "didemo-retrieval", "k700", "msvd-qa"

    _, damaged, absent = remarks(run(*tasks, data=data, frames=[1]).report)
    assert "not valid JSON" in damaged
    assert absent.startswith("k700, msvd-qa: not run")

    dry_run = run(*tasks, data=data, frames=[1], dry_run=True)
    assert "cvdfoundation" in "".join(remarks(dry_run.report))


def test_several_frame_counts_give_a_curve(run):
    result = run("ucf101", frames=[1, 2], with_pictures=True)
    assert "Score by frame count" in result.read("report.html")


def test_names_stay_text_in_every_file(run_user_datasets, known, tmp_path):
    root = tmp_path / os.fsdecode("=A1|<b>猫".encode() + b"\xff\x01")
    for number, class_name in enumerate(["<script>x", "$x^$ *y*"] * 2):
        (root / class_name).mkdir(parents=True, exist_ok=True)
        shutil.copy(known.clips[0], root / class_name / os.fsdecode(b"-[%d] \xfe.mp4" % number))
    result = run_user_datasets(root, store=root / ".store", frames=[1], with_pictures=True)
    assert result.rows[0].scored == 4

    misses = result.read("misses.html")
    assert "<script" not in misses
    assert "&lt;script&gt;x" in misses
    assert "image/jpeg" in misses

    page = result.read("report.html")
    assert "<b>" not in page
    assert "&lt;b&gt;猫" in page
    _, _, from_the_chart_on = page.partition("base64,")
    chart, _, _ = from_the_chart_on.partition('"')
    assert "=A1|<b>猫" in ElementTree.fromstring(b64decode(chart)).itertext()

    assert r"=A1\|\<b\>" in result.read("results.md")
    with (result.out / "results.csv").open(encoding="utf-8-sig") as file:
        assert {row["task"] for row in csv.DictReader(file)} == {"'=A1|<b>猫\\udcff\x01"}


def test_missing_videos_are_named(run):
    result = run("k700", frames=[1])
    assert result.report.missing["k700"][0] == "gone0_000000_000010"
    assert "6 of its videos are missing, such as gone0" in result.read("results.csv")


def test_an_earlier_report_is_kept(run):
    first = run("k700", frames=[1])
    first_files = read_files(first.out)

    dry_run = run("k700", frames=[1], dry_run=True)
    assert not dry_run.returned["saved"]
    assert read_files(first.out) == first_files

    second = run("k700", frames=[1], limit=1)
    assert len(second.predictions) == 1
    assert read_files(Path(second.returned["earlier"])) == first_files


def test_someone_elses_files_are_not_replaced(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.csv").write_text("mine")
    with pytest.raises(InputError, match="is not a report"):
        run("ucf101")


def publish_word(out, word):
    """Publish a report whose every file holds just this word, and the mark of a report."""
    publish_files(out, {name: [f'"reelvec": {word}'] for name in REPORT_FILES})


def publish_on_filling_disk(out, word, sound_steps):
    """Publish on a disk that fails after some file operations. Return whether that was enough."""
    steps = count()

    def failing_in_time(operation):
        def step(*arguments, **options):
            if next(steps) == sound_steps:
                raise OSError(28, "No space left on device")
            return operation(*arguments, **options)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((Path, "rename"), (Path, "unlink"), (report_files, "replace_file")):
            patch.setattr(owner, name, failing_in_time(getattr(owner, name)))
        try:
            publish_word(out, word)
        except ReelvecError as error:
            assert "No space left" in str(error)
            return False
    return True


def test_a_stop_at_any_step_mixes_no_reports_and_loses_none(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for sound_steps in count():
        out = tmp_path / str(sound_steps)
        check_report_folder(out)
        publish_word(out, "old")
        old_files = read_files(out)
        if publish_on_filling_disk(out, "new", sound_steps):
            break

        files_left = read_files(out)
        assert len(set(files_left.values())) <= 1
        if "results.json" in files_left:
            assert len(files_left) == len(REPORT_FILES)

        check_report_folder(out)
        publish_word(out, "next")
        assert read_files(out) == dict.fromkeys(REPORT_FILES, b'"reelvec": next')
        assert old_files in map(read_files, out.glob("earlier/*"))
    assert sound_steps > 3 * len(REPORT_FILES)
