"""The default model on real clips, against the plain script.

The samples are small. So that a test can still fail, each compares ranks as well as predictions
where the report has them, and checks that the model does not give every clip the same answer.
"""

import json

import pytest

from reelvec import Engine
from reelvec.evals.video import Suite, evaluate
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.tasks import TASKS
from reelvec.models.names import DEFAULT_MODEL
from reelvec.runtimes.prompts import label_words
from support.plain_suite import PlainSuite

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

FRAMES = 2
QA_ANSWERS = 12


@pytest.fixture(scope="module")
def plain():
    return PlainSuite(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def catalogue(real_data):
    return DatasetCatalogue(real_data, "1", "utf-8-sig")


@pytest.fixture(scope="module")
def predictions(real_data, tmp_path_factory):
    """By task, the suite's predictions. They come from one run, so the model is loaded once."""
    folder = tmp_path_factory.mktemp("real")
    tasks = ["ucf101", "msvd-retrieval", "msrvtt-mc", "msvd-qa"]
    # An empty store, or the suite would only read back what an earlier test run kept.
    store = folder / "store"
    # In fp32, since fewer bits may swap the ranks of a near tie.
    suite = Suite(
        real_data, tasks, frames=FRAMES, limit=8, answers=QA_ANSWERS, store=store, precision="fp32"
    )
    evaluate(suite, folder)
    by_task = {task: [] for task in tasks}
    for line in (folder / "predictions.jsonl").read_text().splitlines():
        record = json.loads(line)
        if record["prediction"] is not None:
            by_task[record["task"]].append(record)
    return by_task


def assert_same_ranking(record, candidates, scores, right_answer, last_known_rank):
    """Check one of the suite's records against the plain script's scores of its candidates."""
    rank = (scores >= scores[candidates.index(right_answer)]).sum()
    assert record["prediction"] == candidates[scores.argmax()]
    assert record["rank"] == (rank if rank <= last_known_rank else None)


def assert_predictions_vary(records):
    assert len({record["prediction"] for record in records}) > 1


def test_recognition_equals_the_plain_script(predictions, catalogue, plain):
    data = catalogue.find(TASKS["ucf101"])
    records = predictions["ucf101"]
    classes = data.split.answers
    prompts = [f"a video of a person doing {label_words(name)}" for name in classes]
    scores = plain.scores([data.paths[record["video"]] for record in records], prompts, FRAMES)

    assert len(records) == 8
    assert_predictions_vary(records)
    for record, class_scores in zip(records, scores, strict=True):
        assert_same_ranking(record, classes, class_scores, record["answer"], last_known_rank=5)


def test_retrieval_equals_the_plain_script(predictions, catalogue, plain):
    data = catalogue.find(TASKS["msvd-retrieval"])
    records = predictions["msvd-retrieval"]
    gallery = [record["video"] for record in records]
    queries = [record["text"] for record in records]
    scores = plain.scores([data.paths[video] for video in gallery], queries, FRAMES)

    assert len(set(gallery)) == 8
    assert_predictions_vary(records)
    for record, video_scores in zip(records, scores.T, strict=True):
        assert_same_ranking(record, gallery, video_scores, record["video"], last_known_rank=8)


def test_multiple_choice_equals_the_plain_script(predictions, catalogue, plain):
    data = catalogue.find(TASKS["msrvtt-mc"])
    records = predictions["msrvtt-mc"]
    options_by_video = {item.video: item.choices for item in data.split.items}

    assert len(records) == 8
    for record in records:
        options = options_by_video[record["video"]]
        [scores] = plain.scores([data.paths[record["video"]]], list(options), FRAMES)
        assert_same_ranking(record, options, scores, record["answer"], last_known_rank=5)


def test_open_qa_equals_the_plain_script(predictions, catalogue, plain):
    data = catalogue.find(TASKS["msvd-qa"])
    records = predictions["msvd-qa"]
    answers = data.split.answers[:QA_ANSWERS]

    assert len(records) >= 3
    assert_predictions_vary(records)
    for record in records:
        texts = [f"Question: {record['text']} Answer: {answer}" for answer in answers]
        [scores] = plain.scores([data.paths[record["video"]]], texts, FRAMES)
        assert_same_ranking(record, answers, scores, record["answer"], last_known_rank=1)


def test_a_chat_model_captions_real_clips(real_data):
    videos = real_data / "ucf101/videos"
    clips = [min((videos / name).iterdir()) for name in ("Surfing", "HorseRace")]
    result = Engine(frames=2).caption(clips, "HuggingFaceTB/SmolVLM-256M-Instruct")
    surfing, racing = (file.caption.lower() for file in result.files)
    assert "surf" in surfing or "wave" in surfing
    assert "horse" in racing or "race" in racing
