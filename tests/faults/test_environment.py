"""Read-only disks, no network, and two first runs."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from support.commands import REELVEC, cli, cli_json
from support.hub import offline_hub
from support.programs import program

NAME = "example/tiny-clip"


def as_a_user(*words, **options):
    """Root passes over permissions, unless it gives that up."""
    humble = [program("setpriv"), "--bounding-set=-dac_override"] if not os.getuid() else []
    command = [*humble, *REELVEC, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def test_a_read_only_store_is_read_and_never_written(engine, videos, tmp_path):
    engine.index(videos)
    hits = [hit.path for hit in engine.search("a dog")]
    engine.close()
    before = {file: file.read_bytes() for file in engine.store.iterdir()}
    for path in (*before, engine.store):
        path.chmod(0o555)
    store = ("--store", engine.store, "--json")
    assert [hit["path"] for hit in json.loads(as_a_user("search", "a dog", *store).stdout)] == hits
    assert as_a_user("store", "verify", *store).returncode == 0
    assert as_a_user("store", "merge", engine.store, "--store", tmp_path / "copy").returncode == 0
    for words in (("index", videos), ("store", "compact"), ("store", "repair")):
        done = as_a_user(*words, *store)
        refusal = f"error: cannot write to the store {engine.store}: Permission denied\n"
        assert (done.returncode, done.stderr) == (1, refusal)
    assert {file: file.read_bytes() for file in engine.store.iterdir()} == before
    engine.store.chmod(0o755)


@pytest.fixture(scope="module")
def first_runs(tiny, tmp_path_factory):
    """Two runs that start at once with an empty cache."""
    from support.clips import write_clip

    folder = tmp_path_factory.mktemp("first")
    hub = offline_hub(folder / "hub", {NAME: tiny}) | {"REELVEC_CACHE": str(folder / "cache")}
    clip = write_clip(folder / "clip.mp4")
    commands = [[*REELVEC, "index", clip, "--model", NAME, "--store", folder / own] for own in "ab"]
    runs = [
        subprocess.Popen(own, env=os.environ | hub, stderr=subprocess.PIPE, text=True)
        for own in commands
    ]
    notes = [run.communicate(timeout=300)[1] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], notes
    return folder, os.environ | hub, "".join(notes)


def test_of_two_first_runs_one_exports(first_runs):
    folder, environment, notes = first_runs
    assert notes.count("Exporting to ONNX") == 1
    one, other = (cli_json("search", "a", "--store", folder / own, env=environment) for own in "ab")
    assert one == other != []


def test_a_cached_model_needs_no_network(first_runs, videos, tmp_path):
    folder, environment, _ = first_runs
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        store = ("--store", shutil.copytree(folder / "a", tmp_path / "store"))
        assert cli_json("index", videos, *store, env=environment | dead)["added"] == 3
        assert len(cli_json("search", "a dog", *store, env=environment | dead)) == 4
        cli("index", videos, *store, "--runtime", "torch", "--frames", 2, env=environment | dead)
