"""Seven small datasets in their real layouts, whose right scores are known, and a way to run them.

Every dataset has the same four clips, each of one colour. A plain script picks each answer first.
The annotations then agree with it for three clips in four, so every accuracy is 0.75. Retrieval's
ranks are the script's own.
"""

import gzip
import json
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reelvec import read_frames
from reelvec.evals.video import Suite, evaluate, report_pages
from reelvec.evals.video.report import SuiteReport
from reelvec.media.writing import write_video
from support.captioners import plain_caption, save_captioner
from support.plain_suite import PlainSuite

ANSWERS = ["cat", "zebra", "running fast", "x", "man", "blue"]
OPTIONS = ANSWERS[:5]
QUESTIONS = ["what is it?", "who {jumps}?", "what is it?", "where does the big dog go?"]
COLOURS = [(250, 10, 10), (10, 250, 10), (10, 10, 250), (240, 240, 240)]
ACTION_PROMPTS = ["a video of a person doing {}"] * 4
TGIF_PROMPTS = [f"{question} {{}}" for question in QUESTIONS]


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = text.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def write_flickering_clip(path, colour):
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures = []
    for step in range(10):
        dimmed = np.array(colour) * (10 - step % 3) // 10
        pictures.append(Image.new("RGB", (48, 32), tuple(dimmed)))
    if path.suffix == ".gif":
        pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=100)
    else:
        write_video(path, pictures, 10)
    return path


