import json
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reelvec import InputError, read_frames
from reelvec.evals.video import Suite, evaluate, lineup
from reelvec.evals.video.bank import Bank
from reelvec.evals.video.datasets import catalogue
from reelvec.evals.video.suite import parse_duration
from reelvec.evals.video.tasks import TASKS
from reelvec.media.decoder import Decoder
from reelvec.media.writing import write_video
from reelvec.models import names
from reelvec.runtimes.text import TextEncoder
from support.clips import write_clip
from support.commands import cli, cli_json
from support.plain_suite import unit

NOTHING = {"videos_decoded": 0, "frames_encoded": 0, "texts_encoded": 0, "captions_written": 0}


def work(result):
    return {name: result.work[name] for name in NOTHING}


def column(result, task, name, option=None):
    rows = [p for p in result.predictions if (p["task"], p["option"]) == (task, option)]
    return [row[name] for row in rows if row["prediction"] is not None]


def test_all_14_rows_get_their_known_scores_and_a_second_run_costs_nothing(run, made, tiny, blip2):
    result = run(models=[tiny, blip2])
    assert list(result.lines) == list(TASKS)
    for task, want in made.predictions.items():
        line = result.lines[task]
        assert line["metrics"][line["headline"]] == 0.75, task
        got = (
            name.lower().replace("_", "").replace(" ", "")
            for name in column(result, task, "prediction")
        )
        assert sorted(got) == [name.replace(" ", "") for name in want], task
    for task, ranks in made.ranks.items():
        metrics = result.lines[task]["metrics"]
        assert sorted(column(result, task, "rank")) == ranks, task
        assert 0 < metrics["r1"] == np.mean(np.array(ranks) == 1) < 1
        assert metrics["median_rank"] == np.median(ranks)
    for task, (captions, _) in made.captions.items():
        lengths = [len(caption.split()) for caption in captions]
        assert sorted(column(result, task, "prediction")) == sorted(captions)
        assert result.lines[task]["metrics"]["bleu1"] == pytest.approx(
            sum(lengths[:3]) / sum(lengths)
        )
    assert len(made.predictions) + len(made.ranks) + len(made.captions) == 14

    qa, k700 = result.lines["msvd-qa"], result.lines["k700"]
    assert (qa["listed"], qa["in_vocabulary"], qa["metrics"]["accuracy"]) == (5, 4, 0.6)
    assert qa["baselines"]["chance"]["accuracy_in_vocabulary"] == pytest.approx(1 / 6)
    assert (k700["listed"], k700["scored"], k700["complete"]) == (10, 4, False)
    again = run(models=[tiny, blip2])
    assert work(again) == NOTHING
    assert again.predictions == result.predictions


def test_a_video_is_decoded_once_for_all_models_rows_and_counts(
    run, tiny, other_tiny, blip2, monkeypatch
):
    decoded, decode = [], Decoder.decode
    monkeypatch.setattr(
        Decoder, "decode", lambda d, p, *rest: decoded.append(p) or decode(d, p, *rest)
    )
    monkeypatch.setattr("reelvec.evals.video.reports.misses._thumbnail", lambda *_: "")
    tasks = [name for name in TASKS if name.startswith("msvd")]
    result = run(*tasks, models=[tiny, other_tiny, blip2], frames=[1, 2, 3])
    assert len(decoded) == len(set(decoded)) == 4
    assert result.work["frames_encoded"] == 2 * 4 * 5  # one frame and three share the middle one
    assert result.work["captions_written"] == 3 * 4
    assert len(result.rows) == (2 + 2 + 1) * 3
    assert "Score by frame count" in (result.out / "report.html").read_text()
    assert run("msvd-qa", frames=[3, 5]).work["frames_encoded"] == 4 * 2


def test_python_takes_texts_for_paths_and_one_name_for_a_list(made, tiny, tmp_path):
    suite = Suite(str(made.root), "ucf101", models=Path(tiny), frames=[1], store=str(tmp_path))
    assert evaluate(suite, str(tmp_path / "out"))["rows"][0]["scored"] == 4
    assert Suite(datasets="clips").datasets == [Path("clips")]


