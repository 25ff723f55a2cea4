"""The default model on real clips, against the plain script."""

import json

import pytest

from reelvec import Engine
from reelvec.evals.video import Suite, evaluate
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.tasks import TASKS
from reelvec.models.names import DEFAULT_MODEL
from reelvec.runtimes.prompts import label_words
from support.plain_suite import Plain

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def plain():
    return Plain(DEFAULT_MODEL)


@pytest.mark.parametrize(
    ("task", "limit"), [("ucf101", 81), ("msvd-retrieval", 64), ("msrvtt-mc", 13), ("msvd-qa", 5)]
)
def test_predictions_equal_the_plain_scripts(real_data, plain, tmp_path, task, limit):
    is_qa = TASKS[task].kind == "qa"
    sample = limit + 10 if is_qa else limit
    suite = Suite(real_data, [task], frames=[4], limit=sample, answers=50 if is_qa else None)
    evaluate(suite, tmp_path)
    made = list(map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines()))
    made = [entry for entry in made if entry["prediction"] is not None][:limit]
    found = DatasetCatalogue(real_data, "1", "utf-8-sig").find(TASKS[task])
    paths, answers = [found.paths[entry["video"]] for entry in made], found.split.answers
    if task == "ucf101":
        prompts = [f"a video of a person doing {label_words(name)}" for name in answers]
        want = [answers[row] for row in plain.scores(paths, prompts, 4).argmax(axis=1)]
    elif task == "msvd-retrieval":
        gallery = list(found.paths)
        scores = plain.scores(found.paths.values(), [entry["text"] for entry in made], 4)
        want = [gallery[row] for row in scores.argmax(axis=0)]
    elif task == "msrvtt-mc":
        options = {item.video: item.choices for item in found.split.items}
        want = [
            plain.choose(p, "{}", options[e["video"]], 4) for p, e in zip(paths, made, strict=True)
        ]
    else:
        prompts = [f"Question: {entry['text']} Answer: {{}}" for entry in made]
        want = [plain.choose(*pair, answers[:50], 4) for pair in zip(paths, prompts, strict=True)]
    assert [entry["prediction"] for entry in made] == want
    assert len(want) == limit


def test_a_chat_model_captions_real_clips(real_data):
    clips = [
        min((real_data / "ucf101/videos" / name).iterdir()) for name in ("Surfing", "HorseRace")
    ]
    result = Engine(frames=2).caption(clips, "HuggingFaceTB/SmolVLM-256M-Instruct")
    surfing, racing = (file.caption.lower() for file in result.files)
    assert "surf" in surfing or "wave" in surfing
    assert "horse" in racing or "race" in racing
