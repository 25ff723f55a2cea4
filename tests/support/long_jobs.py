"""The five commands that write for long, each with what must survive a fault in it."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

from reelvec import Engine, maintenance
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot_if_any
from reelvec_bench.fixtures.footage import distinct_copies
from support.clips import write_clip
from support.products import gives_its_number, rows_of, values_of, write_products
from support.stores import dump

# It says when the imports are done, and keeps a search index from a small size on.
_LAUNCH = """
import importlib, sys
import reelvec.cli.app, reelvec.pipeline.run, reelvec.search.upkeep as upkeep
for name in sys.argv.pop(1).split():
    importlib.import_module(name)
upkeep.APPROXIMATE_ROWS, upkeep.TAIL_ROWS, reelvec.pipeline.run.UPDATE_SECONDS = 80, 20, 0.02
print(flush=True)
reelvec.cli.main()
"""


class Job:
    """`start` is copied to `work` for a round. `finished` only grows, and `result` is the aim."""

    imports = "faiss onnxruntime"

    def __init__(self, folder, model, server):
        self.folder, self.model, self.server = folder, model, server
        self.start, self.work = folder / "start", folder / "work"
        self.store = self.work / "store"
        self.start.mkdir()
        self.words = self.prepare()

    def reset(self):
        shutil.rmtree(self.work, ignore_errors=True)
        shutil.copytree(self.start, self.work)

    def launch(self, **options):
        command = [sys.executable, "-P", "-c", _LAUNCH, self.imports, *map(str, self.words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, **pipes, **options)
        process.stdout.readline()
        return process

    def run(self):
        with self.launch() as process:
            errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0, errors

    def stores(self):
        return [self.store]

    def finished(self):
        found = set()
        for store in self.stores():
            with snapshot_if_any(store) as reader:
                query = (
                    "SELECT sha256, time_us, vector FROM frames JOIN contents c ON c.id = content"
                )
                found |= set(reader.connection.execute(query)) if reader else set()
        return found

    def check(self):
        for store in self.stores():
            with snapshot_if_any(store) as reader:
                assert reader is None or find_problems(reader) == []

    def result(self):
        self.check()
        assert len(list(self.store.glob("*.faiss"))) == 1
        return dump(self.store)

    def clips(self, count):
        return distinct_copies(write_clip(self.folder / "clip.mp4"), count, self.folder / "clips")

    def index(self, store, clips, **options):
        with Engine(store, model=self.model, frames=4) as engine:
            engine.index(clips, **options)


class Index(Job):
    def prepare(self):
        options = ["--store", self.store, "--model", self.model, "--frames", 4]
        return ["index", self.clips(150), *options]


class Compact(Job):
    def prepare(self):
        self.index(store := self.start / "store", clips := self.clips(300))
        maintenance.remove(store, map(str, sorted(clips.iterdir())[::2]))
        return ["store", "compact", "--store", self.store]

    def finished(self):
        with snapshot_if_any(self.store) as reader:
            return {(window.path, window.vector.tobytes()) for window in reader.item_windows()}


class Merge(Job):
    def prepare(self):
        clips, shards = self.clips(300), [self.folder / f"shard{n}" for n in range(1, 5)]
        for number, shard in enumerate(shards, 1):
            self.index(shard, clips, shard=f"{number}/4")
        return ["store", "merge", *shards, "--store", self.store]


class Eval(Job):
    imports = "onnxruntime reelvec.evals.video.evaluation reelvec.models.loading"

    def prepare(self):
        for number in range(60):
            write_clip(self.folder / "clips" / f"kind {number % 3}" / f"{number}.mp4", number)
        options = ["--model", self.model, "--store", self.store, "-o", self.work / "report"]
        return ["eval", "video", "--dataset", self.folder / "clips", "--frames", 4, *options]

    def stores(self):
        return [file.parent for file in self.work.rglob("reelvec.sqlite")]

    def check(self):
        super().check()
        if (self.work / "report/results.json").exists():
            assert self.result()[0][0][0] == 60

    def result(self):
        rows = json.loads((self.work / "report/results.json").read_bytes())["rows"]
        lines = (self.work / "report/predictions.jsonl").read_text().splitlines()
        answers = [(own["prediction"], own["rank"]) for own in map(json.loads, lines)]
        return [(row["scored"], row["metrics"]) for row in rows], answers


class Extract(Job):
    imports, slots = "openai reelvec.extract.run", 4

    def prepare(self):
        self.server.answer = lambda request: replace(gives_its_number(request), seconds=0.02)
        options = ["--url", self.server.url, "--check", "off", "--concurrency", self.slots]
        products = write_products(self.folder / "products", 40)
        return ["extract", products, "-o", self.work / "values.jsonl", *options]

    def finished(self):
        out = self.work / "values.jsonl"
        lines = out.read_bytes().split(b"\n")[:-1] if out.exists() else []
        return {(row["item_id"], *values_of(row)) for row in map(json.loads, lines)}

    def result(self):
        return {name: values_of(row) for name, row in rows_of(self.work / "values.jsonl").items()}


JOBS = {job.__name__.lower(): job for job in (Index, Compact, Merge, Eval, Extract)}
