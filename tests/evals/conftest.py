"""Seven small datasets in their real layouts, whose right scores are known.

A plain script picks each answer first. The annotations then agree with it for three videos in
four, so every accuracy is 0.75. Retrieval's ranks are the script's own.
"""

import gzip
import json
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from reelvec import read_frames
from reelvec.evals.video import Suite, evaluate
from reelvec.media.writing import write_video
from support.captioners import plain_caption, save_captioner
from support.plain_suite import Plain

ANSWERS = ["cat", "zebra", "running fast", "x", "man", "blue"]
QUESTIONS = ["what is it?", "who {jumps}?", "what is it?", "where does the big dog go?"]
COLOURS = [(250, 10, 10), (10, 250, 10), (10, 10, 250), (240, 240, 240)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())


def clip(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures = [
        Image.new("RGB", (48, 32), tuple(np.array(COLOURS[number]) * (10 - step % 3) // 10))
        for step in range(10)
    ]
    if path.suffix == ".gif":
        pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=100)
    else:
        draft = path.with_name("draft.mp4")
        write_video(draft, pictures, 10)
        draft.rename(path)
    return path


class Maker:
    def __init__(self, root, plain, captioner):
        self.root, self.plain, self.captioner = root, plain, captioner
        self.predictions, self.ranks, self.captions = {}, {}, {}
        self.sample = [clip(root.parent / f"{number}.mp4", number) for number in range(4)]

    def gold(self, task, prompts, answers=ANSWERS, paths=None):
        pairs = zip(paths or self.sample, prompts, strict=True)
        picked = [self.plain.choose(path, prompt, answers, 16) for path, prompt in pairs]
        self.predictions[task] = sorted(picked)
        return [*picked[:3], next(answer for answer in answers if answer != picked[3])]

    def retrieval(self, task, queries, frames=16):
        self.ranks[task] = sorted(self.plain.ranks(self.sample, queries, frames))

    def queries(self, task, texts, frames=16):
        """Return the texts in an order that gives some videos, but not all, the first rank."""
        for shift in range(4):
            self.retrieval(task, list(enumerate(texts[shift:] + texts[:shift])), frames)
            if 0 < self.ranks[task].count(1) < 4:
                return texts[shift:] + texts[:shift]
        raise AssertionError("the model is right about every video")

    def references(self, task):
        made = [plain_caption(self.captioner, read_frames(path).pixels) for path in self.sample]
        others = " ".join(["other"] * len(made[3].split()))
        texts = [[text, "a long and unrelated caption"] for text in [*made[:3], others]]
        self.captions[task] = made, texts
        return texts

    def actions(self):
        root, doing = self.root, ["a video of a person doing {}"] * 4
        rows = ["label,youtube_id,time_start,time_end,split"]
        for n, label in enumerate(self.gold("k700", doing)):
            clip(
                root / "Kinetics-700-2020/val" / label / f"-id{n // 2}_{n:06d}_{n + 10:06d}.mp4", n
            )
            rows.append(f"{label},-id{n // 2},{n},{n + 10},validate")
        rows += [f"{label},gone{n},0,10,validate" for n, label in enumerate(ANSWERS)]
        write(root / "Kinetics-700-2020/val.csv", "\n".join(rows))

        camel = {answer: answer.title().replace(" ", "") for answer in ANSWERS}
        names = [f"{camel[label]}/v_{n}.avi" for n, label in enumerate(self.gold("ucf101", doing))]
        for n, name in enumerate(names):
            clip(root / "UCF-101/videos" / name, n)
        with zipfile.ZipFile(root / "UCF-101/splits.zip", "w") as archive:
            archive.writestr("lists/testlist01.txt", "\r\n".join(names))
            classes = "".join(f"{n} {name}\r\n" for n, name in enumerate(camel.values(), 1))
            archive.writestr("lists/classInd.txt", classes)

        gold = self.gold("hmdb51", ["a demonstration of a person doing {}"] * 4)
        for answer in ANSWERS:
            name, lines = answer.replace(" ", "_"), ["train.avi 1 ", "unused.avi 0 "]
            for n in (n for n, label in enumerate(gold) if label == answer):
                lines.append(clip(root / "hmdb51" / name / f"[a]&({n})!.avi", n).name + " 2 ")
            write(root / f"hmdb51/splits/{name}_test_split1.txt", "\n".join(lines))

    def msrvtt(self):
        folder, names = self.root / "MSR-VTT", [f"video{7010 + n}" for n in range(4)]
        for n, name in enumerate(names):
            clip(folder / f"videos/all/{name}.mp4", n)
        texts = self.queries("msrvtt-retrieval", ANSWERS[:4])
        rows = [f"ret{n},msr,{name},{texts[n]}" for n, name in enumerate(names)]
        folder = self.root / "msrvtt_data"
        write(
            folder / "MSRVTT_JSFUSION_test.csv", "\n".join(["key,vid_key,video_id,sentence", *rows])
        )
        write(folder / "test_qa.json", self.questions("msrvtt-qa", 7010))
        write(folder / "train_ans2label.json", json.dumps({a: n for n, a in enumerate(ANSWERS)}))
        gold = self.gold("msrvtt-mc", ["{}"] * 4, ANSWERS[:5])
        lines = (
            json.dumps({"clip_name": name, "answer": str(ANSWERS.index(a)), "options": ANSWERS[:5]})
            for name, a in zip(names, gold, strict=True)
        )
        write(folder / "msrvtt_mc_test.jsonl", "\n".join(lines))
        pairs = zip(names, self.references("msrvtt-caption"), strict=True)
        sentences = [{"video_id": name, "caption": text} for name, texts in pairs for text in texts]
        write(folder / "test_videodatainfo.json.gz", json.dumps({"sentences": sentences}))

    def questions(self, task, first):
        gold = self.gold(task, [f"Question: {question} Answer: {{}}" for question in QUESTIONS])
        rows = [
            *zip(range(first, first + 4), QUESTIONS, gold, strict=True),
            (first, "why?", "rare"),
        ]
        return json.dumps([{"video_id": n, "question": q, "answer": a} for n, q, a in rows])

    def msvd(self):
        folder, names = self.root / "msvd", [f"-a_b{n}_1_2" for n in range(4)]
        for n, name in enumerate(names):
            clip(folder / f"YouTubeClips/{name}.avi", n)
        texts = self.references("msvd-caption")
        self.retrieval("msvd-retrieval", [(n, text) for n in range(4) for text in texts[n]])
        write(folder / "test_list.txt", "\n".join(names))
        write(folder / "captions_msvd.json", json.dumps(dict(zip(names, texts, strict=True))))
        write(
            folder / "youtube_mapping.txt", "\n".join(f"{v} vid{n}" for n, v in enumerate(names, 1))
        )
        write(folder / "test_qa.json", self.questions("msvd-qa", 1))
        training = [{"video_id": 9, "question": "?", "answer": answer} for answer in ANSWERS]
        write(folder / "train_qa.json.gz", json.dumps(training))

    def didemo(self):
        names = ["1@N01_10_aa.mov", "1@N01_11_bb.", "2@N02_12_cc.avi", "2@N02_13_dd.mp4"]
        for n, name in enumerate(
            ["1@N01_10_aa.mov.mp4", "1@N01_11_bb.", "2@N02_12_cc.mp4", names[3]]
        ):
            clip(self.root / "DiDeMo/videos" / name, n)
        texts = self.queries("didemo-retrieval", [f"the {answer}" for answer in ANSWERS[:4]], 32)
        pairs = [(name, text.partition(" ")) for name, text in zip(names, texts, strict=True)]
        moments = [
            {"video": name, "description": parts[k]} for k in (0, 2) for name, parts in pairs
        ]
        write(self.root / "DiDeMo/test_data.json", json.dumps(moments))

    def tgif(self):
        folder, prompts = self.root / "tgif-qa", [f"{question} {{}}" for question in QUESTIONS]
        gifs = [clip(folder / f"gifs/tumblr_{n}.gif", n) for n in range(4)]
        for kind in ("action", "transition"):
            rows = ["gif_name\tquestion\ta1\ta2\ta3\ta4\ta5\tanswer\tvid_id"]
            for n, answer in enumerate(self.gold(f"tgif-{kind}", prompts, ANSWERS[:5], gifs)):
                cells = [
                    f"tumblr_{n}",
                    QUESTIONS[n],
                    *ANSWERS[:5],
                    str(ANSWERS.index(answer)),
                    "Q1",
                ]
                rows.append("\t".join(cells))
            write(folder / f"Test_{kind}_question.csv", "\r\n".join(rows))
        header, gold = (
            "gif_name\tquestion\tanswer\r\n",
            self.gold("tgif-frame", prompts, paths=gifs),
        )
        rows = (f"tumblr_{n}\t{QUESTIONS[n]}\t{answer}" for n, answer in enumerate(gold))
        write(folder / "Test_frameqa_question.csv.gz", header + "\r\n".join(rows))
        write(
            folder / "Train_frameqa_question.csv", header + "\n".join(f"t\t?\t{a}" for a in ANSWERS)
        )


@pytest.fixture(scope="session")
def blip2(tmp_path_factory):
    return save_captioner("blip2", tmp_path_factory.mktemp("blip2"))


@pytest.fixture(scope="session")
def made(tmp_path_factory, tiny, blip2):
    maker = Maker(tmp_path_factory.mktemp("suite") / "data", Plain(tiny), blip2)
    for make in (maker.actions, maker.msrvtt, maker.msvd, maker.didemo, maker.tgif):
        make()
    return maker


@pytest.fixture
def run(made, tiny, tmp_path):
    """Evaluate on the generated data. `.lines` has the report's lines by task."""

    def run(*tasks, **asked):
        defaults = {"data": made.root, "models": [tiny], "store": tmp_path / "store"}
        report = evaluate(Suite(tasks=tasks, **defaults | asked), tmp_path / "out")
        records = (tmp_path / "out/predictions.jsonl").read_text().splitlines()
        return SimpleNamespace(
            **report,
            lines={line["task"]: line for line in report["rows"] if not line["option"]},
            predictions=list(map(json.loads, records)),
            out=tmp_path / "out",
        )

    return run
