"""What the suite saves, and how well it keeps to its estimate and its budget."""

import csv
import json
import sys
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import open_clip

from reelvec.errors import InputError
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.evaluation import evaluate
from reelvec.evals.video.suite import Suite
from reelvec.evals.video.tasks import TASKS
from reelvec.media.writing import write_video
from reelvec_bench import plain
from reelvec_bench.fixtures import footage
from reelvec_bench.fixtures.models import TEXT_TOWER, TINY_VISION, save_random_clip, save_text_tower
from reelvec_bench.measure import peak_megabytes, run_command
from reelvec_bench.suite import questions as text_race

Result = dict[str, Any]
_EVAL = [sys.executable, "-P", "-m", "reelvec", "eval", "video", "--device", "cpu", "--json"]
_TINY_TOWER = TEXT_TOWER | {"width": 32, "heads": 2, "layers": 2}


@dataclass(frozen=True)
class Bench:
    """With no `data`, the questions and the clips are generated."""

    data: Path | None
    model: str
    scratch: Path
    text_tower: dict[str, int] = field(default_factory=TEXT_TOWER.copy)
    answers: int = 1000
    few_questions: int = 400
    clips: int = 24
    budget_seconds: int = 60

    @cached_property
    def qa(self) -> tuple[list[str], list[str]]:
        """Return distinct questions, and the answers."""
        if self.data is None:
            words = [w[:-4] for w in open_clip.SimpleTokenizer().encoder if w.endswith("</w>")]
            words = [word for word in words if word.isascii() and word.isalpha()]
            asked = [f"what is the {word} doing in the video?" for word in words]
            return asked[: 10 * self.few_questions], words[: self.answers]
        found = DatasetCatalogue(self.data, "1", "utf-8-sig").find(TASKS["msvd-qa"])
        if not found.split.items:
            raise InputError(str(found.problem))
        asked = list(dict.fromkeys(item.text for item in found.split.items))
        return asked, list(found.split.answers[: self.answers])

    @cached_property
    def videos(self) -> list[Path]:
        paths = [self.scratch / f"classes/class {n % 2}/{n}.mp4" for n in range(self.clips)]
        for seed, path in enumerate(paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_video(path, footage.panning(seed, 6 * footage.RATE), footage.RATE)
        return paths

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self.scratch))

    def table(self, header: list[str], rows: list[list[object]]) -> Path:
        path = self.new_folder() / "table.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return path


def questions(bench: Bench) -> Result:
    """Three questions, spread evenly over the list."""
    asked, answers = bench.qa
    folder = save_text_tower(bench.scratch / "tower", bench.text_tower)
    result = text_race.measure(folder, asked[len(asked) // 6 :: len(asked) // 3][:3], answers)
    return result | {"source": "MSVD-QA" if bench.data else "generated"}


def sharing(bench: Bench) -> Result:
    """Three tiny models, two rows and two frame counts, over the same clips."""
    models = [
        str(
            save_random_clip(
                bench.scratch / f"m{side}", TINY_VISION | {"image_size": side}, 24, side
            )
        )
        for side in (32, 48, 64)
    ]
    clips, counts = list(map(str, bench.videos)), (4, 16)
    table = bench.table(["video", "caption"], [[clip, f"clip {n}"] for n, clip in enumerate(clips)])
    shared: dict[str, Any] = {"datasets": [bench.scratch / "classes", table], "models": models}
    shared |= {"frames": counts, "device": "cpu"}
    evaluate(Suite(**shared, limit=1, store=bench.new_folder()))  # exports the models
    suite = Suite(**shared, store=bench.new_folder())
    first, second = (evaluate(suite)["work"] for _ in range(2))
    start, decodes = time.perf_counter(), 0
    for script in map(plain.Embedder, models):
        for count in counts:
            decodes += len(script.embed(clips, count, workers=0))
    script_work = {"videos_decoded": decodes, "seconds": round(time.perf_counter() - start, 2)}
    return {"clips": len(clips), "first_run": first, "second_run": second, "script": script_work}


def memory(bench: Bench) -> Result:
    """The peak of the whole command, for some questions and for ten times as many."""
    (asked, answers), clips = bench.qa, bench.videos[:4]
    model = save_text_tower(bench.scratch / "tiny tower", _TINY_TOWER)

    def peak(count: int) -> float:
        # Short of questions, they repeat: every answer must occur to be in the vocabulary.
        rows = [
            [clips[n % len(clips)], asked[n % count % len(asked)], answers[n % len(answers)]]
            for n in range(max(count, len(answers)))
        ]
        words = ["--dataset", bench.table(["video", "question", "answer"], rows), "--model", model]
        return peak_megabytes(_command(bench, *words))

    peak(1)  # exports the model
    few, many = peak(bench.few_questions), peak(10 * bench.few_questions)
    return {
        "questions": [bench.few_questions, 10 * bench.few_questions],
        "peak_megabytes": [few, many],
        "growth": round(many / few - 1, 4),
    }


def timing(bench: Bench) -> Result:
    """A dry run's estimates against the run after it, and a budget against the clock."""
    source: list[object] = ["--dataset", bench.videos[0].parents[1]]
    if bench.data:
        source = ["--data", bench.data]
    tasks = ["--task", "ucf101", "msvd-retrieval", "msrvtt-mc"] if bench.data else []

    def run(store: Path, *words: object) -> tuple[Result, float]:
        start = time.perf_counter()
        printed = run_command(_command(bench, *source, "--model", bench.model, *words, store=store))
        return json.loads(printed), time.perf_counter() - start

    run(bench.new_folder(), *tasks, "--limit", 1)  # exports the model
    store = bench.new_folder()
    estimated, real = (run(store, *tasks, "--frames", 8, *w)[0] for w in (["--dry-run"], []))
    seconds = {
        line["task"]: {"estimated": guess["estimated_seconds"], "real": line["seconds"]}
        for guess, line in zip(estimated["rows"], real["rows"], strict=True)
    }
    totals = [sum(row[name] for row in seconds.values()) for name in ("estimated", "real")]
    budgeted, wall = run(bench.new_folder(), "--budget", f"{bench.budget_seconds}s")
    return {
        "seconds": seconds,
        "estimate_error": round(totals[0] / max(totals[1], 0.01) - 1, 3),
        "budget_seconds": bench.budget_seconds,
        "budget_used": round(wall / bench.budget_seconds, 3),
        "scored_within_budget": {
            n["task"]: n["scored"] for n in budgeted["rows"] if n["model"] and n["found"]
        },
    }


def _command(bench: Bench, *words: object, store: Path | None = None) -> list[str]:
    folders = ("--store", store or bench.new_folder(), "-o", bench.new_folder())
    return [*_EVAL, *map(str, (*words, *folders))]
