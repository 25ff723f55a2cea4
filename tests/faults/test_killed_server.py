"""A writable server is killed again and again, under 16 writers and 16 searchers.

No write that it answered may be lost, and no item that it deleted may come back.
`REELVEC_SERVER_KILLS` sets the number of kills. The server works for 2.4 s on average before each,
so 50 kills make two minutes of load, not counting the starts.
"""

import io
import itertools
import json
import os
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx2
import pytest
from PIL import Image

from reelvec_bench.harness import python_command
from support.clips import write_clip
from support.commands import cli

KILLS = int(os.environ.get("REELVEC_SERVER_KILLS", "1"))
CLIENTS = 16  # of each kind
IDS_PER_WRITER = 3
MEAN_LIFE_SECONDS = 2.4
SEARCH_PAUSE_SECONDS = 0.2
# At their usual low priority, few writes would finish between two kills on a busy machine.
REELVEC_WITH_EQUAL_PRIORITIES = """
import runpy, reelvec.system
reelvec.system._LOW_PRIORITY = 0
runpy.run_module("reelvec", run_name="__main__")
"""


class Writer:
    """A tenant that writes to its own ids, one write at a time.

    `history[id]` has each state that was asked for: the metadata, or None for a deleted item. The
    item must be in the state at `answered[id]`, or in a later one whose answer has not come.
    """

    def __init__(self, number, clip):
        self.tenant = f"t{number}"
        self.history = {f"{self.tenant}/{n}": [None] for n in range(IDS_PER_WRITER)}
        self.answered = dict.fromkeys(self.history, 0)
        self.counts = Counter()
        self._clip = clip
        self._random = random.Random(number)
        self._versions = itertools.count()

    def write(self, http):
        id = self._random.choice(list(self.history))
        states = self.history[id]
        method = self._random.choice(["PUT", "PATCH", "DELETE"]) if states[-1] else "PUT"
        metadata = {"tenant": self.tenant, "version": next(self._versions)}
        options = {}
        if method == "PUT":
            options = {"params": {"metadata": json.dumps(metadata)}, "content": self._media()}
        elif method == "PATCH":
            options = {"json": {"metadata": {"version": metadata["version"]}}}
        states.append(None if method == "DELETE" else metadata)
        reply = http.request(method, f"/items/{id}", **options)
        assert reply.is_success, reply.text
        self.answered[id] = len(states) - 1
        self.counts[method] += 1

    def search(self, http):
        """Check that a search shows no state older than the writes that were answered before it."""
        answered = dict(self.answered)
        reply = http.get("/search", params={"q": "a", "where": f"tenant={self.tenant}"})
        assert reply.is_success, reply.text
        found = {hit["path"]: hit["metadata"] for hit in reply.json()}
        assert found.keys() <= self.history.keys()
        for id, states in self.history.items():
            assert found.get(id) in states[answered[id] :], id
        self.counts["search"] += 1

    def check_after_restart(self, http):
        """Check each item, and settle the write that the kill left without an answer."""
        for id, states in self.history.items():
            reply = http.get(f"/items/{id}")
            assert reply.status_code in (200, 404), reply.text
            state = reply.json().get("metadata")
            assert state in states[self.answered[id] :], id
            self.history[id], self.answered[id] = [state], 0
        self.search(http)

    def _media(self):
        """Return the clip that all tenants share, or a photo that has to be encoded."""
        if self._random.random() < 0.3:
            return self._clip
        colour = tuple(self._random.randbytes(3))
        Image.new("RGB", (64, 48), colour).save(png := io.BytesIO(), "PNG")
        return png.getvalue()


@contextmanager
def server_to_kill(store, model, temporary_folder):
    """Yield a client of a new server, and a function that kills that server."""
    options = ["--writable", "--port", 0, "--json", "--store", store, "--model", model]
    command = python_command("-c", REELVEC_WITH_EQUAL_PRIORITIES, "serve", *options, "--frames", 4)
    environment = os.environ | {"TMPDIR": str(temporary_folder)}  # a kill leaves uploads there
    limits = httpx2.Limits(max_keepalive_connections=None)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            with httpx2.Client(base_url=url, trust_env=False, timeout=120, limits=limits) as http:
                yield http, process.kill
        finally:
            process.kill()


def work_until_killed(writers, http, kill, seconds):
    """Run the clients, and kill the server `seconds` after it has answered its first write."""
    has_written = threading.Event()
    was_killed = threading.Event()

    def write(writer):
        writer.write(http)
        has_written.set()

    def search(writer):
        writer.search(http)
        time.sleep(SEARCH_PAUSE_SECONDS)

    def repeat(action, writer):
        with suppress(httpx2.TransportError):
            while True:
                action(writer)
        assert was_killed.is_set()

    with ThreadPoolExecutor(2 * CLIENTS) as pool:
        clients = [
            pool.submit(repeat, act, writer) for writer in writers for act in (write, search)
        ]
        has_written.wait(60)
        time.sleep(seconds)
        was_killed.set()
        kill()
        for client in clients:
            client.result()


@pytest.mark.slow
def test_no_answered_write_is_lost_and_no_deleted_item_returns(tiny, tmp_path):
    store = tmp_path / "store"
    clip = write_clip(tmp_path / "clip.mp4").read_bytes()
    writers = [Writer(number, clip) for number in range(CLIENTS)]
    moments = random.Random(0)
    for life in range(KILLS + 1):
        with server_to_kill(store, tiny, tmp_path) as (http, kill):
            # This starts the decoders before the clock does.
            kept = {"metadata": json.dumps({"tenant": "nobody"})}
            assert http.put("/items/kept", params=kept, content=clip + bytes(life)).is_success
            for writer in writers:
                writer.check_after_restart(http)
            if life < KILLS:
                work_until_killed(writers, http, kill, moments.uniform(0, 2 * MEAN_LIFE_SECONDS))

    counts = sum((writer.counts for writer in writers), Counter())
    print(f"{KILLS} kills; answered: {dict(counts)}")
    assert counts["PUT"] > 0
    cli("store", "verify", "--store", store, status=0)
