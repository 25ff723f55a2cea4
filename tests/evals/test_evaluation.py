"""Whole runs of the suite: their scores, and the work that they share and keep."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from reelvec.evals.video import Suite, evaluate, models, video_cache
from reelvec.evals.video.datasets import catalogue
from reelvec.evals.video.tasks import TASKS
from reelvec.evals.video.video_cache import VideoCache
from reelvec.media import CURRENT_REVISION, FIRST_REVISION
from reelvec.media.decoder import Decoder
from reelvec.models import names


def letters(name):
    """Return a class's name without the case and spacing in which the datasets differ."""
    return name.lower().replace("_", "").replace(" ", "")


def assert_known_accuracies(result, known):
    for task, predictions in known.predictions.items():
        line = result.line(task)
        assert line.metrics[line.headline] == 0.75, task
        predicted = sorted(map(letters, result.column(task, "prediction")))
        assert predicted == list(map(letters, predictions)), task


def assert_known_ranks(result, known):
    for task, ranks in known.ranks.items():
        metrics = result.line(task).metrics
        assert sorted(result.column(task, "rank")) == ranks, task
        assert metrics["r1"] == ranks.count(1) / len(ranks), task
        assert 0 < metrics["r1"] < 1, task
        assert metrics["median_rank"] == np.median(ranks), task


def assert_nothing_was_computed(work):
    assert work.videos_decoded == 0
    assert work.frames_encoded == 0
    assert work.texts_encoded == 0
    assert work.captions_written == 0


def test_the_12_dual_encoder_tasks_get_their_known_scores_and_a_second_run_is_free(run, known):
    result = run()

    assert [line.task for line in result.rows] == list(TASKS)
    assert len(known.predictions) + len(known.ranks) == 12
    assert_known_accuracies(result, known)
    assert_known_ranks(result, known)

    qa = result.line("msvd-qa")
    assert qa.listed == 5
    assert qa.in_vocabulary == 4
    assert qa.metrics["accuracy"] == 0.6
    assert qa.baselines["chance"]["accuracy_in_vocabulary"] == pytest.approx(1 / 6)
    k700 = result.line("k700")
    assert k700.listed == 10
    assert k700.scored == 4
    assert not k700.complete

    again = run()
    assert_nothing_was_computed(again.work)
    assert again.predictions == result.predictions


@pytest.mark.slow
def test_the_2_caption_tasks_get_their_known_scores_and_a_second_run_is_free(run, known, blip2):
    result = run(models=[blip2])

    assert len(known.captions) == 2
    for task, captions in known.captions.items():
        word_counts = [len(caption.split()) for caption in captions]
        share_of_right_words = sum(word_counts[:3]) / sum(word_counts)
        assert sorted(result.column(task, "prediction")) == sorted(captions)
        assert result.line(task).metrics["bleu1"] == pytest.approx(share_of_right_words)

    again = run(models=[blip2])
    assert_nothing_was_computed(again.work)
    assert again.predictions == result.predictions


def test_a_video_is_decoded_once_for_all_models_tasks_and_frame_counts(
    run, tiny, other_tiny, blip2, without_java, monkeypatch
):
    decoded_paths = []
    decode = Decoder.decode

    def recording_decode(decoder, path, *rest):
        decoded_paths.append(path)
        return decode(decoder, path, *rest)

    monkeypatch.setattr(Decoder, "decode", recording_decode)
    tasks = "msvd-retrieval", "msvd-qa", "msvd-caption"
    result = run(*tasks, models=[tiny, other_tiny, blip2], frames=[1, 2, 3])

    assert len(decoded_paths) == 4
    assert len(set(decoded_paths)) == 4
    assert result.work.frames_encoded == 2 * 4 * 5  # one frame and three share the middle one
    assert result.work.captions_written == 3 * 4
    assert len(result.rows) == (2 + 2 + 1) * 3
    assert run("msvd-qa", frames=[3, 5]).work.frames_encoded == 4 * 2


def test_python_takes_texts_for_paths_and_one_name_for_a_list(known, tiny, tmp_path):
    suite = Suite(str(known.root), "ucf101", models=Path(tiny), frames=[1], store=str(tmp_path))
    [line] = evaluate(suite, str(tmp_path / "out"))["rows"]
    assert line["scored"] == 4
    assert Suite(datasets="clips").datasets == [Path("clips")]


def test_a_repeated_question_is_encoded_once(run):
    assert run("msvd-qa", frames=[1]).work.texts_encoded == 3 * 6


