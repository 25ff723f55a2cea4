"""`reelvec bench suite`: the work that the video suite saves, and how well it keeps time."""

import csv
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import open_clip
import torch
from numpy.typing import NDArray

from reelvec.errors import InputError
from reelvec.evals.video import Suite, evaluate
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.tasks import TASKS
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec_bench.baselines import check_torchcodec
from reelvec_bench.baselines.plain import PlainEmbedder
from reelvec_bench.fixtures.footage import write_pan
from reelvec_bench.fixtures.models import (
    TEXT_TOWER,
    TINY_VISION,
    TINY_WIDTH,
    quieten_transformers,
    save_random_clip,
    save_text_tower,
)
from reelvec_bench.harness import Harness, new_folder, peak_megabytes, reelvec_command, run_command
from reelvec_bench.report import Figures, ReportTable, shown_name
from reelvec_kernels import unit_length

_Vectors = NDArray[np.float32]
_TINY_TEXT_TOWER = TEXT_TOWER | {"width": 32, "heads": 2, "layers": 2}
_SCRIPT_BATCH = 50
_RANDOM_VIDEOS = 100  # whose best answers must be the same for every rival
_SHARED_IMAGE_SIZES = (32, 48, 64)
_SHARED_FRAME_COUNTS = (4, 16)
_TIMED_TASKS = ("ucf101", "msvd-retrieval", "msrvtt-mc")


@dataclass(frozen=True)
class SuiteSizes:
    """How much work the scenarios do."""

    text_tower: dict[str, int] = field(default_factory=TEXT_TOWER.copy)
    answers: int = 1000
    few_questions: int = 400
    clips: int = 24
    budget_seconds: int = 60


class _OpenQuestions(NamedTuple):
    """Distinct questions, and the vocabulary of answers that they all share."""

    questions: list[str]
    answers: list[str]


class _ClassFolders(NamedTuple):
    """A dataset of generated clips, in two folders under `root` that name their classes."""

    root: Path
    clips: list[str]


@dataclass(frozen=True)
class _SuiteSetup:
    """The scenarios' inputs. With no `data`, the questions are generated, as the clips are."""

    scratch: Path
    data: Path | None
    model: str
    sizes: SuiteSizes

    @cached_property
    def open_qa(self) -> _OpenQuestions:
        if self.data is None:
            tokens = open_clip.SimpleTokenizer().encoder
            words = [token.removesuffix("</w>") for token in tokens if token.endswith("</w>")]
            words = [word for word in words if word.isascii() and word.isalpha()]
            subjects = words[: 10 * self.sizes.few_questions]
            questions = [f"what is the {word} doing in the video?" for word in subjects]
            return _OpenQuestions(questions, words[: self.sizes.answers])
        dataset = DatasetCatalogue(self.data, "1", "utf-8-sig").find(TASKS["msvd-qa"])
        if not dataset.split.items:
            raise InputError(str(dataset.problem))
        questions = list(dict.fromkeys(item.text for item in dataset.split.items))
        return _OpenQuestions(questions, list(dataset.split.answers[: self.sizes.answers]))

    @cached_property
    def classes(self) -> _ClassFolders:
        root = self.scratch / "classes"
        clips = []
        for seed in range(self.sizes.clips):
            folder = root / f"class {seed % 2}"
            folder.mkdir(parents=True, exist_ok=True)
            clips.append(str(write_pan(folder / f"{seed}.mp4", seed)))
        return _ClassFolders(root, clips)

    def write_table(self, header: list[str], rows: list[list[str]]) -> Path:
        """Write a dataset as a CSV file."""
        path = new_folder(self.scratch) / "table.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return path

    def eval_command(self, *options: object, store: Path | None = None) -> list[str]:
        """Return a `reelvec eval video` command, by default with a new store."""
        folders = ["--store", store or new_folder(self.scratch), "-o", new_folder(self.scratch)]
        return reelvec_command("eval", "video", "--device", "cpu", "--json", *options, *folders)


def run_suite(
    data: Path | None, model: str, names: Sequence[str], sizes: SuiteSizes, out: Path | None = None
) -> Figures:
    """Run the scenarios `names`, or all, and return the report.

    Only `timing` uses `model`. The others make models with random weights.
    """
    with Harness(SCENARIOS, names, out) as harness:
        check_torchcodec()
        quieten_transformers()
        harness.report["model"] = shown_name(model)
        return harness.run(_SuiteSetup(harness.scratch, data, model, sizes))