def test_a_repeated_question_is_encoded_once(run):
    assert run("msvd-qa").work["texts_encoded"] == 3 * 6


def test_a_stopped_run_resumes(run, monkeypatch, tmp_path):
    want, keep = run("ucf101", "tgif-action", store=tmp_path / "other"), Bank._keep

    def stop_in_the_second_row(bank, *rest):
        keep(bank, *rest)
        if bank.videos_decoded > 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Bank, "_keep", stop_in_the_second_row)
        stopped = run("ucf101", "tgif-action")
    assert (stopped.interrupted, [line["scored"] for line in stopped.rows]) == (True, [4, 0])
    resumed = run("ucf101", "tgif-action")
    assert resumed.predictions == want.predictions
    assert (
        stopped.work["frames_encoded"] + resumed.work["frames_encoded"]
        == want.work["frames_encoded"]
    )


def test_a_sample_is_seeded_extended_and_never_set_against_the_paper(run, tiny, monkeypatch):
    monkeypatch.setitem(names.ALIASES, "clip", tiny)
    [cut] = run("hmdb51", models=["clip"]).rows
    assert (cut["paper"], cut["notes"]) == (None, ["its list has 4 items, and the usual one 1,530"])
    monkeypatch.setattr(catalogue, "_USUAL_ITEMS", {"ucf101": [4], "msvd-retrieval": [8]})
    small, whole = (run("ucf101", "msvd-retrieval", models=["CLIP"], limit=n) for n in (3, None))
    assert column(small, "ucf101", "video") == column(whole, "ucf101", "video")[:3]
    assert whole.work["videos_decoded"] <= 2
    assert [line["paper"] for line in small.rows] == [None, None]
    assert "partial gallery of 3 of 4" in small.lines["msvd-retrieval"]["notes"][0]
    assert [line["paper"] for line in whole.rows] == [{"accuracy": 0.636}, {"r1": 0.442}]
    assert run("ucf101", models=["clip"], frames=[4]).rows[0]["paper"] is None
    orders = {tuple(column(run("ucf101", seed=seed), "ucf101", "video")) for seed in range(3)}
    assert len(orders) > 1


def test_a_named_backend_takes_no_others_vectors(run):
    first = run("ucf101").work["frames_encoded"]
    assert run("ucf101", device="cpu").work["frames_encoded"] == 0
    assert run("ucf101", runtime="torch").work["frames_encoded"] == first


def test_identical_videos_tie_against_the_model(run, made, tmp_path):
    for name in "ab":
        shutil.copy(made.sample[0], tmp_path / f"{name}.mp4")
    (tmp_path / "own.csv").write_text("video,caption\na.mp4,red\nb.mp4,red too\n./b.mp4,and so")
    result = run(data=None, datasets=[tmp_path / "own.csv"], options=["dual-softmax", "query-pool"])
    assert {prediction["rank"] for prediction in result.predictions} == {2}
    assert "no captioner was named" in result.lines["own-caption"]["notes"]
    assert not result.lines["own-retrieval"]["notes"]


def test_answers_that_the_model_cannot_tell_apart_tie_against_it(run, made, tmp_path):
    (tmp_path / "own.csv").write_text(f"video,answer,option1,option2\n{made.sample[0]},Cat,Cat,cat")
    assert run(data=None, datasets=[tmp_path / "own.csv"]).rows[0]["metrics"]["accuracy"] == 0


