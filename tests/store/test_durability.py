"""A run that is killed or interrupted keeps its finished work, and the next run completes it."""

import shutil
import signal
import subprocess
import sys
import time
from itertools import count

import psutil
import pytest

from reelvec import Engine
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot_if_any
from reelvec_bench.fixtures.footage import distinct_copies
from support.clips import write_clip
from support.commands import REELVEC
from support.stores import dump

pytestmark = pytest.mark.slow

MANY = 300
# For each number n that it reads, this forks an indexing run and prints its exit status. The run
# dies just before its n-th statement that starts or ends a transaction, or adds a window or item.
KILLED_RUNS = """
import os, signal, sqlite3, sys
import onnxruntime
import reelvec.engine, reelvec.pipeline.run

STEPS = (
    "PRAGMA journal", "PRAGMA user_v", "BEGIN IMM", "COMMIT", "INSERT INTO win", "INSERT INTO it"
)
model, store, videos = sys.argv[1:]
connect = sqlite3.connect

def count_down(statement):
    global steps_left
    if statement.strip().startswith(STEPS):
        steps_left -= 1
        if steps_left == 0:
            os.kill(os.getpid(), signal.SIGKILL)

def connect_traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(count_down)
    return connection

sqlite3.connect = connect_traced
reelvec.pipeline.run.UPDATE_SECONDS = 0.001
for line in sys.stdin:
    steps_left = int(line)
    if os.fork() == 0:
        with reelvec.Engine(store, model=model, frames=2) as engine:
            engine.index(videos)
        os._exit(0)
    _, status = os.wait()
    print(os.waitstatus_to_exitcode(status), flush=True)
"""


@pytest.mark.parametrize("is_new_store", [True, False])
def test_a_kill_at_each_commit_step_leads_to_the_same_store(tiny, tmp_path, is_new_store):
    videos = tmp_path / "videos"
    start = tmp_path / "start"
    store = tmp_path / "store"
    start.mkdir()
    write_clip(videos / "a.mp4")
    if not is_new_store:
        write_clip(videos / "gone.mp4", seed=1)
        with Engine(start, model=tiny, frames=2) as engine:
            engine.index(videos)
        (videos / "gone.mp4").unlink()
        (videos / "a.mp4").rename(videos / "moved.mp4")
    write_clip(videos / "long.mp4", seed=2, frames=40, rate=1)
    (videos / "broken.mp4").write_text("junk")

    command = [sys.executable, "-c", KILLED_RUNS, tiny, store, videos]
    with (
        Engine(store, model=tiny, frames=2) as engine,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runs,
    ):
        shutil.copytree(start, store)
        engine.index(videos)
        unbroken = dump(store)
        for step in count(1):
            shutil.rmtree(store)
            shutil.copytree(start, store)
            print(step, file=runs.stdin, flush=True)
            status = int(runs.stdout.readline())
            with snapshot_if_any(store) as reader:
                if reader:
                    assert find_problems(reader) == []
            engine.index(videos)
            assert dump(store) == unbroken, step
            if status == 0:
                break
            assert status == -signal.SIGKILL
    assert step > 12


def frames_stored(store):
    with snapshot_if_any(store) as reader:
        return reader.info()["frame_vectors"] if reader else 0


@pytest.fixture(scope="module")
def many_videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    return distinct_copies(write_clip(folder / "clip.mp4"), MANY, folder / "videos")


@pytest.mark.parametrize(
    ("stop", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_a_signal_keeps_finished_work_and_leaves_no_process(
    tiny, many_videos, tmp_path, stop, status
):
    command = [*REELVEC, "index", many_videos, "--store", tmp_path, "--model", tiny]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        while not frames_stored(tmp_path):
            assert run.poll() is None
            time.sleep(0.02)
        assert run.children()
        run.send_signal(stop)
        _, errors = run.communicate(timeout=60)  # ends only once the children have let go too
        assert run.returncode == status
    assert "Traceback" not in errors

    frames_left = MANY * 16 - frames_stored(tmp_path)
    assert frames_left > 0
    with Engine(tmp_path) as engine:
        report = engine.index(many_videos)
    assert report.added + report.unchanged == MANY
    assert report.frames_encoded == frames_left