class _OpenClipScript:
    """What a user writes with open_clip to encode "QUESTION ANSWER" for every answer."""

    def __init__(self, folder: str) -> None:
        self._network = open_clip.create_model(f"local-dir:{folder}").eval()
        self._tokenize = open_clip.get_tokenizer(f"local-dir:{folder}")

    @torch.inference_mode()
    def embed(self, question: str, answers: Sequence[str], drop_padding: bool) -> _Vectors:
        encode = self._encode_without_padding if drop_padding else self._network.encode_text
        ids = self._tokenize([f"{question} {answer}" for answer in answers])
        return unit_length(torch.cat([encode(batch) for batch in ids.split(_SCRIPT_BATCH)]).numpy())

    def _encode_without_padding(self, ids: torch.Tensor) -> Any:
        """Cut the batch at its longest text, as a user who has noticed the padding would."""
        network = self._network
        ends = ids.argmax(dim=1)
        length = int(ends.max()) + 1
        states = network.token_embedding(ids[:, :length]) + network.positional_embedding[:length]
        states = network.transformer(states, attn_mask=network.attn_mask[:length, :length])
        return network.ln_final(states[range(len(ids)), ends]) @ network.text_projection


def _questions(setup: _SuiteSetup) -> Figures:
    """Time open QA's texts for three questions, on CLIP's text tower with random weights.

    The rivals take turns, question by question. Tokenizing is part of each one's time.
    """
    all_questions, answers = setup.open_qa
    third = len(all_questions) // 3
    questions = all_questions[third // 2 :: third][:3]  # the middle of each third
    model = EmbeddingModel(
        save_text_tower(setup.scratch / "tower", setup.sizes.text_tower), Progress()
    )
    rivals = _question_rivals(model)
    for embed in rivals.values():
        embed("to warm up", answers[:_SCRIPT_BATCH])
    random = np.random.default_rng(0)
    videos = random.standard_normal((_RANDOM_VIDEOS, model.card.dimension), np.float32)
    seconds = dict.fromkeys(rivals, 0.0)
    same_answers = True
    lowest_cosine = 1.0
    for question in questions:
        vectors = {}
        for name, embed in rivals.items():
            start = time.perf_counter()
            vectors[name] = embed(TASKS["msvd-qa"].fill(question, ""), answers)
            seconds[name] += time.perf_counter() - start
        best = {name: (videos @ vectors[name].T).argmax(axis=1) for name in rivals}
        same_answers &= all(np.array_equal(best[name], best["reelvec"]) for name in rivals)
        cosines = (vectors["reelvec"] * vectors["script"]).sum(axis=1)
        lowest_cosine = min(lowest_cosine, float(cosines.min()))
    return {
        "questions": len(questions),
        "answers": len(answers),
        "seconds": {name: round(total, 3) for name, total in seconds.items()},
        "speedup_over_script": round(seconds["script"] / seconds["reelvec"], 2),
        "speedup_without_padding": round(seconds["script without padding"] / seconds["reelvec"], 2),
        "same_answers": same_answers,
        "lowest_cosine_to_script": round(lowest_cosine, 6),
        "source": "MSVD-QA" if setup.data else "generated",
    }


def _question_rivals(model: EmbeddingModel) -> dict[str, Callable[[str, Sequence[str]], _Vectors]]:
    """Return the ways to get unit vectors [answers, D] from a question and its answers."""
    encoder = Encoder(model, Request("cpu"), Progress()).text_encoder(packed=True)
    script = _OpenClipScript(model.name)
    return {
        "reelvec": lambda question, answers: next(encoder.embed_answers([question], answers)),
        "script": partial(script.embed, drop_padding=False),
        "script without padding": partial(script.embed, drop_padding=True),
    }


def _sharing(setup: _SuiteSetup) -> Figures:
    """Count the work for three tiny models, two datasets and two frame counts on the same clips."""
    models = []
    for side in _SHARED_IMAGE_SIZES:
        vision = TINY_VISION | {"image_size": side}
        folder = save_random_clip(setup.scratch / f"m{side}", vision, TINY_WIDTH, seed=side)
        models.append(str(folder))
    clips = setup.classes.clips
    rows = [[clip, f"clip {number}"] for number, clip in enumerate(clips)]
    datasets = [setup.classes.root, setup.write_table(["video", "caption"], rows)]
    options: dict[str, Any] = {
        "datasets": datasets,
        "models": models,
        "frames": _SHARED_FRAME_COUNTS,
        "device": "cpu",
    }
    evaluate(Suite(**options, limit=1, store=new_folder(setup.scratch)))  # exports the models
    suite = Suite(**options, store=new_folder(setup.scratch))
    first_run = evaluate(suite)["work"]
    second_run = evaluate(suite)["work"]

    start = time.perf_counter()
    decodes = 0
    for script in map(PlainEmbedder, models):
        for count in _SHARED_FRAME_COUNTS:
            decodes += len(script.embed(clips, count, workers=0))
    return {
        "clips": len(clips),
        "first_run": first_run,
        "second_run": second_run,
        "script": {"videos_decoded": decodes, "seconds": round(time.perf_counter() - start, 2)},
    }


def _memory(setup: _SuiteSetup) -> Figures:
    """Measure the whole command's peak memory, for some questions and for ten times as many."""
    questions, answers = setup.open_qa
    clips = setup.classes.clips[:4]
    model = save_text_tower(setup.scratch / "tiny tower", _TINY_TEXT_TOWER)

    def peak(question_count: int) -> float:
        # An answer must occur to be in the vocabulary, so questions repeat until all have.
        rows = []
        for row in range(max(question_count, len(answers))):
            question = questions[row % question_count % len(questions)]
            rows.append([clips[row % len(clips)], question, answers[row % len(answers)]])
        dataset = setup.write_table(["video", "question", "answer"], rows)
        return peak_megabytes(setup.eval_command("--dataset", dataset, "--model", model))

    peak(1)  # exports the model
    counts = [setup.sizes.few_questions, 10 * setup.sizes.few_questions]
    few_megabytes, many_megabytes = map(peak, counts)
    return {
        "questions": counts,
        "peak_megabytes": [few_megabytes, many_megabytes],
        "growth": round(many_megabytes / few_megabytes - 1, 4),
    }


def _timing(setup: _SuiteSetup) -> Figures:
    """Hold a dry run's estimates against the run after it, and a budget against the clock."""
    source = ["--data", setup.data] if setup.data else ["--dataset", setup.classes.root]
    tasks = ["--task", *_TIMED_TASKS] if setup.data else []

    def report_rows(*options: object, store: Path | None = None) -> Any:
        command = setup.eval_command(*source, "--model", setup.model, *options, store=store)
        return json.loads(run_command(command))["rows"]

    report_rows(*tasks, "--limit", 1)  # exports the model
    store = new_folder(setup.scratch)
    estimated = report_rows(*tasks, "--frames", 8, "--dry-run", store=store)
    real = report_rows(*tasks, "--frames", 8, store=store)
    seconds = {
        row["task"]: {"estimated": estimate["estimated_seconds"], "real": row["seconds"]}
        for estimate, row in zip(estimated, real, strict=True)
    }
    estimated_total = sum(task["estimated"] for task in seconds.values())
    real_total = sum(task["real"] for task in seconds.values())

    budget = setup.sizes.budget_seconds
    start = time.perf_counter()
    budgeted = report_rows("--budget", f"{budget}s")
    elapsed = time.perf_counter() - start
    return {
        "seconds": seconds,
        "estimate_error": round(estimated_total / max(real_total, 0.01) - 1, 3),
        "budget_seconds": budget,
        "budget_used": round(elapsed / budget, 3),
        "scored_within_budget": {
            row["task"]: row["scored"] for row in budgeted if row["model"] and row["found"]
        },
    }


SCENARIOS = {"questions": _questions, "sharing": _sharing, "memory": _memory, "timing": _timing}


def tables(report: Figures) -> Iterator[ReportTable]:
    if questions := report.get("questions"):
        figures = {
            "against the plain script": f"{questions['speedup_over_script']:.1f}x",
            "against one that drops padding": f"{questions['speedup_without_padding']:.1f}x",
            "answers": "the same" if questions["same_answers"] else "OTHER",
        }
        title = f"{questions['questions']} questions over {questions['answers']} answers"
        yield ReportTable.of_figures(title, figures)
    if sharing := report.get("sharing"):
        figures = {
            "decodes": sharing["first_run"]["videos_decoded"],
            "the script's decodes": sharing["script"]["videos_decoded"],
            "frames that a second run encodes": sharing["second_run"]["frames_encoded"],
            "texts that a second run encodes": sharing["second_run"]["texts_encoded"],
        }
        yield ReportTable.of_figures(f"Three models on {sharing['clips']} clips", figures)
    if memory := report.get("memory"):
        figures = {"for ten times the questions": f"{memory['growth']:+.1%}"}
        yield ReportTable.of_figures("Peak memory", figures)
    if timing := report.get("timing"):
        figures = {
            "the estimate's error": f"{timing['estimate_error']:+.1%}",
            f"used of a budget of {timing['budget_seconds']} s": f"{timing['budget_used']:.1%}",
        }
        yield ReportTable.of_figures("Keeping time", figures)