def test_options_are_reported_apart_and_match_their_definitions(run, made, tmp_path):
    paths, texts = [tmp_path / f"{n}.mp4" for n in range(8)], list("abcdefgh")
    for n, path in enumerate(paths):  # at the model's own size, and with unlike frames
        colours = np.random.default_rng(n).integers(0, 256, (3, 3)).tolist()
        write_video(path, (Image.new("RGB", (32, 32), tuple(colour)) for colour in colours), 1)
    rows = (f"{path.name},{text * 3}" for path, text in zip(paths, texts, strict=True))
    (tmp_path / "own.csv").write_text("\n".join(["video,caption", *rows]))
    options = ["frame-norm", "query-pool", "dual-softmax"]
    result = run(data=None, datasets=[tmp_path / "own.csv"], options=options, frames=[3])
    reference = made.plain.reference
    frames = np.array([[reference.video([f]) for f in read_frames(p, 3).pixels] for p in paths])
    queries = unit(reference.texts([text * 3 for text in texts])).astype(float)
    plain, weights = queries @ unit(frames.mean(1)).T, np.exp(unit(frames) @ queries.T / 0.1)
    pooled = unit(np.einsum("vfq,vfd->qvd", weights, unit(frames)))
    for option, scores in {
        "frame-norm": queries @ unit(unit(frames).mean(1)).T,
        "query-pool": np.einsum("qvd,qd->qv", pooled, queries),
        "dual-softmax": plain * np.exp(100 * plain) / np.exp(100 * plain).sum(0),
    }.items():
        got = (column(result, "own-retrieval", name, option) for name in ("video", "rank"))
        ranks = dict(zip(*got, strict=True))
        for n, row in enumerate(scores):  # stored vectors are fp16, so a near tie goes either way
            slack = abs(row[n]) * 0.01 if option == "dual-softmax" else 1e-4
            assert (row > row[n] + slack).sum() < ranks[f"{n}.mp4"] <= (row >= row[n] - slack).sum()
    _, before, after, _ = (result.out / "results.md").read_text().split("## ")
    assert "query-pool" in after and "query-pool" not in before


def test_descriptions_and_ensembles_change_the_classes(run, made, tmp_path):
    classes = ["blue", "cat", "man", "running fast", "x", "zebra"]
    (tmp_path / "d.json").write_text(json.dumps({c.upper(): [c[::-1] * 5] for c in classes}))
    result = run("k700", descriptions=tmp_path / "d.json", options=["ensemble"], frames=[2])
    assert [line["option"] for line in result.rows] == [None, "ensemble", "descriptions"]
    texts = [[f"a video of a person doing {c}", c[::-1] * 5] for c in classes]
    means = unit(np.array([unit(made.plain.reference.texts(pair)).mean(0) for pair in texts]))
    want = [classes[(means @ made.plain.video(str(p), 2)).argmax()] for p in made.sample]
    assert sorted(column(result, "k700", "prediction", "descriptions")) == sorted(want)
    assert result.work["texts_encoded"] == 6 * 9
    (tmp_path / "d.json").write_text(json.dumps(dict.fromkeys(classes[1:], "a text")))
    with pytest.raises(InputError, match="lack 1 classes, such as 'blue'"):
        run("k700", descriptions=tmp_path / "d.json")


def test_bad_files_and_models_cost_only_themselves(made, tiny, tmp_path):
    data = shutil.copytree(made.root, tmp_path / "data")
    next(data.rglob("v_0.avi")).write_text("not a video")
    (data / "msvd/test_qa.json").write_text("[{")
    shutil.rmtree(data / "hmdb51")
    words = ["eval", "video", "--data", data, "--store", tmp_path / "store", "-o", tmp_path / "out"]
    tasks = ["--task", "ucf101", "msvd-qa,hmdb51"]
    report = cli_json(*words, *tasks, "--model", tiny, "slip", "--frames", 2, status=3)
    lines = {(line["task"], line["model"]): line for line in report["rows"]}
    assert (lines["ucf101", tiny]["scored"], len(report["failed"])) == (3, 1)
    assert "facebookresearch/SLIP" in lines["ucf101", "slip"]["problem"]
    assert "test_qa.json: it is not valid JSON" in lines["msvd-qa", tiny]["problem"]
    assert "serre-lab" in lines["hmdb51", tiny]["problem"]
    assert "nothing was scored" in cli(*words, "--task", "hmdb51", status=1).stderr


def test_a_dry_run_lists_every_row_and_loads_nothing_without_videos(
    run, made, tmp_path, monkeypatch
):
    lines = run("ucf101", "msvd-qa", dry_run=True).lines
    assert [line["scored"] for line in lines.values()] == [0, 0]
    assert all(line["estimated_seconds"] is not None for line in lines.values())
    videos = shutil.ignore_patterns("*.mp4", "*.avi", "*.gif", "*.")
    data = shutil.copytree(made.root, tmp_path / "data", ignore=videos)
    monkeypatch.setattr(lineup, "_with_checkpoint", lambda *_: pytest.fail("a model was opened"))
    lines = run(data=data, models=[], dry_run=True).lines
    assert list(lines) == list(TASKS)
    assert all(
        line["listed"] and "none of its videos" in line["problem"] for line in lines.values()
    )


