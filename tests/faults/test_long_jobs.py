"""A job that is killed, or runs out of disk, keeps what it finished and ends as an unbroken one."""

import os
import random
import resource
import subprocess
import time
from functools import partial

import pytest

from reelvec import Engine
from reelvec_bench.fixtures.servers import MockServer
from support.long_jobs import JOBS

KILLS = int(os.environ.get("REELVEC_KILLS", "10"))
SHARES = {"index": 0.3, "compact": 0.2, "merge": 0.2, "eval": 0.1, "extract": 0.2}
FREE_BYTES = [20_000, 200_000, 700_000] if KILLS > 10 else [200_000]


@pytest.fixture(scope="module", params=SHARES)
def job(request, tiny, tmp_path_factory):
    with MockServer(None) as server:
        job = JOBS[request.param](tmp_path_factory.mktemp(request.param), tiny, server)
        assert Engine(model=tiny).plan  # so that the timed run has no trial
        job.reset()
        with job.launch() as process:
            start, (_, errors) = time.monotonic(), process.communicate(timeout=300)
        assert process.returncode == 0, errors
        job.seconds, job.unbroken = time.monotonic() - start, job.result()
        job.requests, job.kills = len(server.requests), round(KILLS * SHARES[request.param])
        yield job


def test_random_kills(job):
    moments, kills, rounds = random.Random(0), 0, 0
    while kills < job.kills:
        job.reset()
        job.server.requests.clear()
        rounds, before = rounds + 1, kills
        while kills < min(job.kills, before + 4):
            with job.launch() as process:
                try:
                    assert process.wait(moments.uniform(0, job.seconds)) == 0
                    break
                except subprocess.TimeoutExpired:
                    seen = job.finished()
                    process.kill()
                    process.communicate()
            kills += process.returncode == -9
            job.check()
            assert job.finished() >= seen
        job.run()
        assert job.result() == job.unbroken
        in_flight = 2 * getattr(job, "slots", 0)  # being answered, or being saved
        assert len(job.server.requests) <= job.requests + in_flight * (kills - before)
    print(f"{type(job).__name__}: {kills} kills in {rounds} rounds")


@pytest.mark.parametrize("size", FREE_BYTES)
def test_a_full_disk(job, size):
    job.reset()
    before = job.finished()
    cap = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))
    with job.launch(preexec_fn=cap) as process:
        errors = process.communicate(timeout=300)[1]
    assert "Traceback" not in errors
    if process.returncode or size < 100_000:
        assert process.returncode in (1, 3)
        assert str(job.folder) in errors
        job.check()
        assert job.finished() >= before
        job.run()
    assert job.result() == job.unbroken