class KnownDatasets:
    """Writes the datasets under `root`, and remembers by task what the plain script predicts."""

    def __init__(self, root, plain, captioner):
        self.root = root
        self.plain = plain
        self.predictions = {}  # sorted, for the tasks that are scored by accuracy
        self.ranks = {}  # sorted, for retrieval
        self.captions = {}  # in the clips' order
        self.clips = [
            write_flickering_clip(root.parent / f"{number}.mp4", colour)
            for number, colour in enumerate(COLOURS)
        ]
        self._clip_captions = [
            plain_caption(captioner, read_frames(path).pixels) for path in self.clips
        ]
        self._write_kinetics()
        self._write_ucf101()
        self._write_hmdb51()
        self._write_msrvtt()
        self._write_msvd()
        self._write_didemo()
        self._write_tgif()

    def _copy_clip(self, number, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.clips[number], path)

    def _right_answers(self, task, prompts, answers=ANSWERS, paths=None):
        """Return an answer for each clip: the script's own, except for the last clip."""
        picked = [
            self.plain.choose(path, prompt, answers, 16)
            for path, prompt in zip(paths or self.clips, prompts, strict=True)
        ]
        self.predictions[task] = sorted(picked)
        another = next(answer for answer in answers if answer != picked[3])
        return [*picked[:3], another]

    def _queries(self, task, texts, frames=16):
        """Return the texts in an order that gives some clips, but not all, the first rank."""
        for shift in range(4):
            shifted = texts[shift:] + texts[:shift]
            ranks = self.plain.ranks(self.clips, list(enumerate(shifted)), frames)
            if 0 < ranks.count(1) < 4:
                self.ranks[task] = sorted(ranks)
                return shifted
        raise AssertionError("no order of the texts makes the model right only in part")

    def _references(self, task):
        """Return references for each clip, with the captioner's own text in all but the last's."""
        captions = self._clip_captions
        self.captions[task] = captions
        as_many_other_words = " ".join(["other"] * len(captions[3].split()))
        first_references = [*captions[:3], as_many_other_words]
        return [[text, "a long and unrelated caption"] for text in first_references]

    def _questions_json(self, task, first_id):
        """Return a question for each clip, and one more whose answer is outside the vocabulary."""
        prompts = [f"Question: {question} Answer: {{}}" for question in QUESTIONS]
        records = [
            {"video_id": first_id + number, "question": QUESTIONS[number], "answer": answer}
            for number, answer in enumerate(self._right_answers(task, prompts))
        ]
        records.append({"video_id": first_id, "question": "why?", "answer": "rare"})
        return json.dumps(records)

    def _write_kinetics(self):
        folder = self.root / "Kinetics-700-2020"
        rows = ["label,youtube_id,time_start,time_end,split"]
        for number, label in enumerate(self._right_answers("k700", ACTION_PROMPTS)):
            youtube_id = f"-id{number // 2}"
            name = f"{youtube_id}_{number:06d}_{number + 10:06d}.mp4"
            self._copy_clip(number, folder / "val" / label / name)
            rows.append(f"{label},{youtube_id},{number},{number + 10},validate")
        rows += [f"{label},gone{number},0,10,validate" for number, label in enumerate(ANSWERS)]
        write_text(folder / "val.csv", "\n".join(rows))

    def _write_ucf101(self):
        folder = self.root / "UCF-101"
        classes = {answer: answer.title().replace(" ", "") for answer in ANSWERS}
        names = []
        for number, label in enumerate(self._right_answers("ucf101", ACTION_PROMPTS)):
            name = f"{classes[label]}/v_{number}.avi"
            self._copy_clip(number, folder / "videos" / name)
            names.append(name)
        class_list = "".join(f"{n} {name}\r\n" for n, name in enumerate(classes.values(), 1))
        with zipfile.ZipFile(folder / "splits.zip", "w") as archive:
            archive.writestr("lists/testlist01.txt", "\r\n".join(names))
            archive.writestr("lists/classInd.txt", class_list)

    def _write_hmdb51(self):
        folder = self.root / "hmdb51"
        labels = self._right_answers("hmdb51", ["a demonstration of a person doing {}"] * 4)
        for answer in ANSWERS:
            class_name = answer.replace(" ", "_")
            lines = ["train.avi 1 ", "unused.avi 0 "]
            for number, label in enumerate(labels):
                if label == answer:
                    name = f"[a]&({number})!.avi"
                    self._copy_clip(number, folder / class_name / name)
                    lines.append(f"{name} 2 ")
            write_text(folder / f"splits/{class_name}_test_split1.txt", "\n".join(lines))

    def _write_msrvtt(self):
        names = [f"video{7010 + number}" for number in range(4)]
        for number, name in enumerate(names):
            self._copy_clip(number, self.root / f"MSR-VTT/videos/all/{name}.mp4")
        folder = self.root / "msrvtt_data"

        rows = ["key,vid_key,video_id,sentence"]
        for number, query in enumerate(self._queries("msrvtt-retrieval", ANSWERS[:4])):
            rows.append(f"ret{number},msr,{names[number]},{query}")
        write_text(folder / "MSRVTT_JSFUSION_test.csv", "\n".join(rows))

        vocabulary = {answer: number for number, answer in enumerate(ANSWERS)}
        write_text(folder / "test_qa.json", self._questions_json("msrvtt-qa", 7010))
        write_text(folder / "train_ans2label.json", json.dumps(vocabulary))

        answers = self._right_answers("msrvtt-mc", ["{}"] * 4, OPTIONS)
        records = [
            {"clip_name": name, "answer": str(OPTIONS.index(answer)), "options": OPTIONS}
            for name, answer in zip(names, answers, strict=True)
        ]
        write_text(folder / "msrvtt_mc_test.jsonl", "\n".join(map(json.dumps, records)))

        sentences = []
        for name, texts in zip(names, self._references("msrvtt-caption"), strict=True):
            sentences += [{"video_id": name, "caption": text} for text in texts]
        write_text(folder / "test_videodatainfo.json.gz", json.dumps({"sentences": sentences}))

    def _write_msvd(self):
        folder = self.root / "msvd"
        names = [f"-a_b{number}_1_2" for number in range(4)]
        references = self._references("msvd-caption")
        queries = []
        for number, name in enumerate(names):
            self._copy_clip(number, folder / f"YouTubeClips/{name}.avi")
            queries += [(number, text) for text in references[number]]
        self.ranks["msvd-retrieval"] = sorted(self.plain.ranks(self.clips, queries, 16))
        captions = dict(zip(names, references, strict=True))
        write_text(folder / "test_list.txt", "\n".join(names))
        write_text(folder / "captions_msvd.json", json.dumps(captions))

        mapping = [f"{name} vid{number}" for number, name in enumerate(names, 1)]
        training = [{"video_id": 9, "question": "?", "answer": answer} for answer in ANSWERS]
        write_text(folder / "youtube_mapping.txt", "\n".join(mapping))
        write_text(folder / "test_qa.json", self._questions_json("msvd-qa", 1))
        write_text(folder / "train_qa.json.gz", json.dumps(training))

    def _write_didemo(self):
        file_names = {  # by the name in the annotations
            "1@N01_10_aa.mov": "1@N01_10_aa.mov.mp4",
            "1@N01_11_bb.": "1@N01_11_bb.",
            "2@N02_12_cc.avi": "2@N02_12_cc.mp4",
            "2@N02_13_dd.mp4": "2@N02_13_dd.mp4",
        }
        for number, file_name in enumerate(file_names.values()):
            self._copy_clip(number, self.root / "DiDeMo/videos" / file_name)
        queries = self._queries("didemo-retrieval", [f"the {word}" for word in ANSWERS[:4]], 32)
        # Each query is two descriptions, which are not neighbours in the file.
        moments = [{"video": name, "description": "the"} for name in file_names]
        for name, query in zip(file_names, queries, strict=True):
            moments.append({"video": name, "description": query.removeprefix("the ")})
        write_text(self.root / "DiDeMo/test_data.json", json.dumps(moments))

    def _write_tgif(self):
        folder = self.root / "tgif-qa"
        gifs = [
            write_flickering_clip(folder / f"gifs/tumblr_{number}.gif", colour)
            for number, colour in enumerate(COLOURS)
        ]
        for kind in ("action", "transition"):
            rows = ["gif_name\tquestion\ta1\ta2\ta3\ta4\ta5\tanswer\tvid_id"]
            answers = self._right_answers(f"tgif-{kind}", TGIF_PROMPTS, OPTIONS, gifs)
            for gif, question, answer in zip(gifs, QUESTIONS, answers, strict=True):
                cells = [gif.stem, question, *OPTIONS, str(OPTIONS.index(answer)), "Q1"]
                rows.append("\t".join(cells))
            write_text(folder / f"Test_{kind}_question.csv", "\r\n".join(rows))

        header = "gif_name\tquestion\tanswer\r\n"
        answers = self._right_answers("tgif-frame", TGIF_PROMPTS, paths=gifs)
        test_rows = [
            f"{gif.stem}\t{question}\t{answer}"
            for gif, question, answer in zip(gifs, QUESTIONS, answers, strict=True)
        ]
        training_rows = [f"t\t?\t{answer}" for answer in ANSWERS]
        write_text(folder / "Test_frameqa_question.csv.gz", header + "\r\n".join(test_rows))
        write_text(folder / "Train_frameqa_question.csv", header + "\n".join(training_rows))


