import shutil
import signal
import subprocess
import sys
import time
from itertools import count

import pytest

from reelvec import Engine, StoreError
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot_if_any
from support.clips import write_clip
from support.commands import REELVEC, cli
from support.stores import dump, execute

# Dies just before the n-th statement that starts or ends a transaction, or adds a window or item.
KILLED_RUN = """
import os, sqlite3, sys
import reelvec, reelvec.pipeline.run
step, model, store, videos = sys.argv[1:]
left, connect = [int(step)], sqlite3.connect
steps = ("PRAGMA journal", "BEGIN IMM", "COMMIT", "PRAGMA user_v")
steps += ("INSERT INTO win", "INSERT INTO it")
def trace(statement):
    if statement.strip().startswith(steps):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), 9)
def traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(trace)
    return connection
sqlite3.connect, reelvec.pipeline.run.UPDATE_SECONDS = traced, 0.001
reelvec.Engine(store, model=model, frames=2).index(videos)
"""


@pytest.mark.parametrize("existing", [False, True])
def test_a_kill_at_each_commit_step_leads_to_the_same_store(tiny, tmp_path, existing):
    videos, start, store = tmp_path / "videos", tmp_path / "start", tmp_path / "store"
    start.mkdir()
    write_clip(videos / "a.mp4")
    if existing:
        write_clip(videos / "gone.mp4", seed=1)
        with Engine(start, model=tiny, frames=2) as engine:
            engine.index(videos)
        (videos / "gone.mp4").unlink()
        (videos / "a.mp4").rename(videos / "moved.mp4")
    write_clip(videos / "long.mp4", seed=2, frames=40, rate=1)
    (videos / "broken.mp4").write_text("junk")

    with Engine(store, model=tiny, frames=2) as engine:
        shutil.copytree(start, store)
        engine.index(videos)
        unbroken = dump(store)
        for step in count(1):
            shutil.rmtree(store)
            shutil.copytree(start, store)
            run = subprocess.run([sys.executable, "-c", KILLED_RUN, str(step), tiny, store, videos])
            with snapshot_if_any(store) as reader:
                assert reader is None or find_problems(reader) == []
            engine.index(videos)
            assert dump(store) == unbroken, step
            if run.returncode == 0:
                break
            assert run.returncode == -signal.SIGKILL
    assert step > 12


def frames_stored(store):
    with snapshot_if_any(store) as reader:
        return reader.info()["frame_vectors"] if reader else 0


@pytest.fixture(scope="module")
def many_videos(tmp_path_factory):
    from reelvec_bench.fixtures.footage import distinct_copies

    folder = tmp_path_factory.mktemp("many")
    return distinct_copies(write_clip(folder / "clip.mp4"), 400, folder / "videos")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_keeps_finished_work_and_leaves_no_process(tiny, many_videos, tmp_path, stop):
    import psutil

    command = [*REELVEC, "index", many_videos, "--store", tmp_path, "--model", tiny]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        while not frames_stored(tmp_path):
            assert run.poll() is None
            time.sleep(0.02)
        children = run.children()
        run.send_signal(stop)
        _, errors = run.communicate(timeout=60)  # ends only once the children have let go too
        assert run.returncode == (-stop if stop == signal.SIGKILL else 130)
    assert children
    assert "Traceback" not in errors
    kept = frames_stored(tmp_path)
    with Engine(tmp_path) as engine:
        report = engine.index(many_videos)
    assert report.added + report.unchanged == 400
    assert 0 < report.frames_encoded == 400 * 16 - kept


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("UPDATE frames SET vector = zeroblob(48) WHERE id = 1", "has changed"),
        ("UPDATE frames SET vector = zeroblob(48), checksum = NULL WHERE id = 1", "not the mean"),
        ("UPDATE frames SET vector = x'00' WHERE id = 1", "cut short"),
        ("DELETE FROM frames WHERE id = 1", "has lost one of its frames"),
        ("DELETE FROM windows WHERE id = 1", "has no windows"),
        ("DELETE FROM samplings WHERE id = 1", "missing row of samplings"),
    ],
)
def test_verify_finds_damage(engine, videos, damage, problem):
    engine.index(videos)
    execute(engine.store, damage)
    assert problem in cli("store", "verify", "--store", engine.store, status=1).stdout


def test_foreign_newer_and_garbled_databases_are_left_alone(engine, videos):
    engine.index(videos)
    execute(engine.store, "PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="upgrade reelvec"):
        engine.index(videos)
    execute(engine.store, "PRAGMA application_id = 1")
    with pytest.raises(StoreError, match="not a reelvec store"):
        engine.index(videos)
    (engine.store / "reelvec.sqlite").write_bytes(b"garbage" * 1000)
    with pytest.raises(StoreError, match="damaged"):
        engine.index(videos)
    assert (engine.store / "reelvec.sqlite").read_bytes() == b"garbage" * 1000
