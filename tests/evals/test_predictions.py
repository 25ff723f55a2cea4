"""Ties, and the options that score otherwise than the paper does."""

import json
import shutil
from itertools import cycle

import numpy as np
import pytest
from PIL import Image

from reelvec import InputError, read_frames
from reelvec.media.writing import write_video
from support.plain_suite import unit

CLASSES = ["blue", "cat", "man", "running fast", "x", "zebra"]


def test_identical_videos_tie_against_the_model(run_user_datasets, known, tmp_path):
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(known.clips[0], tmp_path / name)
    table = tmp_path / "mine.csv"
    table.write_text("video,caption\na.mp4,red\nb.mp4,red too\n./b.mp4,and so")
    result = run_user_datasets(table, options=["dual-softmax", "query-pool"])
    assert {prediction["rank"] for prediction in result.predictions} == {2}
    assert "no captioner was named" in result.line("mine-caption").notes
    assert not result.line("mine-retrieval").notes


def test_answers_that_the_model_cannot_tell_apart_tie_against_it(
    run_user_datasets, known, tmp_path
):
    table = tmp_path / "mine.csv"
    table.write_text(f"video,answer,option1,option2\n{known.clips[0]},Cat,Cat,cat")
    [line] = run_user_datasets(table).rows
    assert line.metrics["accuracy"] == 0


def write_three_colours(path, seed):
    """Write a clip of three unlike frames, at the model's own size."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 3)).tolist()
    write_video(path, (Image.new("RGB", (32, 32), tuple(colour)) for colour in colours), 1)
    return path


def scores_by_definition(frames, queries):
    """Return each option's scores [queries, videos], from frames [videos, frames, D]."""
    plain = queries @ unit(frames.mean(axis=1)).T
    frame_weights = np.exp(unit(frames) @ queries.T / 0.1)
    query_pooled = unit(np.einsum("vfq,vfd->qvd", frame_weights, unit(frames)))
    return {
        "frame-norm": queries @ unit(unit(frames).mean(axis=1)).T,
        "query-pool": np.einsum("qvd,qd->qv", query_pooled, queries),
        "dual-softmax": plain * np.exp(100 * plain) / np.exp(100 * plain).sum(axis=0),
    }


def test_options_match_their_definitions_and_are_reported_apart(run_user_datasets, known, tmp_path):
    paths = [write_three_colours(tmp_path / f"{seed}.mp4", seed) for seed in range(8)]
    texts = [letter * 3 for letter in "abcdefgh"]
    rows = [f"{path.name},{text}" for path, text in zip(paths, texts, strict=True)]
    table = tmp_path / "mine.csv"
    table.write_text("\n".join(["video,caption", *rows]))
    options = ["frame-norm", "query-pool", "dual-softmax"]
    result = run_user_datasets(table, options=options, frames=[3])

    reference = known.plain.reference
    frames = []
    for path in paths:
        frames.append([reference.video([frame]) for frame in read_frames(path, 3).pixels])
    queries = unit(reference.texts(texts)).astype(float)
    for option, scores in scores_by_definition(np.array(frames), queries).items():
        videos = result.column("mine-retrieval", "video", option)
        ranks = dict(zip(videos, result.column("mine-retrieval", "rank", option), strict=True))
        for number, video_scores in enumerate(scores):
            right_score = video_scores[number]
            # Stored vectors are fp16, so a near tie may go either way.
            slack = abs(right_score) * 0.01 if option == "dual-softmax" else 1e-4
            surely_better = (video_scores > right_score + slack).sum()
            perhaps_as_good = (video_scores >= right_score - slack).sum()
            assert surely_better < ranks[f"{number}.mp4"] <= perhaps_as_good

    _, plain_section, option_section, _ = result.read("results.md").split("## ")
    assert "query-pool" in option_section
    assert "query-pool" not in plain_section


def test_descriptions_and_ensembles_change_the_classes(run, known, tmp_path):
    descriptions = {name: name[::-1] * 5 for name in CLASSES}
    file = tmp_path / "descriptions.json"
    file.write_text(json.dumps({name.upper(): [text] for name, text in descriptions.items()}))
    result = run("k700", descriptions=file, options=["ensemble"], frames=[2])

    class_vectors = []
    for name, description in descriptions.items():
        vectors = known.plain.reference.texts([f"a video of a person doing {name}", description])
        class_vectors.append(unit(unit(vectors).mean(axis=0)))
    videos = np.array([known.plain.video_vector(str(clip), 2) for clip in known.clips])
    expected = [CLASSES[index] for index in (videos @ np.array(class_vectors).T).argmax(axis=1)]

    assert [line.option for line in result.rows] == [None, "ensemble", "descriptions"]
    assert sorted(result.column("k700", "prediction", "descriptions")) == sorted(expected)
    assert result.work.texts_encoded == len(CLASSES) * (1 + 7 + 1)


@pytest.mark.parametrize(
    ("header", "question", "prompt"),
    [
        ("video,label", "", "a video of {}"),
        ("video,question,answer", "what?,", "Question: what? Answer: {}"),
    ],
)
def test_centring_takes_the_labels_mean_from_each(
    run_user_datasets, known, tmp_path, header, question, prompt
):
    paths = [write_three_colours(tmp_path / f"{seed}.mp4", seed) for seed in range(24)]
    rows = [f"{path.name},{question}{label}" for path, label in zip(paths, cycle(CLASSES))]
    table = tmp_path / "mine.csv"
    table.write_text("\n".join([header, *rows]))
    result = run_user_datasets(table, options=["centred"], frames=[3])

    labels = unit(known.plain.reference.texts([prompt.format(label) for label in CLASSES]))
    videos = np.array([known.plain.video_vector(str(path), 3) for path in paths])
    best = (videos @ unit(labels - labels.mean(axis=0)).T).argmax(axis=1)
    expected = {path.name: CLASSES[index] for path, index in zip(paths, best, strict=True)}
    predictions = result.column("mine", "prediction", "centred")
    assert (
        dict(zip(result.column("mine", "video", "centred"), predictions, strict=True)) == expected
    )
    assert predictions != result.column("mine", "prediction")


def test_descriptions_that_lack_a_class_are_refused(run, tmp_path):
    file = tmp_path / "descriptions.json"
    file.write_text(json.dumps(dict.fromkeys(CLASSES[1:], "a text")))
    with pytest.raises(InputError, match="lack 1 classes, such as 'blue'"):
        run("k700", descriptions=file)