def test_a_budget_is_shared_out_and_a_later_run_goes_further(run, tmp_path, monkeypatch):
    """On a fake clock, a video of the first row takes 1 s and one of the second 4 s."""
    for n in range(60):
        write_clip(tmp_path / ("quick", "slow")[n % 2] / "ab"[n // 2 % 2] / f"{n}.mp4", n, frames=2)
    now, keep = [0.0], Bank._keep

    def keep_slowly(bank, update):
        now[0] += sum(4 if "/slow/" in job.path else 1 for job in update.finished)
        keep(bank, update)

    monkeypatch.setattr(Bank, "_keep", keep_slowly)
    monkeypatch.setattr("reelvec.evals.video.clock.time", replace_clock(lambda: now[0]))
    asked = {"data": None, "datasets": [tmp_path / "quick", tmp_path / "slow"], "frames": [1]}
    first, second = (run(**asked, budget_seconds=40) for _ in range(2))
    assert 30 <= first.work["seconds"] <= 44
    quick, slow = (line["scored"] for line in first.rows)
    assert quick >= 2.5 * slow >= 7.5
    assert second.rows[1]["scored"] >= 2 * slow - 1
    assert column(second, "slow", "video")[:slow] == column(first, "slow", "video")
    estimate = run(**asked, dry_run=True, store=tmp_path / "new").rows
    real = run(**asked, store=tmp_path / "new").rows
    assert [line["estimated_seconds"] for line in estimate] == [line["seconds"] for line in real]


def test_a_row_goes_on_after_its_classes_have_used_up_its_first_share(run, monkeypatch):
    """On a fake clock, a class takes 1 s. Its six are more than a share, and within the budget."""
    now, embed = [0.0], TextEncoder.embed

    def embed_slowly(encoder, texts, *rest):
        now[0] += sum("person doing" in text for text in texts)
        return embed(encoder, texts, *rest)

    monkeypatch.setattr(TextEncoder, "embed", embed_slowly)
    monkeypatch.setattr("reelvec.evals.video.clock.time", replace_clock(lambda: now[0]))
    result = run("ucf101", "msrvtt-mc", frames=[1], budget_seconds=10)
    assert ([line["scored"] for line in result.rows], now) == ([4, 4], [6])


def replace_clock(monotonic):
    return type("Time", (), vars(time) | {"monotonic": staticmethod(monotonic)})


def test_a_captioner_that_fails_costs_only_its_own_lines(run, tiny, blip2, tmp_path):
    broken = shutil.copytree(blip2, tmp_path / "broken")
    (broken / "model.safetensors").write_text("cut short")
    result = run("msrvtt-mc", "msrvtt-caption", models=[tiny, str(broken), blip2], frames=[1])
    assert [line["scored"] for line in result.rows] == [4, 4, 0]
    assert "cannot load model" in result.rows[2]["problem"]


def test_a_model_of_another_family_is_not_replaced_by_the_default(run, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "siglip2"}')
    [line] = run("ucf101", models=[str(tmp_path)]).rows
    assert (line["scored"], "of type siglip2" in line["problem"]) == (0, True)


def test_didemo_samples_only_what_was_described():
    from reelvec.media.sampling import Sampling, Timeline

    timeline, task = Timeline(np.arange(90) * 10**6, 90 * 10**6), TASKS["didemo-retrieval"]
    [window] = replace(Sampling(3), until_us=task.until_us).windows(timeline)
    assert window.times_us == (5 * 10**6, 15 * 10**6, 25 * 10**6)


def test_budgets_need_units():
    assert [parse_duration(text) for text in ("2h", "1H 30min", "90 s", "0.5 hours")] == [
        7200,
        5400,
        90,
        1800,
    ]
    with pytest.raises(InputError, match="give it units"):
        parse_duration("2")
