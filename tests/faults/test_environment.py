"""Commands work with a read-only store, with no network, and beside another first run."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from support.clips import write_clip
from support.commands import REELVEC, cli, cli_json
from support.hub import offline_hub
from support.programs import program

pytestmark = pytest.mark.slow

MODEL_NAME = "example/tiny-clip"


def as_a_user(*words):
    """Run a command that must heed permissions. Root passes over them, unless it gives that up."""
    command = [*REELVEC, *map(str, words)]
    if os.getuid() == 0:
        command = [program("setpriv"), "--bounding-set=-dac_override", *command]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_a_read_only_store_is_read_and_never_written(engine, videos, tmp_path):
    engine.index(videos)
    hits = [hit.path for hit in engine.search("a dog")]
    engine.close()
    before = {file: file.read_bytes() for file in engine.store.iterdir()}
    for path in (*before, engine.store):
        path.chmod(0o555)
    store = ("--store", engine.store, "--json")
    found = json.loads(as_a_user("search", "a dog", *store).stdout)
    assert [hit["path"] for hit in found] == hits
    assert as_a_user("store", "verify", *store).returncode == 0
    assert as_a_user("store", "merge", engine.store, "--store", tmp_path / "copy").returncode == 0
    for words in (("index", videos), ("store", "compact"), ("store", "repair")):
        done = as_a_user(*words, *store)
        refusal = f"error: cannot write to the store {engine.store}: Permission denied\n"
        assert done.returncode == 1
        assert done.stderr == refusal
    assert {file: file.read_bytes() for file in engine.store.iterdir()} == before
    engine.store.chmod(0o755)


class FirstRuns(NamedTuple):
    stores: list[Path]
    environment: dict[str, str]  # with their hub and their model cache
    stderr: str  # of both


@pytest.fixture(scope="module")
def first_runs(tiny, tmp_path_factory):
    """Two runs of `index` that started at once, with an empty model cache."""
    folder = tmp_path_factory.mktemp("first")
    environment = os.environ | offline_hub(folder / "hub", {MODEL_NAME: tiny})
    environment["REELVEC_CACHE"] = str(folder / "cache")
    command = [*REELVEC, "index", write_clip(folder / "clip.mp4"), "--model", MODEL_NAME, "--store"]
    stores = [folder / "a", folder / "b"]
    runs = [
        subprocess.Popen([*command, store], env=environment, stderr=subprocess.PIPE, text=True)
        for store in stores
    ]
    stderr = ""
    for run in runs:
        _, errors = run.communicate(timeout=300)
        stderr += errors
    for run in runs:
        assert run.returncode == 0, stderr
    return FirstRuns(stores, environment, stderr)


def test_of_two_first_runs_one_exports(first_runs):
    assert first_runs.stderr.count("Exporting to ONNX") == 1
    one, other = (
        cli_json("search", "a", "--store", store, env=first_runs.environment)
        for store in first_runs.stores
    )
    assert one
    assert one == other


def test_a_cached_model_needs_no_network(first_runs, videos, tmp_path):
    store = ("--store", shutil.copytree(first_runs.stores[0], tmp_path / "store"))
    with socket.socket() as closed:  # bound and not listening, so it refuses every connection
        closed.bind(("127.0.0.1", 0))
        _, port = closed.getsockname()
        dead_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": "0"}
        environment = first_runs.environment | dead_hub
        assert cli_json("index", videos, *store, env=environment)["added"] == 3
        assert len(cli_json("search", "a dog", *store, env=environment)) == 4
        cli("index", videos, *store, "--runtime", "torch", "--frames", 2, env=environment)