def test_a_padded_text_tower_gives_the_same_answers_in_batches(run, known, monkeypatch):
    def padded_tower(model):
        tower = model.encoder.text_encoder()
        tower.batch_size = 4  # fewer than the six answers
        return tower

    monkeypatch.setattr(models.SuiteModel, "text_tower", property(padded_tower))
    result = run("msvd-qa")
    assert sorted(result.column("msvd-qa", "prediction")) == known.predictions["msvd-qa"]
    assert result.work.texts_encoded == 3 * 6


def test_a_stopped_run_resumes(run, monkeypatch, tmp_path):
    tasks = "ucf101", "tgif-action"
    unbroken = run(*tasks, store=tmp_path / "other")
    record = VideoCache._record

    def stop_in_the_second_task(videos, update):
        record(videos, update)
        if videos.videos_decoded > 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(VideoCache, "_record", stop_in_the_second_task)
        stopped = run(*tasks)
    assert stopped.report.interrupted
    assert [line.scored for line in stopped.rows] == [4, 0]

    resumed = run(*tasks)
    assert resumed.predictions == unbroken.predictions
    assert stopped.work.frames_encoded + resumed.work.frames_encoded == unbroken.work.frames_encoded


@pytest.mark.slow
def test_only_a_whole_usual_split_is_set_against_the_paper(run, tiny, monkeypatch):
    monkeypatch.setitem(names.ALIASES, "clip", tiny)
    [short_list] = run("hmdb51", models=["clip"]).rows
    assert short_list.paper is None
    assert short_list.notes == ["its list has 4 items, and the usual one 1,530"]

    monkeypatch.setattr(catalogue, "_USUAL_ITEM_COUNTS", {"ucf101": [4], "msvd-retrieval": [8]})
    sample = run("ucf101", "msvd-retrieval", models=["CLIP"], limit=3)
    assert [line.paper for line in sample.rows] == [None, None]
    assert "partial gallery of 3 of 4" in sample.line("msvd-retrieval").notes[0]

    whole = run("ucf101", "msvd-retrieval", models=["CLIP"])
    assert [line.paper for line in whole.rows] == [{"accuracy": 0.636}, {"r1": 0.442}]

    [other_frame_count] = run("ucf101", models=["clip"], frames=[4]).rows
    assert other_frame_count.paper is None


def test_a_larger_sample_extends_a_smaller_one(run):
    smaller = run("ucf101", frames=[1], limit=3)
    larger = run("ucf101", frames=[1])
    assert larger.column("ucf101", "video")[:3] == smaller.column("ucf101", "video")
    assert larger.work.videos_decoded == 1


@pytest.mark.slow
def test_a_named_backend_takes_no_others_vectors(run):
    assert run("ucf101", frames=[1]).work.frames_encoded == 4
    assert run("ucf101", frames=[1], device="cpu").work.frames_encoded == 0
    assert run("ucf101", frames=[1], runtime="torch").work.frames_encoded == 4


def test_only_a_video_whose_pictures_changed_is_encoded_again(run, monkeypatch):
    with monkeypatch.context() as earlier_readers:
        earlier_readers.setattr(video_cache, "CURRENT_REVISION", FIRST_REVISION)
        for module in ("frames", "writer"):
            earlier_readers.setattr(f"reelvec.store.{module}.CURRENT_REVISION", FIRST_REVISION)
        assert run("msrvtt-mc", frames=[2]).work.frames_encoded == 8

    def revision(decoder, path, stamp):
        return CURRENT_REVISION if "video7011" in path else FIRST_REVISION

    monkeypatch.setattr(Decoder, "revision", revision)
    assert run("msrvtt-mc", frames=[2]).work.frames_encoded == 2
    assert run("msrvtt-mc", frames=[2]).work.videos_decoded == 0


def test_a_dry_run_estimates_and_scores_nothing(run):
    result = run("ucf101", "msvd-qa", frames=[1], dry_run=True)
    assert [line.scored for line in result.rows] == [0, 0]
    assert all(line.estimated_seconds is not None for line in result.rows)


def test_a_dry_run_without_videos_lists_every_task_and_opens_no_model(
    run, known, tmp_path, monkeypatch
):
    videos = shutil.ignore_patterns("*.mp4", "*.avi", "*.gif", "*.")
    data = shutil.copytree(known.root, tmp_path / "data", ignore=videos)
    monkeypatch.setattr(models.ModelPool, "_open", lambda *_: pytest.fail("a model was opened"))
    result = run(data=data, models=[], dry_run=True)
    assert [line.task for line in result.rows] == list(TASKS)
    for line in result.rows:
        assert line.listed > 0
        assert "none of its videos" in line.problem
