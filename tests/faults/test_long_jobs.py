"""A job that is killed, or runs out of disk, keeps what it finished and ends as an unbroken one.

`REELVEC_KILLS` sets the number of kills. By default each job gets one, and one size of disk.
"""

import os
import random
import resource
import signal
import subprocess
import time
from functools import partial
from typing import NamedTuple

import pytest

from reelvec_bench.fixtures.servers import MockServer
from support.long_jobs import CompactJob, EvalJob, ExtractJob, IndexJob, MergeJob, UpgradeJob

pytestmark = pytest.mark.slow

SAMPLE_KILLS = 4
KILLS = int(os.environ.get("REELVEC_KILLS", SAMPLE_KILLS))
KILLS_IN_A_ROW = 4
KILL_SHARES = {
    IndexJob: 0.25,
    CompactJob: 0.15,
    UpgradeJob: 0.15,
    MergeJob: 0.15,
    EvalJob: 0.1,
    ExtractJob: 0.2,
}
# How much of its main output a job has room for. Each is less than all, so the disk always fills.
ROOM_SHARES = [0.03, 0.5, 0.9] if KILLS > SAMPLE_KILLS else [0.5]


class UnbrokenRun(NamedTuple):
    result: object
    seconds: float
    requests: int  # to the chat server
    output_bytes: int


@pytest.fixture(scope="module", params=KILL_SHARES, ids=lambda job_type: job_type.__name__)
def job(request, tiny, tmp_path_factory):
    with MockServer(None) as server:
        yield request.param(tmp_path_factory.mktemp("job"), tiny, server)


@pytest.fixture(scope="module")
def unbroken(job):
    job.reset()
    with job.launch() as process:
        start = time.monotonic()
        _, errors = process.communicate(timeout=300)
    seconds = time.monotonic() - start
    assert process.returncode == 0, errors
    output_bytes = job.main_output().stat().st_size
    return UnbrokenRun(job.result(), seconds, len(job.server.requests), output_bytes)


def kill_after(job, seconds):
    """Run a job and kill it, and check what it has left. Say whether it was still running."""
    with job.launch() as process:
        try:
            assert process.wait(seconds) == 0
            return False
        except subprocess.TimeoutExpired:
            seen = job.finished()
            process.kill()
            process.communicate()
    job.check()
    assert job.finished() >= seen
    return process.returncode == -signal.SIGKILL


def test_random_kills(job, unbroken):
    wanted = max(1, round(KILLS * KILL_SHARES[type(job)]))
    moments = random.Random(0)
    total = 0
    rounds = 0
    while total < wanted:
        job.reset()
        kills = 0
        while kills < min(KILLS_IN_A_ROW, wanted - total):
            if not kill_after(job, moments.uniform(0, unbroken.seconds)):
                break
            kills += 1
        job.run()
        assert job.result() == unbroken.result
        assert len(job.server.requests) <= unbroken.requests + kills * job.requests_in_flight
        total += kills
        rounds += 1
    print(f"{type(job).__name__}: {total} kills in {rounds} rounds")


@pytest.mark.parametrize("room_share", ROOM_SHARES)
def test_a_full_disk(job, unbroken, room_share):
    """A cap on the size of files stands in for a full disk."""
    job.reset()
    before = job.finished()
    max_bytes = int(room_share * unbroken.output_bytes)
    cap_files = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    with job.launch(preexec_fn=cap_files) as process:
        _, errors = process.communicate(timeout=300)
    assert process.returncode in (1, 3), errors
    assert "Traceback" not in errors
    assert str(job.folder) in errors
    job.check()
    assert job.finished() >= before

    job.run()
    assert job.result() == unbroken.result