@dataclass
class FinishedRun:
    """What `evaluate` returned, and what it wrote to `out`."""

    returned: dict
    report: SuiteReport
    predictions: list[dict]
    out: Path

    @property
    def rows(self):
        return self.report.rows

    @property
    def work(self):
        return self.report.work

    def line(self, task):
        """Return a task's one line that has no option."""
        [line] = [line for line in self.rows if line.task == task and not line.option]
        return line

    def column(self, task, field, option=None):
        """Return one field of each prediction that was made for a task."""
        of_task = [record for record in self.predictions if record["task"] == task]
        made = [record for record in of_task if record["prediction"] is not None]
        return [record[field] for record in made if record["option"] == option]

    def read(self, name):
        return (self.out / name).read_text()


@pytest.fixture(scope="session")
def blip2(tmp_path_factory):
    return save_captioner("blip2", tmp_path_factory.mktemp("blip2"))


@pytest.fixture(scope="session")
def known(tmp_path_factory, tiny, blip2):
    return KnownDatasets(tmp_path_factory.mktemp("suite") / "data", PlainSuite(tiny), blip2)


@pytest.fixture
def run(known, tiny, tmp_path):
    """A function that evaluates tasks: by default `tiny` on the known datasets, in one store.

    Charts and thumbnails take longer than a tiny run, so they are drawn only `with_pictures`.
    """

    def run(*tasks, with_pictures=False, **settings):
        defaults = {"data": known.root, "models": [tiny], "store": tmp_path / "store"}
        out = tmp_path / "out"
        with pytest.MonkeyPatch.context() as patch:
            if not with_pictures:
                patch.setattr(report_pages, "_draw_charts", lambda *_: {})
                patch.setattr(report_pages, "_thumbnail", lambda *_: "")
            returned = evaluate(Suite(tasks=tasks, **defaults | settings), out)
        lines = (out / "predictions.jsonl").read_text().splitlines()
        predictions = [json.loads(line) for line in lines]
        return FinishedRun(returned, SuiteReport.from_dict(returned), predictions, out)

    return run


@pytest.fixture
def run_user_datasets(run):
    """Like `run`, for a user's own datasets in place of the known ones."""
    return lambda *datasets, **settings: run(data=None, datasets=datasets, **settings)


@pytest.fixture
def without_java(monkeypatch):
    """Hide Java, and so METEOR, which takes seconds to start."""
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "java" else which(name))


@pytest.fixture
def write_files(tmp_path):
    """A function that writes texts or bytes, by their names, to `tmp_path` or a folder in it."""

    def write_files(contents, folder="."):
        for name, content in contents.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    return write_files
