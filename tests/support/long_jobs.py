"""The commands that write for long, each with what must survive a fault in it."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

from reelvec import Engine, maintenance
from reelvec.store.database import FILE_NAME
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot, snapshot_if_any
from reelvec_bench.fixtures.footage import distinct_copies
from support.clips import write_clip, write_shots
from support.products import gives_its_number, rows_of, values_of, write_products
from support.stores import dump, index_as_format_4

# The command line, but it prints a line when its imports are done, so that no kill is wasted on
# them. It commits more often, and keeps an approximate search index from a small size on.
_LAUNCHER = """
import importlib, sys
import reelvec.cli.app, reelvec.cli.evals, reelvec.cli.extract, reelvec.cli.index
import reelvec.engine, reelvec.maintenance, reelvec.pipeline.run, reelvec.search.approximate
for name in sys.argv.pop(1).split():
    importlib.import_module(name)
reelvec.search.approximate.MIN_WINDOWS = 80
reelvec.search.approximate.WINDOWS_PER_UPDATE = 20
reelvec.store.writer._SAMPLINGS_PER_COMMIT = 10
reelvec.pipeline.run.UPDATE_SECONDS = 0.02
print(flush=True)
reelvec.cli.main()
"""
_ALL_FRAMES = "SELECT sha256, time_us, vector FROM frames JOIN contents c ON c.id = content"


class LongJob:
    """A command with its inputs, which can be run again and again from the same state.

    The command writes only under `work`, which `reset` makes a copy of `start`. A subclass
    prepares the inputs, and says what is `finished` at any moment and what the `result` is.
    """

    imports = "faiss onnxruntime"  # the modules that are slow to load
    requests_in_flight = 0  # the most requests to the chat server that one kill may waste

    def __init__(self, folder, model, server):
        self.folder = folder
        self.model = model
        self.server = server
        self.start = folder / "start"
        self.work = folder / "work"
        self.store = self.work / "store"
        self.start.mkdir()
        self.arguments = self.prepare()

    def prepare(self):
        """Write the inputs, and return the command's arguments."""
        raise NotImplementedError

    def reset(self):
        shutil.rmtree(self.work, ignore_errors=True)
        shutil.copytree(self.start, self.work)
        self.server.requests.clear()

    def launch(self, **options):
        """Start the command, and return its process once that has done its imports."""
        command = [sys.executable, "-P", "-c", _LAUNCHER, self.imports, *map(str, self.arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, **pipes, **options)
        process.stdout.readline()
        return process

    def run(self):
        with self.launch() as process:
            _, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors

    def stores(self):
        return [self.store]

    def main_output(self):
        """Return a file that the command cannot finish without writing in full."""
        [store] = self.stores()
        return store / FILE_NAME

    def finished(self):
        """Return the set of all work that is saved now. It may only grow."""
        frames = set()
        for store in self.stores():
            with snapshot_if_any(store) as reader:
                if reader:
                    frames.update(reader.connection.execute(_ALL_FRAMES))
        return frames

    def check(self):
        """Assert that what has been written is sound, whether or not it is complete."""
        for store in self.stores():
            with snapshot_if_any(store) as reader:
                if reader:
                    assert find_problems(reader) == []

    def result(self):
        """Return what a complete run has made, in a form that two runs can be compared in."""
        self.check()
        assert len(list(self.store.glob("*.faiss"))) == 1
        return dump(self.store)

    def write_clips(self, count):
        return distinct_copies(write_clip(self.folder / "clip.mp4"), count, self.folder / "clips")


class IndexJob(LongJob):
    def prepare(self):
        options = ["--store", self.store, "--model", self.model, "--frames", 4]
        return ["index", self.write_clips(150), *options]


class CompactJob(LongJob):
    def prepare(self):
        clips = self.write_clips(300)
        with Engine(self.start / "store", model=self.model, frames=4) as engine:
            engine.index(clips)
        maintenance.remove(engine.store, sorted(clips.iterdir())[::2])
        return ["store", "compact", "--store", self.store]

    def finished(self):
        with snapshot(self.store) as reader:
            return {(window.path, window.vector.tobytes()) for window in reader.item_windows()}


class UpgradeJob(LongJob):
    def prepare(self):
        film = write_shots(self.folder / "film.mp4", [("red", 2), ("blue", 2)])
        films = distinct_copies(film, 300, self.folder / "films")
        metadata = {path.name: {"name": path.stem} for path in films.iterdir()}
        with Engine(self.start / "store", model=self.model, frames=4) as engine:
            index_as_format_4(engine, films, metadata=metadata)
        return ["index", films, "--store", self.store]

    def finished(self):
        with snapshot(self.store) as reader:
            return {(window.path, window.metadata) for window in reader.item_windows()}


class MergeJob(LongJob):
    def prepare(self):
        clips = self.write_clips(300)
        shards = [self.folder / f"shard{number}" for number in range(4)]
        with Engine(self.folder / "next shard", model=self.model, frames=4) as engine:
            for number, shard in enumerate(shards):
                engine.index(clips, shard=f"{number}/4")
                engine.store.rename(shard)
        return ["store", "merge", *shards, "--store", self.store]


class EvalJob(LongJob):
    imports = "onnxruntime reelvec.evals.video.evaluation reelvec.models.loading"
    clip_count = 60

    def prepare(self):
        for number in range(self.clip_count):
            write_clip(self.folder / "clips" / f"kind {number % 3}" / f"{number}.mp4", number)
        options = ["--model", self.model, "--store", self.store, "-o", self.work / "report"]
        return ["eval", "video", "--dataset", self.folder / "clips", "--frames", 4, *options]

    def stores(self):
        return [file.parent for file in self.work.rglob(FILE_NAME)]

    def check(self):
        super().check()
        if (self.work / "report/results.json").exists():  # then the report must be complete
            assert self.result()["scored"][0] == self.clip_count

    def result(self):
        rows = json.loads((self.work / "report/results.json").read_bytes())["rows"]
        lines = (self.work / "report/predictions.jsonl").read_text().splitlines()
        predictions = [json.loads(line) for line in lines]
        return {
            "scored": [row["scored"] for row in rows],
            "metrics": [row["metrics"] for row in rows],
            "answers": [(answer["prediction"], answer["rank"]) for answer in predictions],
        }


class ExtractJob(LongJob):
    imports = "openai reelvec.extract.run"
    concurrency = 4
    requests_in_flight = 2 * concurrency  # being answered, or being saved

    def prepare(self):
        self.server.answer = lambda request: replace(gives_its_number(request), seconds=0.02)
        options = ["--url", self.server.url, "--check", "off", "--concurrency", self.concurrency]
        products = write_products(self.folder / "products", 40)
        return ["extract", products, "-o", self.main_output(), *options]

    def main_output(self):
        return self.work / "values.jsonl"

    def finished(self):
        if not self.main_output().exists():
            return set()
        *whole_lines, _ = self.main_output().read_bytes().split(b"\n")
        rows = [json.loads(line) for line in whole_lines]
        return {(row["item_id"], *values_of(row)) for row in rows}

    def result(self):
        return {name: values_of(row) for name, row in rows_of(self.main_output()).items()}
