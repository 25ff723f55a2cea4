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
from reelvec.evals.video import Suite
from reelvec.evals.video.report_tables import remarks
from reelvec.evals.video.reports import folder
from reelvec.evals.video.reports.folder import NAMES, check_folder, publish
from reelvec.evals.video.reports.names import Names


def test_no_file_of_a_report_says_where_anything_lies(run, made, tiny, tmp_path):
    home = tmp_path / "ann smith"
    data = shutil.copytree(made.root, home / "our sets")
    shutil.copy(next(data.rglob("v_1.avi")), data / "UCF-101/v_2.avi")
    next(data.rglob("v_0.avi")).write_text("not a video")
    (data / "msvd/test_qa.json").write_text("[{")
    shutil.rmtree(data / "hmdb51")
    broken = shutil.copytree(tiny, home / "runs/2/best")
    (broken / "model.safetensors").write_text("cut short")
    (home / "runs/1").mkdir()
    (home / "runs/1/best").symlink_to(tiny)
    rows = [f"{video},text {n}" for n, video in enumerate([*made.sample, home / "my clips/x.mp4"])]
    rows += [f"file://{home}/y.mp4,a", "https://smith:key@host.invalid/my clips/z.mp4,b"]
    (home / "own.csv").write_text("\n".join(["video,caption", *rows]))
    (home / "lost.csv").write_text("video,caption\nx.mp4,a")
    models = [str(home / "runs/1/best"), str(broken), str(home / "gone"), f"slip:{home}/a b.pt"]
    asked = {"data": data, "datasets": [home / "own.csv", home / "lost.csv"], "frames": [1]}
    result = run("ucf101", "hmdb51", "msvd-qa", models=models, **asked)
    assert result.failed[0]["path"].startswith(str(data))
    for name in NAMES:
        text = (result.out / name).read_text()
        assert not [word for word in ("smith", "our sets", "my clips", "pytest") if word in text]
    shared = json.loads((result.out / "results.json").read_text())
    assert [line["model"] for line in shared["rows"][:4]] == ["1/best", "2/best", "gone", "a b.pt"]
    assert shared["damaged"][0].startswith("cannot read DATA/msvd/test_qa.json")
    page = (result.out / "report.html").read_text()
    assert "/v_0: " in page and "image/jpeg" not in page and "text 1" not in page
    assert "href=" not in page and page.count("src=") == page.count('src="data:') == 1


def test_a_path_that_a_library_quotes_keeps_only_its_last_part():
    error = FileNotFoundError(2, "No such file", "/Volumes/Ann Smith/hub/config.json")
    assert Names(Suite(data=Path("data")), []).text(str(error)).endswith(": 'config.json'")


def test_datasets_that_are_not_there_share_one_remark(run, made, tmp_path):
    data = shutil.copytree(made.root / "UCF-101", tmp_path / "data/UCF-101").parent
    (data / "didemo").mkdir()
    (data / "didemo/test_data.json").write_text("[{")
    asked = "ucf101", "didemo-retrieval", "k700", "msvd-qa"
    *_, damaged, absent = found = remarks(vars(run(*asked, data=data, frames=[1])))
    assert len(found) == 3 and "not valid JSON" in damaged
    assert absent.startswith("k700, msvd-qa: not run")
    assert "cvdfoundation" in "".join(remarks(vars(run(*asked, data=data, dry_run=True))))


def test_names_stay_text_in_every_report(run, made, tmp_path):
    root = tmp_path / os.fsdecode("=A1|<b>猫".encode() + b"\xff\x01")
    for n, name in enumerate(["<script>x", "$x^$ *y*"] * 2):
        (root / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(made.sample[0], root / name / os.fsdecode(b"-[%d] \xfe.mp4" % n))
    result = run(data=None, datasets=[root], store=root / ".store")
    assert result.rows[0]["scored"] == 4
    page, misses = ((result.out / name).read_text() for name in ("report.html", "misses.html"))
    assert "<script" not in misses and "&lt;script&gt;x" in misses and "image/jpeg" in misses
    assert "<b>" not in page and "&lt;b&gt;猫" in page
    chart = ElementTree.fromstring(b64decode(page.split("base64,")[1].split('"')[0]))
    assert "=A1|<b>猫" in chart.itertext()
    assert r"=A1\|\<b\>" in (result.out / "results.md").read_text()
    with (result.out / "results.csv").open(encoding="utf-8-sig") as file:
        assert {row["task"] for row in csv.DictReader(file)} == {"'=A1|<b>猫\\udcff\x01"}


def test_missing_videos_are_named_and_an_earlier_report_is_kept(run):
    first = run("k700")
    assert first.missing["k700"][0] == "gone0_000000_000010"
    assert "6 of its videos are missing, such as gone0" in (first.out / "results.csv").read_text()
    before = contents(first.out)
    assert not run("k700", dry_run=True).saved and contents(first.out) == before
    second = run("k700", limit=1)
    assert len(second.predictions) == 1 and contents(Path(second.earlier)) == before


def test_someone_elses_files_are_not_replaced(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.csv").write_text("mine")
    with pytest.raises(InputError, match="is not a report"):
        run("ucf101")


def contents(out):
    return {name: (out / name).read_bytes() for name in NAMES if (out / name).exists()}


def report(word):
    return dict.fromkeys(NAMES, (f'"reelvec": {word}',))


def test_a_stop_at_any_step_mixes_no_reports_and_loses_none(tmp_path, monkeypatch):
    def stopping(call):
        def step(*arguments, **options):
            if next(steps) == last:
                raise OSError(28, "No space left on device")
            return call(*arguments, **options)

        return step

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for last in count():
        check_folder(out := tmp_path / str(last))
        publish(out, report("old"))
        old, steps = contents(out), count()
        with monkeypatch.context() as patch:
            for owner, name in ((Path, "rename"), (Path, "unlink"), (folder, "replace_file")):
                patch.setattr(owner, name, stopping(getattr(owner, name)))
            try:
                publish(out, report("new"))
                break
            except ReelvecError as error:
                assert "No space left" in str(error)
        left = contents(out)
        assert len(set(left.values())) <= 1
        assert "results.json" not in left or len(left) == len(NAMES)
        check_folder(out)
        publish(out, report("next"))
        assert list(contents(out).values()) == [b'"reelvec": next'] * len(NAMES)
        assert old in map(contents, out.glob("earlier/*"))
    assert last > 3 * len(NAMES)
